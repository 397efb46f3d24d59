"""Configs of any algorithm, from and to TOML."""

import dataclasses
import importlib
import tomllib
from collections.abc import Container, Mapping
from typing import Any

import tomli_w

from jaxrl.core.config.files import NONE, ConfigSource, read_fields
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.schedules import Schedule
from jaxrl.core.config.settings import settings_of
from jaxrl.core.errors import ConfigError
from jaxrl.core.migration import FORMAT_VERSION, VERSION
from jaxrl.core.registry import ALGORITHMS


def config_class(algorithm: Any) -> type[RunConfig]:
    if algorithm is None:
        raise ConfigError(
            f'algorithm is missing from the config; add algorithm = "..." with one of '
            f"{', '.join(ALGORITHMS)}"
        )
    ALGORITHMS.check(algorithm)
    if algorithm in ALGORITHMS.added:
        return ALGORITHMS.added[algorithm]
    return importlib.import_module(f"jaxrl.{algorithm}").Config


def load_config(source: RunConfig | ConfigSource, /, **changes: Any) -> Any:
    """The `Config` of a preset, TOML path, run folder, dict or algorithm's name, with `changes`."""
    if isinstance(source, RunConfig):
        return dataclasses.replace(source, **changes)
    fields = read_fields(source)
    return fields.build(config_class(fields.algorithm), changes)


def to_toml(config: RunConfig, *, without: Container[str] = ()) -> str:
    """Every setting, defaults too, so that the file means the same if a default changes."""
    settings = settings_of(type(config))
    names = [name for name in settings if name not in without]
    fields = {name: _plain(x) for name in names if (x := getattr(config, name)) is not None}
    header: dict[str, Any] = {VERSION: FORMAT_VERSION, "algorithm": config.algorithm}
    if unset := [name for name in names if name not in fields]:
        header[NONE] = unset
    for name, value in fields.items():
        try:
            tomli_w.dumps({name: value}).encode()
        except (TypeError, UnicodeError) as error:
            fix = "give it a number, a name, a boolean or a list of them"
            if name.endswith("env_options"):
                fix = f"build the environment yourself, and pass it as {name[: -len('_options')]}="
            raise ConfigError(f"{name} cannot be stored as TOML ({error}); {fix}") from None
    return tomli_w.dumps(header | fields)


def as_stored(config: RunConfig) -> dict[str, Any]:
    """Its settings as a file would give them back."""
    stored = tomllib.loads(to_toml(config))
    unset = dict.fromkeys(stored.pop(NONE, ()))
    return stored | unset


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], ignored: Container[str] = ()
) -> str:
    """In words, between what a folder has stored and what is asked of it. It is empty if none."""
    names = ["algorithm"] if old["algorithm"] != new["algorithm"] else {**new, **old}
    return "; ".join(
        f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
        for name in names
        if name not in ignored and old.get(name) != new.get(name)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Schedule):
        return str(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
