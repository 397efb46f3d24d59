"""`--any-setting VALUE`, for the settings of any config class."""

import argparse
import contextlib
import dataclasses
import tomllib
from collections.abc import Mapping
from typing import Any

from jaxrl.core.config import BaseConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.settings import Setting, settings_of

_METAVARS = {int: "N", float: "X", bool: "true|false", tuple: "N", Mapping: "NAME=VALUE"}
_NUM_WORDS = {bool: "?", tuple: "*", Mapping: "+"}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, config_class: type[BaseConfig], fields: Mapping[str, Any]
) -> None:
    """One flag per setting. Its help shows the value that `fields` or the class gives it."""
    group = parser.add_argument_group(f"{config_class.algorithm} settings")
    current = dataclasses.asdict(config_class()) | dict(fields)
    for name, setting in settings_of(config_class).items():
        extra: dict[str, Any] = {"const": "true"} if setting.kind is bool else {}
        if setting.kind is Mapping:
            extra["action"] = "extend"
        group.add_argument(
            flag_of(name),
            nargs=_NUM_WORDS.get(setting.kind),
            metavar="|".join(setting.choices) or _METAVARS.get(setting.kind, "NAME"),
            default=argparse.SUPPRESS,
            help=f"{setting.doc} [{current[name]}]".replace("%", "%%"),
            **extra,
        )


def with_flags(
    config_class: type[BaseConfig], fields: Mapping[str, Any], flags: argparse.Namespace
) -> BaseConfig:
    """The config of `fields` and the given flags. `--env-options` adds to the file's."""
    fields = dict(fields)
    for name, setting in settings_of(config_class).items():
        if name in flags:
            value = _parse(setting, getattr(flags, name))
            is_table = setting.kind is Mapping
            fields[name] = setting.check(fields.get(name, {})) | value if is_table else value
    return config_class(**fields)


def parse_options(setting: str, words: list[str]) -> dict[str, Any]:
    pairs = [word.partition("=") for word in words]
    for name, equals, _ in pairs:
        if not equals:
            raise ConfigError(f"{setting} has {name!r}, but each entry must be NAME=VALUE")
    return {name.strip(): _value(text) for name, _, text in pairs}


def _parse(setting: Setting, words: Any) -> Any:
    if setting.kind is tuple:
        return [_value(word) for word in " ".join(words).strip("[]()").replace(",", " ").split()]
    if setting.kind is Mapping:
        return parse_options(setting.name, words)
    return words if setting.kind is str else _value(words)


def _value(text: str) -> Any:
    """A number, a boolean or a TOML value if `text` reads as one, and else the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for read in (int, float, lambda text: tomllib.loads(f"x = {text}")["x"]):
        with contextlib.suppress(ValueError):
            return read(text)
    return text
