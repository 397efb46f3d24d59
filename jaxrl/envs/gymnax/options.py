"""Building a gymnax environment, with `env_options` checked and applied."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import gymnax
import jax
import numpy as np

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, one_line, unknown
from jaxrl.core.readings import Reading
from jaxrl.envs.gymnax.adapter import GymnaxEnv, OneGymnax, is_plain
from jaxrl.envs.gymnax.wrappers import OneWrapped, WrappedEnv


def make_gymnax_env(env: Any, options: Mapping[str, Any], reading: Reading) -> GymnaxEnv:
    """`env` is a gymnax name, a gymnax environment, or the pair that `gymnax.make` returns."""
    # Constructors and spaces make arrays, which must be concrete even inside a user's `jit`.
    with jax.core.eval_context():
        arguments: list[str] = []
        if isinstance(env, str):
            arguments = _constructor_arguments(env)
            env = _construct(env, {k: v for k, v in options.items() if k in arguments})
        env, params = env if isinstance(env, tuple) and len(env) == 2 else (env, None)
        if isinstance(env, type) or not hasattr(env, "default_params"):
            raise ConfigError(
                f"env is {env!r}, but must be a name such as 'CartPole-v1', an instance of a "
                "gymnax Environment, an (environment, params) pair, or a function that builds a "
                "Gymnasium environment"
            )
        params = env.default_params if params is None else params
        params = _with_options(params, options, arguments)
        if not (is_plain(env) or reading.fresh_wrappers):
            return WrappedEnv(OneWrapped(env, params, reading))
        return GymnaxEnv(OneGymnax(env, params, reading))


def _constructor_arguments(name: str) -> list[str]:
    if name not in gymnax.registered_envs:
        if name in gymnasium.registry:
            raise ConfigError(f"unknown gymnax env {name!r}; did you mean 'gymnasium:{name}'?")
        raise unknown("env", name, gymnax.registered_envs)
    return list(inspect.signature(gymnax.registration._registry[name]).parameters)


def _construct(name: str, arguments: dict[str, Any]) -> tuple[Any, Any]:
    try:
        return gymnax.make(name, **arguments)
    except Exception as error:
        fix = f"; check env_options {arguments}" if arguments else ""
        raise ConfigError(f"env {name!r} could not be built ({one_line(error)}){fix}") from error


def _with_options(params: Any, options: Mapping[str, Any], arguments: list[str]) -> Any:
    fields = (
        [f.name for f in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []
    )
    changes = {}
    for name, value in options.items():
        if name in fields and name not in arguments:
            changes[name] = _like(name, getattr(params, name), value)
        elif name not in arguments:
            raise unknown("env_options entry", name, fields + arguments)
    return dataclasses.replace(params, **changes) if changes else params


def _like(name: str, default: Any, value: Any) -> Any:
    """Check an option against the type of the value that it replaces."""
    label = f"env_options.{name}"
    if name == "max_steps_in_episode":
        steps = checked(label, value, int, at_least=1, at_most=2**31 - 1)
        return float(steps) if isinstance(default, float) else steps
    if isinstance(default, bool):
        return checked(label, value, bool)
    if isinstance(default, int | float):
        number = checked(label, value, float, inf_is_off=True)
        return int(number) if isinstance(default, int) and number.is_integer() else number
    if isinstance(default, jax.Array | np.ndarray):
        try:
            return jax.numpy.asarray(value, default.dtype)
        except (TypeError, ValueError):
            raise ConfigError(f"{label} is {value!r}, but must be an array of numbers") from None
    return value
