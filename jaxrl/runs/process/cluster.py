"""The processes that share a run. The first owns the run folder, and tells the others."""

import contextlib
import hashlib
import io
import ipaddress
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.runs.store.arrays import Arrays

HEARTBEAT_SECONDS = 30
_SECONDS_TO_REPORT = 5
_MESSAGE_BYTES = 2048
_PIECE_BYTES = 2**26

T = TypeVar("T")


def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join the other hosts. With no arguments, JAX finds them on a TPU pod, Slurm or Open MPI."""
    options: dict[str, Any] = {}
    if (coordinator, num_processes, process_id) != (None, None, None):
        if coordinator is None or num_processes is None or process_id is None:
            raise ConfigError(
                "--coordinator, --num-processes and --process-id go together; give all three, or "
                "--distributed alone on a TPU pod or Slurm"
            )
        host, _, port = coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise ConfigError(f"--coordinator is {coordinator!r}, but must be HOST:PORT")
        checked("--num-processes", num_processes, int, at_least=1)
        checked("--process-id", process_id, int, at_least=0, at_most=num_processes - 1)
        # JAX would still ask the cloud's metadata service about this host.
        options["cluster_detection_method"] = "deactivate"
        if _is_loopback(host):
            options["coordinator_bind_address"] = coordinator
    # JAX's preemption service would swallow a SIGTERM that comes before `fit` is ready for one.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=HEARTBEAT_SECONDS,
            **options,
        )
    except ValueError as error:
        raise ConfigError(
            f"--distributed found no TPU pod, Slurm or Open MPI job ({error}); give --coordinator, "
            "--num-processes and --process-id"
        ) from error


def compare_starts(mistake: str = "") -> None:
    """Tell the other hosts of this one's mistake, if any, and raise that of another.

    It goes through the coordinator, since a host without a config cannot set up its devices.
    """
    state: Any = distributed.global_state
    state.client.key_value_set(f"jaxrl/start/{state.process_id}", mistake)
    for host in range(state.num_processes):
        found = state.client.blocking_key_value_get(f"jaxrl/start/{host}", 1000 * HEARTBEAT_SECONDS)
        if found and not mistake:
            raise ConfigError(f"on host {host}: {found}")


@contextlib.contextmanager
def naming_the_lost() -> Iterator[None]:
    """Turn the failure of an exchange into the name of the host that has gone."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or not re.search("gloo|nccl|UNAVAILABLE", str(error), re.I):
            raise
        if not (lost := _absent()):
            raise
        raise ConnectionError(
            f"lost host {', '.join(map(str, lost))}; see its own log, and run the same command "
            "to resume"
        ) from error


def _absent() -> list[int]:
    """The hosts that do not report the same failure within a few seconds."""
    state: Any = distributed.global_state
    try:
        state.client.key_value_set(f"jaxrl/here/{state.process_id}", "")
        time.sleep(_SECONDS_TO_REPORT)
        here = {
            int(key.rpartition("/")[2]) for key, _ in state.client.key_value_dir_get("jaxrl/here")
        }
    except jax.errors.JaxRuntimeError:
        return [0]  # whose coordinator does not answer
    return sorted(set(range(state.num_processes)) - here)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Hosts:
    """Every host must make the same calls in the same order. With one host they cost nothing."""

    def __init__(self, num_devices: int) -> None:
        self.count = jax.process_count() if num_devices > 1 else 1
        self.is_first = self.count == 1 or jax.process_index() == 0

    def exchange(self, value: T) -> list[T]:
        """Each host's `value`, which must fit in 2 KiB of JSON."""
        if self.count == 1:
            return [value]
        message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]

    def on_first(self, function: Callable[[], T]) -> T:
        """Call `function` on the first host. Every host gets its error, or its result as JSON."""
        return self._all(function if self.is_first else lambda: None, sends=True)

    def on_each(self, function: Callable[[], T]) -> T:
        """Call `function` on every host. If it fails on one, all get that error."""
        return self._all(function, sends=False)

    def agree(self, settings: str) -> None:
        digests = self.exchange(hashlib.sha256(settings.encode()).hexdigest())
        if others := [host for host, digest in enumerate(digests) if digest != digests[0]]:
            raise ConfigError(
                f"the hosts have different settings (host {others[0]} and host 0); run the same "
                "command on each"
            )

    def _all(self, function: Callable[[], Any], *, sends: bool) -> Any:
        try:
            result = function()
        except (ConfigError, DivergedError, OSError) as error:
            text = str(error).encode("ascii", "replace").decode()[: _MESSAGE_BYTES // 3]
            detail: Any = error.step if isinstance(error, DivergedError) else text
            kind = next(name for name, cls in _ERRORS.items() if isinstance(error, cls))
            self.exchange((kind, detail))
            raise
        answers = self.exchange(("", result if sends else None))
        for host, (kind, detail) in enumerate(answers):
            if kind:
                raise _ERRORS[kind](detail if sends else f"on host {host}: {detail}")
        return answers[0][1] if sends else result

    def share(self, arrays: Arrays) -> Arrays:
        """The first host's `arrays`, so that no other host needs to see the run folder."""
        if self.count == 1:
            return arrays
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        data = np.frombuffer(buffer.getvalue(), np.uint8)
        size = self.exchange(len(data))[0]
        pieces = _pieces(data if self.is_first else np.zeros(size, np.uint8), _PIECE_BYTES)
        received = (multihost_utils.broadcast_one_to_all(x).astype(np.uint8) for x in pieces)
        data = np.concatenate(list(received))[:size]
        return dict(np.load(io.BytesIO(data.tobytes()), allow_pickle=False))

    def collect(self, rows: PyTree) -> PyTree:
        """On the first host, every host's `rows` one after another. The others get nothing."""
        leaves, structure = jax.tree.flatten(rows)
        if self.count == 1 or not leaves:
            return rows
        data = np.frombuffer(b"".join(x.tobytes() for x in leaves), np.uint8)
        received = map(multihost_utils.process_allgather, _pieces(data, _PIECE_BYTES // self.count))
        if not (kept := [piece for piece in received if self.is_first]):
            return None
        blocks = np.split(np.concatenate(kept, 1), np.cumsum([x.nbytes for x in leaves]), 1)
        whole = (
            np.frombuffer(block.tobytes(), x.dtype).reshape(self.count * len(x), *x.shape[1:])
            for block, x in zip(blocks, leaves, strict=False)
        )
        return jax.tree.unflatten(structure, whole)


def _pieces(data: np.ndarray, most: int) -> np.ndarray:
    """Hosts talk through their devices, which have little memory to spare. The last is padded."""
    size = max(1, min(most, len(data)))
    return np.pad(data, (0, -len(data) % size)).reshape(-1, size)


_ERRORS: dict[str, Any] = {"config": ConfigError, "diverged": DivergedError, "os": OSError}
