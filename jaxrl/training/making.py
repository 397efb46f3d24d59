"""`make_train`: check what the user gave, and return the run as one function."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.files import ConfigSource, Fields, read_fields
from jaxrl.core.config.loading import load_config
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.schedules import Schedule
from jaxrl.core.config.settings import checked, settings_of
from jaxrl.core.config.tracing import Floats
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.fingerprints import fingerprint
from jaxrl.core.records import Result, UserObjects, to_columns
from jaxrl.core.trees import copied, first_difference
from jaxrl.envs.hosted import refuse_tracing
from jaxrl.training.caching import compilation_cached, remembered
from jaxrl.training.driver import Driver
from jaxrl.training.groups import Group
from jaxrl.training.inert import refuse_inert
from jaxrl.training.runners import devices
from jaxrl.training.runners.base import Runner, RunState, first_state
from jaxrl.training.runners.streams import as_key, origin_of
from jaxrl.training.setup import make_runner, prepare


class Train(Protocol):
    def __call__(
        self, key: PRNGKeyArray, *, state: Any = None, until_step: Any = None, **settings: Any
    ) -> Result: ...


@dataclasses.dataclass(frozen=True)
class MakeTrain:
    """`make_train(config)` returns `train(key, **float_settings) -> Result`, which is a whole run.

    `config` is a `Config`, a dict of its fields, a TOML path or a preset name. `env` and `test_env`
    take your own `extend.Env` or gymnax environment, or a function that builds a Gymnasium one;
    `network` a Flax module; and `optimizer` an Optax transformation. `axis_name` makes one
    data-parallel learner out of the replicas of your own `jax.pmap`.

    `train(key, until_step=n)` pauses there, and `train(key, state=result.state)` goes on to the
    end. From a state that is at the end, it trains for `total_steps` more.
    """

    _config_class: type[RunConfig] | None = None  # or any
    __name__ = "make_train"

    def __call__(
        self,
        config: RunConfig | ConfigSource,
        *,
        env: Any = None,
        test_env: Any = None,
        network: Any = None,
        optimizer: Any = None,
        axis_name: str | None = None,
    ) -> Train:
        own = UserObjects(env, test_env, network, optimizer)
        settings = _as_config(self._config_class, config)
        if "stop_at_return" in settings._typed:
            raise ConfigError("stop_at_return acts only under fit; use that, or leave it out")

        def build() -> Train:
            return build_train(prepare(settings, own, axis_name), own, axis_name)

        return _following(own, build) if own.names else remembered(settings, axis_name, build)


def _following(own: UserObjects, build: Callable[[], Train]) -> Train:
    """A compiled program keeps the values that an environment had, so an edit needs a new one."""
    latest = build()
    if not own.compiled_envs:
        return latest
    seen = fingerprint(own.compiled_envs)

    @functools.wraps(latest)
    def train(key: PRNGKeyArray, **options: Any) -> Result:
        nonlocal latest, seen
        if fingerprint(own.compiled_envs) != seen:
            latest = build()
        result = latest(key, **options)
        seen = fingerprint(own.compiled_envs)  # Tracing may have filled the env's own caches.
        return result

    return train


def build_train(runner: Runner, own: UserObjects, axis_name: str | None = None) -> Train:
    config = runner.config

    @jax.jit
    def run(key: PRNGKeyArray, floats: Floats, state: Any, until_step: Any) -> Result:
        mapped: Any = runner
        if axis_name is not None:
            mapped = make_runner(_over_axis(config, axis_name), runner.envs, own, axis_name)
            key = devices.first_replica(key, axis_name)
        mapped = mapped.varied(floats)
        return mapped.train(key, _to_go_on_from(state, mapped, key), until_step)

    @compilation_cached()
    def train(
        key: PRNGKeyArray, *, state: Any = None, until_step: Any = None, **hyperparameters: Any
    ) -> Result:
        """Train from `key`. Other keyword arguments replace float settings, and may be traced."""
        key, changes = as_key(key), _checked(config, hyperparameters)
        if changes:
            refuse_inert(config, runner.algorithm.actor, own.names, changes)
        if not (state is None or isinstance(state, RunState)):
            raise ConfigError(f"state is a {type(state).__name__}; pass an earlier result.state")
        part = (state, _checked_step(until_step))
        if not runner.is_on_host:
            result = run(key, changes, *part)
            if own.env is not None or ":" in config.env:  # gymnax's need not be waited for.
                _refuse_blow_ups(runner, result.state)
            return result
        refuse_tracing("train", key, changes, part)
        return _train_on_host(runner, key, changes, *part)

    return train


def _refuse_blow_ups(runner: Runner, state: RunState) -> None:
    """Under `jit` or `vmap` nothing can be raised, and only the metrics show them."""
    if isinstance(state.diverged_at, jax.core.Tracer) or not state.diverged_at:
        return
    if (error := runner.failure(state)).cause != error.LOSS:
        raise error


def _train_on_host(
    runner: Runner, key: PRNGKeyArray, floats: Floats, state: Any, until_step: Any
) -> Result:
    if (state := _to_go_on_from(state, runner, key)) is None:
        state = runner.jitted(first_state)(key, floats)
    else:  # An update writes over the buffer, and this one is the caller's.
        state = runner.place(state._replace(origin=origin_of(key), stored=copied(state.stored)))
    position, pause = runner.position(state), math.inf if until_step is None else int(until_step)
    if position[1] >= pause:
        raise ConfigError(f"until_step is {pause}, but state is at {position[1]}; raise it")
    group = Group(runner, dataclasses.replace(runner.config, **floats), floats)
    driver, rows = Driver(group, runner.clock.in_lap(int(runner.clock.lap(*position)))), []
    for now in driver.until(driver.start(state), pause):
        rows += now.rows * (now.is_logged or now.step >= pause)
    if now.failure or now.diverged:
        raise now.failure or now.diverged[0]
    policy = runner.policy(devices.local_copy(now.state.learner.params))
    return Result(policy, now.state, jax.device_put(to_columns(rows, runner.clock.dtype)))


def _to_go_on_from(state: Any, runner: Runner, key: PRNGKeyArray) -> Any:
    """The state's open log interval is dropped, since other settings may log other metrics."""
    if state is None:
        return None
    like = jax.eval_shape(runner.init, key)
    logs = jax.tree.map(jnp.zeros_like, (like.summary, like.test_summary))
    state = state._replace(summary=logs[0], test_summary=logs[1])
    if difference := first_difference(like, state, lambda x: x.shape):
        path, wanted, given = difference
        raise ConfigError(
            f"state{path} has shape {given}, but this run's has {wanted}; go on with the same "
            "env, network and sizes, and map over the states of several runs"
        )
    return state


def _checked_step(step: Any) -> Any:
    if isinstance(step, jax.core.Tracer):
        return step.astype(jnp.uint32)
    limits = {"at_least": 1, "at_most": 2**32 - 1}
    return None if step is None else np.uint32(checked("until_step", step, int, **limits))


def _as_config(config_class: type[RunConfig] | None, source: Any) -> RunConfig:
    if config_class is None:
        return load_config(source)
    if isinstance(source, config_class) and source.algorithm == config_class.algorithm:
        return source
    fields = (
        Fields(source.algorithm, {}, {}) if isinstance(source, RunConfig) else read_fields(source)
    )
    if fields.algorithm not in (None, config_class.algorithm):
        raise ConfigError(
            f"algorithm is {fields.algorithm!r} in this config, but this is "
            f"the make_train of {config_class.algorithm}; use that algorithm's make_train"
        )
    return fields.build(config_class, {})


def _over_axis(config: RunConfig, axis_name: str) -> RunConfig:
    """The config for the replicas of the user's own `pmap`."""
    try:
        size = lax.axis_size(axis_name)
    except NameError:
        raise ConfigError(
            f"axis_name is {axis_name!r}, but train is not mapped over that axis; call "
            f"jax.pmap(train, axis_name={axis_name!r}), or use num_devices instead"
        ) from None
    if config.num_devices not in (1, size):
        raise ConfigError(
            f"num_devices = {config.num_devices}, but axis {axis_name!r} has {size} replicas; "
            "leave num_devices out when you give axis_name"
        )
    return dataclasses.replace(config, num_devices=size)


def _checked(config: RunConfig, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    settings = settings_of(type(config))
    found: dict[str, Any] = {}
    for name, value in hyperparameters.items():
        if name not in settings:
            raise unknown(f"{config.algorithm} setting", name, settings)
        if name == "stop_at_return":
            raise ConfigError("stop_at_return acts only under fit; set it in the config of that")
        if settings[name].kind is not float:
            raise ConfigError(
                f"{name} shapes the compiled program, and train takes only float settings; set "
                "it in the config"
            )
        if getattr(value, "ndim", 0):
            raise ConfigError(
                f"{name} has shape {value.shape}, but must be one number; for a sweep, call "
                f"jax.vmap(train)(keys, {name}=values)"
            )
        if isinstance(value, jax.core.Tracer):
            found[name] = value.astype(jnp.float32)
        elif isinstance(value := settings[name].check(value), Schedule):
            raise ConfigError(
                f"{name} is a schedule, and train takes numbers; set it in the config"
            )
        else:
            found[name] = np.float32(value)
    return found
