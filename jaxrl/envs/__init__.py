"""Adapters that bring environments to one step convention. Internal."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxrl.core.records import CompiledEnv


def make_env(env: Any, options: Mapping[str, Any]) -> CompiledEnv:
    """Adapt a name or a user's environment.

    A name with the same plain options gives the same object, so that JAX reuses its programs.
    """
    items: Any = tuple((name, type(value), value) for name, value in options.items())
    is_plain = all(isinstance(x, str | int | float) for x in (env, *options.values()))
    return (_make_cached if is_plain else _make)(env, items)


def _make(env: Any, items: Any) -> CompiledEnv:
    # gymnax takes seconds to import, and loads matplotlib.
    from jaxrl.envs.gymnax_options import make_gymnax_env

    return make_gymnax_env(env, {name: value for name, _, value in items})


_make_cached = functools.lru_cache(maxsize=32)(_make)
