"""From a name or a user's object to an adapter.

Each library is imported when it is first needed, because each takes seconds.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxrl.core.config.options import Options
from jaxrl.core.errors import ConfigError, blaming, unknown, unknown_info
from jaxrl.core.readings import Reading
from jaxrl.core.registry import SUITES
from jaxrl.envs.batched import Env, OwnEnv
from jaxrl.envs.gymnax.importing import import_gymnax
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.joint import JointEnv, MultiEnv
from jaxrl.envs.moving import check_movable
from jaxrl.envs.prefixes import Suite, suite_named, suite_of
from jaxrl.ops.kernels.plugins import is_on_gpu


def is_on_host(name: str) -> bool:
    prefix = name.partition(":")[0]
    suite = SUITES.added.get(prefix)
    return suite.on_host if suite else prefix in ("envpool", "gymnasium", "minigrid", "pettingzoo")


def make_env(
    env: Any, options: Mapping[str, Any], num_workers: int = 0, env_reading: Iterable[str] = ()
) -> Any:
    """Adapt a name or a user's environment, to a `CompiledEnv` or a `HostEnv`.

    A name with the same plain options gives the same object, so that JAX reuses its programs.
    An option with a schedule has its last value.
    """
    if isinstance(env, HostEnv):
        return env
    if isinstance(env, str) and not env:
        raise ConfigError("env is not set, so there is nothing to play; name one, as with --env")
    reading, options = Reading.of(env_reading, options)
    plain, schedules, ranges = Options.of(options)
    adapted = _adapted(env, plain, num_workers, reading)
    check_movable(adapted, [*schedules, *ranges])
    return _drawing(adapted, tuple(ranges.items())) if ranges else adapted


@functools.lru_cache(maxsize=32)
def _drawing(env: Any, ranges: Any) -> Any:
    return env.drawing(dict(ranges))


def _adapted(env: Any, options: dict[str, Any], num_workers: int, reading: Reading) -> Any:
    prefix, colon, name = env.partition(":") if isinstance(env, str) else ("", "", "")
    suite = suite_named(prefix) if colon else suite_of(env)
    if colon and suite and suite.names and name not in suite.names():
        raise unknown("env", env, (f"{prefix}:{known}" for known in suite.names()))
    if colon and prefix == "minigrid":
        from jaxrl.envs.grid.farama import make_minigrid_env

        return make_minigrid_env(name, options, num_workers)
    if colon and prefix == "pettingzoo":
        from jaxrl.envs.gymnasium.parallel import maker_in

        env, colon = maker_in(name), ""
    if suite.on_host if suite else _is_for_gymnasium(env):
        from jaxrl.envs.gymnasium.making import make_gymnasium_env

        if not suite:
            return make_gymnasium_env(name if colon else env, options, num_workers, reading)
        with blaming(f"env {env!r}"):
            build = functools.partial(suite.make, name)
            return make_gymnasium_env(build, options, num_workers, reading)
    if num_workers:
        raise ConfigError(
            "num_env_workers starts subprocesses for Gymnasium environments only; leave it out "
            "(envpool has its own threads, set by env_options.num_threads)"
        )
    items: Any = tuple((name, type(value), value) for name, value in options.items())
    is_plain = all(isinstance(x, str | int | float) for x in (env, *options.values()))
    return (_make_cached if is_plain else _make)(env, items, reading, suite)


def with_info(env: Any, names: Iterable[str]) -> Any:
    """An adapted `env` that also logs these numbers of its `info`."""
    added = tuple(sorted(set(names) - set(getattr(env, "logged", ()))))
    if added and not hasattr(env, "logging"):
        raise unknown_info(added[0], getattr(env, "logged", ()))
    return _logging(env, added) if added else env


@functools.lru_cache(maxsize=32)
def _logging(env: Any, names: tuple[str, ...]) -> Any:
    with jax.core.eval_context():
        return env.logging(names)


@functools.lru_cache(maxsize=32)
def with_state(env: Any) -> Any:
    """An adapted `env` that also shows the global state of its agents, if it has one."""
    return env.with_state() if hasattr(env, "with_state") else env


def _is_for_gymnasium(env: Any) -> bool:
    if isinstance(env, str):
        return env.startswith("gymnasium:")
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return True
    return hasattr(env, "possible_agents") or (callable(env) and not hasattr(env, "default_params"))


def _make(env: Any, items: Any, reading: Reading, suite: Suite | None = None) -> Any:
    options = {name: value for name, _, value in items}
    prefix, _, name = env.partition(":") if isinstance(env, str) and ":" in env else ("", "", "")
    if prefix == "playground" and reading.warp_on_gpu and is_on_gpu():
        options = {"impl": "warp", "contacts_per_world": 0} | options
    if suite is not None:
        if reading.score_wrappers and "score_wrappers" in inspect.signature(suite.make).parameters:
            options["score_wrappers"] = True
        with blaming(f"env {repr(env) if prefix else type(env).__name__}"), jax.core.eval_context():
            build = functools.partial(suite.make, name if prefix else env, **options)
            if _is_for_gymnasium(made := build()):
                raise ConfigError("it is not in JAX; register its suite with on_host=True")
            (adapted := _make(made, (), reading)).build = build
            return adapted
    if isinstance(env, Env):
        return OwnEnv(env, options, reading.plain_spaces)
    if isinstance(env, MultiEnv):
        return JointEnv(env, options)
    if prefix == "grid":
        from jaxrl.envs.grid.world import GridWorld

        return GridWorld(name, options)
    if prefix == "envpool":
        from jaxrl.envs.envpool.adapter import EnvpoolEnv

        return EnvpoolEnv(name, options, reading)
    import_gymnax()
    from jaxrl.envs.gymnax.options import make_gymnax_env

    return make_gymnax_env(env, options, reading)


_make_cached = functools.lru_cache(maxsize=32)(_make)
