"""Giving your own algorithm, network or environments a name that configs can use."""

from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import settings_of
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context
from jaxrl.core.registry import ALGORITHMS, NETWORKS, SUITES
from jaxrl.envs.prefixes import Suite
from jaxrl.extend.making import MakeTrain
from jaxrl.training.learning.algorithm import Algorithm

make_train = MakeTrain()


def register_algorithm(
    config_class: type[RunConfig], build: Callable[[Any, Context], Algorithm]
) -> MakeTrain:
    """Register `build(config, context)` as `config_class.algorithm`, and return its `make_train`.

    Float settings may be traced when `build` is called, so do not branch on them.
    """
    if not (isinstance(config_class, type) and issubclass(config_class, RunConfig)):
        raise ConfigError(f"{config_class!r} must be a subclass of extend.RunConfig")
    name = vars(config_class).get("algorithm")
    if name is None or "algorithm" in settings_of(config_class):
        raise ConfigError(
            f'{config_class.__name__} needs a name; add algorithm = "mine", with no type annotation'
        )
    _function(build, f"algorithm {name!r}")
    is_ours = config_class.__module__.split(".")[:2] == ["jaxrl", name]
    is_built_in = is_ours and "_build" not in vars(config_class)  # and not registered again
    if not is_built_in:
        ALGORITHMS.add(name, config_class)
    config_class._build, config_class._is_built_in = build, is_built_in  # type: ignore[assignment, method-assign]
    return MakeTrain(config_class)


def register_network(name: str, build: Callable[..., Any]) -> None:
    """Let `network = name` mean `build(spec, **network_options)`, which returns a Flax module."""
    NETWORKS.add(name, _function(build, f"network {name!r}"))


def register_suite(
    prefix: str,
    make: Callable[..., Any],
    *,
    on_host: bool = False,
    names: Callable[[], Iterable[str]] | None = None,
) -> None:
    """Let `env = "prefix:Name"` mean `make("Name", **env_options)`.

    `make` returns an `Env` or a gymnax environment, or with `on_host` one Gymnasium environment.
    With `names`, `jaxrl list envs` shows them, and any other name is refused with the nearest.
    """
    of = f"env prefix {prefix!r}"
    suite = Suite(_function(make, of), on_host, None if names is None else _function(names, of))
    SUITES.add(prefix, suite)


def _function(given: Any, of: str) -> Any:
    # A Flax module can be called too, but only once it has weights.
    if not callable(given) or isinstance(given, nn.Module):
        raise ConfigError(f"{of} is registered with a {type(given).__name__}, but needs a function")
    return given
