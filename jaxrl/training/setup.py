"""From a config and the user's own objects to a runner, with every check that needs them all."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

import jax

from jaxrl.core.agents import JointSpec
from jaxrl.core.config.off_policy import CriticConfig, OfflineConfig, ReplayConfig
from jaxrl.core.config.parts import EpisodeConfig
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.readings import Reading
from jaxrl.core.records import Context, UserObjects
from jaxrl.core.spaces import ACTION_MASK
from jaxrl.envs.goals import goals_of
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.making import make_env, with_info, with_state
from jaxrl.feeds import Episodes
from jaxrl.ops.kernels.plugins import will_use_accelerator
from jaxrl.training.inert import refuse_inert
from jaxrl.training.learning.joint import refused
from jaxrl.training.learning.parts import check_parts
from jaxrl.training.memory import memory_per_device, refuse_what_cannot_fit
from jaxrl.training.runners.base import Envs, Runner
from jaxrl.training.runners.compiled import CompiledRunner
from jaxrl.training.runners.host.runner import HostRunner
from jaxrl.training.runners.playing import StandIn

_FOR_ONE_AGENT = ReplayConfig | EpisodeConfig | OfflineConfig
_DATA_SHARE = 0.5  # of a device's memory, beyond which a dataset is streamed


def prepare(
    config: RunConfig,
    own: UserObjects,
    axis_name: str | None = None,
    *,
    starts_trained: bool = False,
    varied: Collection[str] = (),
) -> Runner:
    """The runner of a run that can start on this machine. Its neighbours differ in `varied`."""
    runner = make_runner(
        config, make_envs(config, own), own, axis_name, starts_trained=starts_trained
    )
    refuse_what_cannot_fit(runner)
    refuse_inert(config, runner.algorithm.actor, own.names, varied)
    if frozen := getattr(config, "freeze", ()):
        check_parts(
            "freeze", frozen, jax.eval_shape(runner.algorithm.init, jax.random.key(0)).params
        )
    if own.critic is not None and not isinstance(config, CriticConfig):
        raise ConfigError(
            f"critic is for SAC, TD3 and their like; give {config.algorithm} a network"
        )
    _warn_of_costly_resets(runner)
    return runner


def _warn_of_costly_resets(runner: Runner) -> None:
    config, is_costly = runner.config, getattr(runner.envs.train, "has_costly_reset", False)
    could_save = config.rollout_length > 1 and not isinstance(runner.algorithm.feed, Episodes)
    if is_costly and could_save and not config.resets_per_rollout and will_use_accelerator():
        warnings.warn(
            "env's reset is costly, and an accelerator works one out on every step; set "
            "resets_per_rollout = 1, or as many episodes as usually end in a rollout",
            stacklevel=4,
        )


def make_envs(config: RunConfig, own: UserObjects) -> Envs:
    source = config.env if own.env is None else own.env
    if config.is_offline:
        return Envs(_unplayed(config, source, own))
    workers = -(-config.num_env_workers // config.num_actor_threads)  # for each part of the pool
    train = _played(config, source, config.env_options, workers)
    if not isinstance(train, HostEnv) and (
        config.num_actor_devices or config.num_actor_threads > 1
    ):
        name = "num_actor_devices" if config.num_actor_devices else "num_actor_threads"
        raise ConfigError(
            f"{name} is for envpool and Gymnasium, and a compiled environment acts within the "
            "learner's own program; leave it out"
        )
    if config.resets_per_rollout and isinstance(train, HostEnv):
        raise ConfigError(
            "resets_per_rollout is for compiled environments, and envpool and Gymnasium reset "
            "themselves; leave it out"
        )
    is_raw = Reading.of(config.env_reading, config.env_options)[0].raw_action_mask
    for spec in [x.spec for x in getattr(train.spec, "kinds", ())] or [train.spec]:
        has_entry = isinstance(spec.observation, dict) and ACTION_MASK in spec.observation
        if has_entry and not (spec.has_action_mask or is_raw):
            raise ConfigError(
                f"env's {ACTION_MASK} is {spec.observation[ACTION_MASK]}, and would mask nothing; "
                f"it needs discrete actions, and one flat entry for each option of {spec.action}, "
                "or another name if it is only an observation"
            )
    test_source = config.test_env if own.test_env is None else own.test_env
    if isinstance(test_source, str) and test_source in ("", "same"):
        test_source = source if test_source else None
    if test_source is None:
        if config.test_env_options or config.num_test_envs:
            name = "num_test_envs" if config.num_test_envs else "test_env_options"
            raise ConfigError(f"{name} is set, but test_env is not; set test_env = 'same'")
        return Envs(train)
    return Envs(train, _make_test_env(config, test_source, train))


def _played(config: RunConfig, source: Any, options: Any, workers: int) -> Any:
    env = make_env(source, options, workers, config.env_reading)
    if isinstance(env.spec, JointSpec):
        if isinstance(config, _FOR_ONE_AGENT) or config.algorithm == "amigo":
            raise refused(config)
        env = with_state(env) if config.central_critic else env
    return with_info(env, config.log_info)


def _unplayed(config: RunConfig, source: Any, own: UserObjects) -> StandIn:
    scored = None
    if not isinstance(source, str) or source:
        scored = _played(config, source, config.env_options, 0)
    dataset, spec = _dataset(config, own, scored and scored.spec)
    return StandIn(spec, scored=scored, dataset=dataset)


def _dataset(config: Any, own: UserObjects, spec: Any) -> tuple[Any, Any]:
    source = getattr(config, "dataset", "") or None if own.dataset is None else own.dataset
    is_needed = config.is_offline or getattr(config, "demonstrations", 0) != 0
    if source is None and is_needed:
        user = config.algorithm if config.is_offline else "demonstrations"
        raise ConfigError(f"{user} needs a dataset; set dataset = 'minari:ID', or pass dataset=")
    if source is None:
        return None, spec
    if not is_needed:
        fix = "set demonstrations = 0.5" if isinstance(config, ReplayConfig) else "use bc or iql"
        raise ConfigError(f"{config.algorithm} would never draw from dataset; {fix}")
    from jaxrl.training.data.reading import read_dataset  # which is slow to import

    return read_dataset(source, spec, int(_DATA_SHARE * memory_per_device(config.num_devices)))


def make_runner(
    config: RunConfig,
    envs: Envs,
    own: UserObjects,
    axis_name: str | None = None,
    mesh: Any = None,
    *,
    starts_trained: bool = False,
) -> Runner:
    """The environment's type picks the runner. With a `mesh`, it is only for `programs`."""
    known = (getattr(envs.train, "time_limit", 0), getattr(envs.train, "frame_stack", 1))
    context = Context(
        dataclasses.replace(envs.train.spec, reading=config.env_reading),
        own.network,
        own.optimizer,
        axis_name,
        *known,
        starts_trained,
        own.env is not None,
        own.critic,
        envs.train.dataset if config.is_offline else _dataset(config, own, envs.train.spec)[0],
        goals_of(envs.train) if getattr(config, "hindsight_goals", 0) else None,
        getattr(envs.train, "may_wait", False),
    )
    if not isinstance(envs.train, HostEnv):
        return CompiledRunner(config, envs, context, mesh)
    if axis_name is not None:
        raise ConfigError(
            "axis_name needs a pmap, and an envpool or Gymnasium env cannot be mapped; set "
            "num_devices instead"
        )
    return HostRunner(config, envs, context, mesh)


def _make_test_env(config: RunConfig, source: Any, train: Any) -> Any:
    try:
        test = _played(config, source, config.test_env_options, config.num_env_workers)
    except ConfigError as error:
        raise ConfigError(f"in test_env: {error}") from error.__cause__
    if isinstance(test, HostEnv) != isinstance(train, HostEnv):
        raise ConfigError(
            "test_env and env need the same runner, but only one of them is a gymnax "
            "environment or a grid: maze; take both from those, or both from envpool or Gymnasium"
        )
    if not test.spec.has_shapes_of(train.spec):
        raise ConfigError(
            f"test_env has {test.spec}, but env has {train.spec}; give it the same spaces, and "
            "repeat in test_env_options any option that shapes them"
        )
    return test
