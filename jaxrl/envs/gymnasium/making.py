"""From a Gymnasium id or a user's function, to the adapter for what it builds."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium

from jaxrl.core.errors import ConfigError, lost_statistics, one_line, unknown
from jaxrl.core.readings import Reading
from jaxrl.core.registry import IF_OWN
from jaxrl.envs.gymnasium.adapter import GymnasiumEnv, built
from jaxrl.envs.gymnasium.group import RESET, layers
from jaxrl.envs.gymnasium.joint import PettingZooEnv
from jaxrl.envs.gymnasium.vectors import Vectors
from jaxrl.envs.hosted import HostEnv

_STATISTICS = ("obs_rms", "return_rms")  # as Gymnasium's wrappers and their copies name them


def make_gymnasium_env(
    source: Any, options: Mapping[str, Any], num_workers: int, reading: Reading
) -> HostEnv:
    """The `options` that the constructor has no argument for are set afterwards."""
    if not (isinstance(source, str) or callable(source)):
        raise ConfigError(
            f"env is {source}, but each of num_envs needs its own; pass a function that "
            "builds one environment, such as lambda: gymnasium.make('CartPole-v1')"
        )
    make = _maker(source) if isinstance(source, str) else source
    later = {name: x for name, x in options.items() if not _takes(make, name, x)}
    build = partial(make, **{name: x for name, x in options.items() if name not in later})
    is_sized = "num_envs" in _parameters(make)
    sample = built(partial(build, num_envs=1) if is_sized else build)
    if hasattr(sample, "possible_agents"):
        sample.close()
        return PettingZooEnv(build, later, num_workers, reading)
    if not isinstance(sample, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise ConfigError(
            f"env returned a {type(sample).__name__}, but must return one gymnasium.Env, a "
            "gymnasium.vector.VectorEnv or a pettingzoo.ParallelEnv"
        )
    with contextlib.ExitStack() as stack:
        stack.callback(sample.close)
        if not reading.allow_running_statistics:
            _refuse_statistics(sample)
        if isinstance(sample, gymnasium.Env):
            return GymnasiumEnv(build, sample, later, num_workers, reading)
        for name in [*["num_env_workers"] * bool(num_workers), *later]:
            raise ConfigError(
                f"{name} cannot reach a VectorEnv, which has its own workers and takes only its "
                "function's arguments; leave it out"
            )
        adapted = Vectors(build, sample, is_sized, reading)
        stack.pop_all()
        return adapted


def _takes(make: Any, name: str, value: Any) -> bool:
    if name.startswith(RESET) or isinstance(value, bool) or not isinstance(value, int | float):
        return not name.startswith(RESET)
    if getattr(make, "func", None) is gymnasium.make and make.args and name != "max_episode_steps":
        make = getattr(make.args[0], "entry_point", make)
        with contextlib.suppress(Exception):  # Building it will report the cause.
            make = gymnasium.envs.registration.load_env_creator(make)
    known = _parameters(make)
    return name in known or any(x.kind is x.VAR_KEYWORD for x in known.values())


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function if callable(function) else gymnasium.make).parameters


def _refuse_statistics(env: Any) -> None:
    for layer in layers(env)[:-1]:
        if not getattr(layer, "update_running_mean", True):
            continue
        for name, x in vars(layer).items():
            if name in _STATISTICS or type(x).__name__ == "RunningMeanStd":
                is_of_rewards = name.startswith(("ret", "rew"))
                setting = "normalize_returns" if is_of_rewards else "normalize_observations"
                raise lost_statistics(type(layer).__name__, setting)


def _maker(name: str) -> Callable[..., gymnasium.Env]:
    """A subprocess lacks whatever this one has registered, so it is given the registry's entry."""
    module, _, name = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise ConfigError(
                f"env names the module {module!r} ({one_line(error)}); install it"
            ) from error
    if name not in gymnasium.registry:
        raise ConfigError(f"{unknown('Gymnasium env', name, gymnasium.registry)} {IF_OWN}")
    return partial(gymnasium.make, gymnasium.registry[name])
