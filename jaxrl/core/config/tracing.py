"""Configs whose float settings are traced, so that one program serves many values."""

import contextlib
import dataclasses
import math
from collections.abc import Container, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.loading import config_class, to_toml
from jaxrl.core.config.run import TRACED, RunConfig
from jaxrl.core.config.settings import Role, settings_of, with_role
from jaxrl.core.errors import ConfigError

Floats = dict[str, Any]  # values of float settings, by name

_SOURCE = "_source"  # An instance's attribute: the plain config and the values that it is made of.


def with_traced(config: RunConfig, values: Mapping[str, Any]) -> RunConfig:
    """A copy with `values`, which the constructor would refuse, and all that follows from them."""
    if not values:
        return config
    config, earlier = vars(config).get(_SOURCE, (config, {}))
    traced, values = object.__new__(type(config)), earlier | dict(values)
    marks = {TRACED: set(values), _SOURCE: (config, values)}
    for name, value in (_fields(config) | values | marks).items():
        object.__setattr__(traced, name, value)
    try:
        traced.__post_init__()
    except (jax.errors.JAXTypeError, TypeError):
        # A check of a traced value can be left out. Work on one cannot.
        for name in (name for name, x in values.items() if not isinstance(x, bool)):
            _refuse_if_used(config, name)
        for name, value in (derived(config) | values).items():
            object.__setattr__(traced, name, value)
    return traced


def floats_among(config: RunConfig, names: Container[str]) -> list[str]:
    """Those that a program can take as arguments, as it cannot a schedule or None."""
    known = settings_of(type(config)).items()
    floats = (name for name, x in known if name in names and x.kind is float)
    return [name for name in floats if type(getattr(config, name)) is float]


def is_built_in(config: RunConfig) -> bool:
    """Whether its algorithm is jaxrl's, and its class is no user's subclass."""
    return config._is_built_in and type(config) is config_class(config.algorithm)


def free_floats(config: RunConfig) -> Floats:
    """The settings of a built-in algorithm whose values need not be compiled into a program.

    A value of 0, 1 or infinity is not among them, since it lets the compiler leave work out.
    """
    if not is_built_in(config):
        return {}
    names = settings_of(type(config)).keys() - with_role(type(config), Role.TASK)
    values = {x: getattr(config, x) for x in floats_among(config, names)}
    return {name: np.float32(x) for name, x in values.items() if x not in (0, 1, math.inf)}


def program_of(config: RunConfig, varied: Container[str]) -> tuple[str, str]:
    """It is equal for configs that differ only in their seeds and `varied` float settings."""
    return to_toml(config, without=["seed", *floats_among(config, varied)]), repr(derived(config))


def derived(config: RunConfig) -> dict[str, Any]:
    """What a user's `__post_init__` has stored beside the settings."""
    settings, fresh = settings_of(type(config)), dataclasses.replace(config)
    stored = (vars(fresh) | _fields(fresh)).items()
    return {name: x for name, x in stored if name not in (*settings, "_inherited")}


def _fields(config: RunConfig) -> dict[str, Any]:
    return {x.name: getattr(config, x.name, None) for x in dataclasses.fields(config)}


def _refuse_if_used(config: RunConfig, name: str) -> None:
    """A failed trace cannot tell a check of a value from work on it, so try some other values."""

    def rest(config: RunConfig) -> str:
        return repr(_fields(config) | derived(config) | {name: None})

    now = getattr(config, name) or 1.0
    for factor in (1e-3, 0.5, 0.99, 1.01, 2.0, 1e3):
        other: Any = config
        with contextlib.suppress(ValueError, AssertionError):
            other = dataclasses.replace(other, **{name: factor * now})
        if rest(other) != rest(config):
            raise ConfigError(
                f"{type(config).__name__}.__post_init__ works something out from {name} in a way "
                "that cannot be traced; use jax.numpy there, or give each value its own config"
            )
