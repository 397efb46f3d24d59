"""A run folder: telling one from any other folder, and what it records about its run."""

import contextlib
import dataclasses
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl.core.config import BaseConfig
from jaxrl.core.config_files import parse_toml
from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Box, Codes, Discrete, MultiDiscrete, Spec
from jaxrl.runs.checkpoints import saved_steps
from jaxrl.runs.configs import load_config, to_toml
from jaxrl.runs.locks import LOCK, Lock, lock
from jaxrl.runs.storage import names_in, write_whole

FORMAT_VERSION = 1
_RECORD, _CONFIG = "run.json", "config.toml"
_SPACES: dict[str, Any] = {x.__name__.lower(): x for x in (Discrete, MultiDiscrete, Box, Codes)}


@dataclasses.dataclass(frozen=True)
class Record:
    """What `run.json` holds. `own` names the objects that the user passed, which are not stored."""

    spec: Spec
    own: tuple[str, ...]
    init_from: str | None = None


@contextlib.contextmanager
def hold(folder: Path, marker: str, kind: str) -> Iterator[Lock]:
    """Lock `folder` for one job. It must be new, empty, or have the `marker` file of its `kind`."""
    with contextlib.ExitStack() as stack:
        try:
            names = set(names_in(folder))
            if marker not in names and names - {LOCK, f"{marker}.tmp"}:
                raise ConfigError(
                    f"run_dir {folder} has other files and is not a {kind}; choose a new folder"
                )
            folder.mkdir(parents=True, exist_ok=True)
            held = stack.enter_context(lock(folder))
        except OSError as error:
            raise ConfigError(
                f"run_dir {folder} is unusable ({error.strerror or error}); choose another"
            ) from None
        yield held


@contextlib.contextmanager
def claim(folder: Path, config: BaseConfig, record: Record) -> Iterator[Lock]:
    """Hold `folder` for one job. It must be new, empty, or this same run."""
    with hold(folder, _RECORD, "run") as held:
        if not (folder / _RECORD).exists():
            _write_record(folder, record)
        if not (folder / _CONFIG).exists():
            write_config(folder, config)
        _check_same_run(folder, config, record)
        yield held


def write_config(folder: Path, config: BaseConfig) -> None:
    write_whole(folder / _CONFIG, to_toml(config).encode())


def read_json(path: Path, format_version: int) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from None
    if version != format_version:
        raise ConfigError(
            f"{path.parent} has format version {version!r}, but this jaxrl reads "
            f"{format_version}; upgrade jaxrl"
        )
    return stored


def read_record(folder: Path) -> Record:
    if not (folder / _RECORD).exists():
        raise ConfigError(f"run_dir {folder} is not a run: it has no {_RECORD}; check the path")
    stored = read_json(folder / _RECORD, FORMAT_VERSION)
    try:
        spec = Spec(_from_json(stored["observation"]), _from_json(stored["action"]))
        return Record(spec, tuple(stored["own"]), stored.get("init_from"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(folder / _RECORD, error) from None


def read_run(folder: Path) -> tuple[BaseConfig, Record]:
    record = read_record(folder)
    if not (folder / _CONFIG).exists():
        raise ConfigError(f"run_dir {folder} has no {_CONFIG}; restore it, or train again")
    return load_config(parse_toml((folder / _CONFIG).read_bytes(), folder / _CONFIG)), record


def spec_to_json(spec: Spec) -> dict[str, Any]:
    return {"observation": _to_json(spec.observation), "action": _to_json(spec.action)}


def _damaged(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f"{path} is damaged ({error!r}); restore it")


def _write_record(folder: Path, record: Record) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "jaxrl_version": jaxrl.__version__,
        **spec_to_json(record.spec),
        "own": record.own,
        "init_from": record.init_from,
    }
    write_whole(folder / _RECORD, f"{json.dumps(stored, indent=2)}\n".encode())


def _check_same_run(folder: Path, config: BaseConfig, record: Record) -> None:
    """A run may be made longer, or given another number of devices or return to stop at."""
    stored_config, stored_record = read_run(folder)
    old = tomllib.loads(to_toml(stored_config)) | _described(stored_record)
    new = tomllib.loads(to_toml(config)) | _described(record)
    old["num_devices"] = config.num_devices
    old["total_steps"] = max(stored_config.total_steps, config.total_steps)
    old["stop_at_return"] = config.stop_at_return
    if old.get("total_episodes") and not 0 < new.get("total_episodes", 0) < old["total_episodes"]:
        old["total_episodes"] = new.get("total_episodes")
    # Once there is a checkpoint, the run that it began from is not needed.
    if record.init_from is None and saved_steps(folder):
        old["init_from"] = None
    names = ["algorithm"] if old["algorithm"] != new["algorithm"] else list(new)
    changes = [f"{n} was {old[n]!r} and is now {new[n]!r}" for n in names if old[n] != new[n]]
    if changes:
        raise ConfigError(
            f"run_dir {folder} holds a different run ({'; '.join(changes)}); choose a new "
            "folder, or use the old settings to resume"
        )


def _described(record: Record) -> dict[str, Any]:
    return {
        "the env's spaces": record.spec,
        "the list of your own objects": record.own,
        "init_from": record.init_from,
    }


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"dict": {name: _to_json(part) for name, part in space.items()}}
    if isinstance(space, tuple):
        return {"tuple": [_to_json(part) for part in space]}
    return {type(space).__name__.lower(): dataclasses.asdict(space)}


def _from_json(stored: dict[str, Any]) -> Any:
    ((kind, content),) = stored.items()
    if kind == "dict":
        return {name: _from_json(part) for name, part in content.items()}
    if kind == "tuple":
        return tuple(_from_json(part) for part in content)
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in content.items()}
    return _SPACES[kind](**fields)
