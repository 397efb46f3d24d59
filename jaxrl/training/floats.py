"""Checking the values that a compiled run takes as arguments: float settings and `env_options`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config.options import OPTION, Options, apart
from jaxrl.core.config.schedules import Schedule
from jaxrl.core.config.settings import Setting, checked, settings_of
from jaxrl.core.config.tracing import Floats
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.envs.moving import check_movable
from jaxrl.training.runners.base import Runner


def checked_floats(runner: Runner, given: Mapping[str, Any]) -> Floats:
    """From keywords, of which `env_options` is a dict, to numbers by their dotted names."""
    config, given = runner.config, dict(given)
    options = checked("env_options", given.pop("env_options", {}), Mapping)
    settings = settings_of(type(config))
    found: Floats = {}
    for name, value in (given | {OPTION + name: x for name, x in options.items()}).items():
        declared = Setting("", name=name, kind=float, takes_schedule=True)
        if not name.startswith(OPTION):
            if name not in settings:
                raise unknown(f"{config.algorithm} setting", name, settings)
            declared = settings[name]
        found[name] = _number(declared, value)
    _, schedules, ranges = Options.of(config.env_options)
    for name in sorted(apart(found)[1].keys() & {*schedules, *ranges}):
        raise ConfigError(
            f"{OPTION}{name} is {config.env_options[name]} in the config, and so cannot be given "
            "a value too; make it one number there"
        )
    check_movable(runner.envs.train, apart(found)[1])
    return found


def _number(declared: Setting, value: Any) -> Any:
    name = declared.name
    if name == "stop_at_return":
        raise ConfigError("stop_at_return acts only under fit; set it in the config of that")
    if declared.kind is not float:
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
        return value.astype(jnp.float32)
    if isinstance(value := declared.check(value), Schedule):
        raise ConfigError(f"{name} is a schedule, and train takes numbers; set it in the config")
    return np.float32(value)
