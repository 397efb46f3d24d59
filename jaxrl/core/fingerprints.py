"""Short names that tell a user's objects apart, since a run folder cannot hold them."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import is_users
from jaxrl.core.records import UserObjects, is_key
from jaxrl.core.registry import NETWORKS, SUITES

_DEEPEST = 10
_PLAIN = (bool, int, float, complex, str, bytes, types.NoneType)


def fingerprints(config: RunConfig, own: UserObjects) -> dict[str, str]:
    """Of the user's objects, and of the code that is registered under the config's names.

    Take them once the environment has been built, which imports its code and fills its caches.
    """
    registered = {
        "algorithm": None if config._is_built_in else (type(config), type(config)._build),
        "network": NETWORKS.added.get(getattr(config, "network", "")),
        "env": SUITES.added.get(config.env.partition(":")[0]) or _users_gymnasium(config.env),
    }
    parts = {name: x for name, x in registered.items() if x is not None}
    return {n: fingerprint(x) for n, x in (parts | {n: getattr(own, n) for n in own.names}).items()}


def fingerprint(x: Any) -> str:
    """Such as "Maze-3fa2c1d0". The same code and values give the same in any process."""
    name = getattr(x, "__name__", type(x).__name__).strip("<>")
    return f"{name}-{_Digests().of(x, _DEEPEST)[:8]}"


def _users_gymnasium(env: str) -> Any:
    """What builds an environment that the user has written and registered with Gymnasium."""
    if not env.startswith("gymnasium:"):
        return None
    entry = sys.modules["gymnasium"].registry.get(env.rpartition(":")[2])
    if isinstance(build := getattr(entry, "entry_point", None), str):
        module, _, name = build.partition(":")
        build = getattr(sys.modules.get(module), name, None)
    home = sys.modules.get(getattr(build, "__module__", ""))
    return build if home and is_users(getattr(home, "__file__", "")) else None


class _Digests:
    """Each object is read once, so that shared parts and cycles cost nothing."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}  # It holds each, so that no id is used again.

    def of(self, x: Any, depth: int) -> str:
        if isinstance(x, _PLAIN):
            return repr(x)
        if depth and id(x) not in self._seen:
            self._seen[id(x)] = (x, "")
            parts = [type(x).__name__]
            with contextlib.suppress(Exception):  # An unreadable object must not stop a run.
                parts = [self.of(part, depth - 1) for part in _parts(x)]
            text = repr(sorted(parts) if isinstance(x, set | frozenset) else parts)
            self._seen[id(x)] = (x, hashlib.sha256(text.encode()).hexdigest())
        return self._seen[id(x)][1] if depth else ""


def _parts(x: Any) -> list[Any]:
    """What makes `x` what it is, without addresses, paths or line numbers."""
    if isinstance(x, types.ModuleType):
        return [x.__name__]
    if isinstance(x, type | types.FunctionType) and _is_ours(x):
        return [x.__name__]
    if isinstance(x, type):
        bases = (cls for cls in x.__mro__ if not _is_ours(cls))
        return [x.__qualname__, *(y for cls in bases for y in _members(cls))]
    if isinstance(x, types.CodeType):
        return [x.co_code, *x.co_names, *x.co_consts]
    if isinstance(x, types.FunctionType):
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *_read_by(x)]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, functools.partial):
        return [x.func, *x.args, x.keywords]
    if hasattr(type(x), "iterate_episodes"):  # Minari's dataset, which holds a random generator
        return [x.id, x.total_steps, x.episode_indices]
    if isinstance(x, Mapping):
        return [part for pair in x.items() for part in pair]
    if isinstance(x, list | tuple | set | frozenset):
        return list(x)
    if hasattr(type(x), "__array__"):
        array = np.asarray(jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x) else x)
        data = b"" if array.dtype.hasobject else array.tobytes()
        return [str(array.shape), zlib.crc32(data)]
    state = getattr(x, "__dict__", {})
    if dataclasses.is_dataclass(x):  # Flax numbers its modules in another attribute.
        state = {field.name: state.get(field.name) for field in dataclasses.fields(x)}
    return [type(x), *(part for pair in state.items() for part in pair)]


def _is_ours(x: Any) -> bool:
    """jaxrl's own code counts only by name, or an upgrade would pass for an edit."""
    return str(x.__module__).startswith("jaxrl.")


def _members(cls: type) -> Iterator[Any]:
    """Its constants and methods. A library's methods count only by their code."""
    for name, x in vars(cls).items():
        x = x.fget if isinstance(x, property) else x
        if inspect.isfunction(x) and inspect.isfunction(x := inspect.unwrap(x)):
            is_written = is_users(x.__code__.co_filename) and x.__code__.co_filename != "<string>"
            yield x if is_written else x.__code__
        elif isinstance(x, (*_PLAIN, tuple)) and not name.startswith("_"):
            yield x


def _read_by(function: types.FunctionType) -> list[Any]:
    """Its closure, and the globals that can be settings. Others are mostly logs and caches."""
    code = function.__code__
    named = map(function.__globals__.get, code.co_names if is_users(code.co_filename) else ())
    kinds = (*_PLAIN, tuple, dict, type, types.FunctionType)
    values = [x for x in named if isinstance(x, kinds) or dataclasses.is_dataclass(x)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It may be empty.
            values.append(cell.cell_contents)
    return values
