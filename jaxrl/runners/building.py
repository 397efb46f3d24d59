"""From a config and the user's own objects to a runner, with every check that needs them all."""

import contextlib
import warnings
from pathlib import Path

import jax
import psutil

from jaxrl.core.config import BaseConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import HostEnv, Own, Parts
from jaxrl.core.spaces import ACTION_MASK
from jaxrl.envs import make_env
from jaxrl.runners.base import Envs, Runner
from jaxrl.runners.compiled import CompiledRunner
from jaxrl.runners.host import HostRunner

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BYTES_BESIDE_OBSERVATION = 16  # at the least: action, reward, value and log-probability


def make_envs(config: BaseConfig, own: Own) -> Envs:
    source = config.env if own.env is None else own.env
    train = make_env(source, config.env_options, config.num_env_workers)
    spec = train.spec
    if (
        isinstance(spec.observation, dict)
        and ACTION_MASK in spec.observation
        and not spec.has_action_mask
    ):
        warnings.warn(
            f"env's {ACTION_MASK} is {spec.observation[ACTION_MASK]}, and masks nothing; it needs "
            f"discrete actions, and one flat entry for each option of {spec.action}",
            stacklevel=4,
        )
    test_source = config.test_env if own.test_env is None else own.test_env
    if isinstance(test_source, str) and test_source in ("", "same"):
        test_source = source if test_source else None
    if test_source is None:
        if config.test_env_options or config.num_test_envs:
            name = "num_test_envs" if config.num_test_envs else "test_env_options"
            raise ConfigError(f"{name} is set, but test_env is not; set test_env = 'same'")
        envs = Envs(train)
    else:
        envs = Envs(train, _make_test_env(config, test_source, train))
    _check_memory(config, envs)
    return envs


def make_runner(config: BaseConfig, envs: Envs, own: Own, axis_name: str | None = None) -> Runner:
    """The environment's type picks the runner."""
    time_limit = getattr(envs.train, "time_limit", 0)
    parts = Parts(envs.train.spec, own.network, own.optimizer, axis_name, time_limit)
    if not isinstance(envs.train, HostEnv):
        return CompiledRunner(config, envs, parts)
    if axis_name is not None:
        raise ConfigError(
            "axis_name needs a pmap, and an envpool or Gymnasium env cannot be mapped; set "
            "num_devices instead"
        )
    return HostRunner(config, envs, parts)


def _make_test_env(config: BaseConfig, source: object, train: object) -> object:
    try:
        test = make_env(source, config.test_env_options, config.num_env_workers)
    except ConfigError as error:
        raise ConfigError(f"in test_env: {error}") from error.__cause__
    if isinstance(test, HostEnv) != isinstance(train, HostEnv):
        raise ConfigError(
            "test_env and env need the same runner, but only one of them is a gymnax "
            "environment or a grid: maze; take both from those, or both from envpool or Gymnasium"
        )
    if not test.spec.has_shapes_of(train.spec):  # type: ignore[attr-defined]
        raise ConfigError(
            f"test_env has {test.spec}, but env has {train.spec}; give it the same spaces, and "  # type: ignore[attr-defined]
            "repeat in test_env_options any option that shapes them"
        )
    return test


def _check_memory(config: BaseConfig, envs: Envs) -> None:
    """Refuse what cannot fit. The count is a lower bound, so nothing that fits is refused."""
    hosts = jax.process_count() if config.num_devices > 1 else 1
    is_host = isinstance(envs.train, HostEnv)
    if is_host:
        like = jax.eval_shape(envs.train.spec.blank_observation)
    else:
        like = jax.eval_shape(lambda: envs.train.reset(jax.random.key(0)[None])[1].observation)
    row = _BYTES_BESIDE_OBSERVATION + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like))
    copies = 2 if is_host and config.policy_lag else 1
    rollout, memory = copies * row * config.steps_per_update // hosts, _host_memory()
    local = max(1, config.num_devices // hosts)
    room = memory_per_device(local) * local
    if rollout > room:
        twice = ", twice over with policy_lag = 1," if copies == 2 else ""
        raise ConfigError(
            f"a rollout of num_envs x rollout_length = {config.num_envs:,} x "
            f"{config.rollout_length:,} rows{twice} takes {rollout / 2**30:,.1f} GiB, but there "
            f"is {room / 2**30:,.1f} GiB of memory; lower num_envs or rollout_length"
        )
    counts = (config.num_envs, config.num_test_envs or config.num_envs)
    pools = sum(getattr(env, "bytes_per_env", 0) * n for env, n in zip(envs, counts, strict=True))
    if pools // hosts > memory:
        raise ConfigError(
            f"the environments themselves take {pools / hosts / 2**30:,.1f} GiB, but there is "
            f"{memory / 2**30:,.1f} GiB of memory; lower num_envs or num_test_envs"
        )


def memory_per_device(count: int) -> int:
    """The bytes of each, when `count` of this host's devices are in use."""
    own = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return own or _host_memory() // count


def _host_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
