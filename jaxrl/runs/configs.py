"""Configs of any algorithm, from and to TOML."""

import dataclasses
import importlib
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import tomli_w

from jaxrl.core.config import ALGORITHMS, OWN_ALGORITHMS, BaseConfig
from jaxrl.core.config_files import FORMAT_VERSION, ConfigSource, read_fields
from jaxrl.core.errors import ConfigError, unknown


def config_class(algorithm: Any) -> type[BaseConfig]:
    if algorithm is None:
        raise ConfigError(
            f'algorithm is missing from the config; add algorithm = "..." with one of '
            f"{', '.join(ALGORITHMS)}"
        )
    if isinstance(algorithm, str) and algorithm in OWN_ALGORITHMS:
        return OWN_ALGORITHMS[algorithm]
    if algorithm not in ALGORITHMS:
        error = unknown("algorithm", algorithm, [*ALGORITHMS, *OWN_ALGORITHMS])
        raise ConfigError(f"{error} (if it is your own, import its Config first)")
    return importlib.import_module(f"jaxrl.{algorithm}").Config


def load_config(source: BaseConfig | ConfigSource, /, **changes: Any) -> Any:
    """The `Config` of a preset name, a TOML path or a dict, with `changes` applied."""
    if isinstance(source, BaseConfig):
        return dataclasses.replace(source, **changes)
    algorithm, fields = read_fields(source)
    return config_class(algorithm)(**fields | changes)


def to_toml(config: BaseConfig, *, without: Container[str] = ()) -> str:
    """Every setting, defaults too, so that the file means the same if a default changes."""
    names = [field.name for field in dataclasses.fields(config) if field.name not in without]
    fields = {name: getattr(config, name) for name in names}
    header = {"format_version": FORMAT_VERSION, "algorithm": config.algorithm}
    try:
        return tomli_w.dumps(header | _plain(fields))
    except TypeError as error:
        raise ConfigError(
            f"env_options cannot be stored as TOML ({error}); build the environment yourself "
            "and pass it as env="
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return np.asarray(value).tolist() if hasattr(value, "tolist") else value
