"""The arguments that commands share: a config with `--any-setting VALUE`, or a run."""

import argparse
import contextlib
import dataclasses
import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jaxrl.cli.parsing import after_imports, imported_code
from jaxrl.core.config.files import RECORD, Fields, presets, read_fields
from jaxrl.core.config.loading import config_class, to_toml
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Setting, settings_of
from jaxrl.core.errors import ConfigError, blaming, unknown
from jaxrl.core.registry import ALGORITHMS
from jaxrl.runs.store.folder import stored_config
from jaxrl.runs.store.paths import as_folder

_METAVARS = {int: "N", float: "X", bool: "true|false", tuple: "N", list: "N", Mapping: "NAME=VALUE"}
_NUM_WORDS = {bool: "?", tuple: "*", list: "*", Mapping: "+"}


def parse_config(
    parser: argparse.ArgumentParser, argv: list[str]
) -> tuple[RunConfig, argparse.Namespace]:
    """A preset, file or run and then flags, of `parser` and for the settings of its algorithm."""
    parser.add_argument("config", metavar="PRESET_OR_TOML", help="see `jaxrl list`, or give a run")
    parser.epilog = f"`{parser.prog} PRESET_OR_TOML --help` lists every setting."
    argv = after_imports(parser.prog, argv)
    if not argv or argv[0].startswith("-"):
        parser.parse_known_args(argv)  # answers --help
        parser.error("the preset or TOML file must come first")
    words = [re.sub(r"^--\w[\w-]*", lambda m: m[0].replace("_", "-"), word) for word in argv[1:]]

    cls, fields = _source(argv[0])
    _add_settings(parser, cls, fields.for_class(cls))
    # Without a space before it, argparse takes -1e-3 for a flag.
    words = [f" {word}" if re.match(r"-(\.?\d|inf)", word) else word for word in words]
    flags, leftover = parser.parse_known_args([argv[0], *words])
    if leftover and leftover[0].startswith("--"):
        known = ("--" + name.replace("_", "-") for name in (*vars(flags), *settings_of(cls)))
        raise unknown(
            "setting", leftover[0].partition("=")[0], (x for x in known if x != "--config")
        )
    if leftover:
        parser.error(f"unexpected argument {leftover[0].strip()!r}")
    return _with_flags(cls, fields, flags), flags


def _source(word: str) -> tuple[type[RunConfig], Fields]:
    if folder := stored_run(word):
        config = stored_config(folder)
        given = {name: getattr(config, name) for name in settings_of(type(config))}
        return type(config), Fields(config.algorithm, given, {}, is_typed=False)
    fields = read_fields(word)
    return config_class(fields.algorithm), fields


def default_folder(source: str, config: RunConfig, more: str, prefix: str = "") -> Path:
    """The same settings and imported code find their run again, and any others start another."""
    digest = hashlib.sha256(
        to_toml(config).encode() + os.fsencode(more) + imported_code()
    ).hexdigest()
    return Path("runs") / f"{prefix}{config.algorithm}-{Path(source).stem}-{digest[:8]}"


def stored_run(source: str) -> Path | None:
    """The run folder that a command names in place of a config, if it does."""
    if source in ALGORITHMS or source in presets():
        return None
    folder = as_folder(source, "config")
    return folder if (folder / RECORD).exists() else None


def step_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder")
    add("--checkpoint", type=step_or_name, default="latest", metavar="latest|best|STEP")
    add("--greedy", action="store_true", help="take the likeliest action instead of a sample")


def _add_settings(
    parser: argparse.ArgumentParser, config_class: type[RunConfig], fields: Mapping[str, Any]
) -> None:
    """One flag per setting. Its help shows the value that `fields` or the class gives it."""
    group = parser.add_argument_group(f"{config_class.algorithm} settings")
    with blaming(f"the defaults of algorithm {config_class.algorithm!r}"):
        current = dataclasses.asdict(config_class()) | dict(fields)
    for name, setting in settings_of(config_class).items():
        flag = "--" + name.replace("_", "-")
        extra: dict[str, Any] = {"const": "true"} if setting.kind is bool else {}
        if setting.kind is Mapping:
            extra["action"] = "extend"
        kind = str if setting.items[0] is str else setting.kind
        add = partial(
            group.add_argument,
            nargs=_NUM_WORDS.get(setting.kind),
            metavar="|".join(map(str, setting.choices)) or _METAVARS.get(kind, "NAME"),
            default=argparse.SUPPRESS,
            help=f"{setting.doc} [{current[name]}]".replace("%", "%%"),
        )
        try:
            add(flag, **extra)
        except argparse.ArgumentError:
            message = f"the setting {name} is named like {parser.prog}'s {flag}; rename it"
            raise ConfigError(message) from None


def _with_flags(
    config_class: type[RunConfig], fields: Fields, flags: argparse.Namespace
) -> RunConfig:
    """The config of `fields` and the given flags. `--env-options` adds to the file's."""
    changes = {}
    for name, setting in settings_of(config_class).items():
        if name in flags:
            value = _parse(setting, getattr(flags, name))
            is_table = setting.kind is Mapping
            changes[name] = setting.check(fields.given.get(name, {})) | value if is_table else value
    return fields.build(config_class, changes)


def parse_options(setting: str, words: list[str]) -> dict[str, Any]:
    pairs = [word.partition("=") for word in words]
    for name, equals, _ in pairs:
        if not equals:
            raise ConfigError(f"{setting} has {name!r}, but each entry must be NAME=VALUE")
    return {name.strip(): _value(text) for name, _, text in pairs}


def parse_lists(flag: str, words: list[str], form: str) -> dict[str, list[Any]]:
    lists = {}
    for word in words:
        name, equals, text = word.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or name in lists:
            raise ConfigError(f"{flag} has {word!r}, but takes each setting once, as {form}")
        lists[name] = parse_values(text)
    return lists


def parse_ranges(words: list[str] | None) -> Any:
    """`--normalize`: a file, `none`, or `ENV=LOW,HIGH` for each environment."""
    if not words or (len(words) == 1 and ("=" not in words[0] or os.path.exists(words[0]))):
        return words and words[0]
    pairs = (word.rpartition("=") for word in words)
    return {env: parse_values(text.strip("[]() ")) for env, _, text in pairs}


def parse_values(text: str) -> list[Any]:
    """Values between commas, such as `1e-3,inf`, `relu,tanh` or `[32],[64,64]`."""
    return [
        _value(word.strip()) for word in re.findall(r"(?:\[[^]]*]|\{[^}]*}|\([^)]*\)|[^,])+", text)
    ]


def _parse(setting: Setting, words: Any) -> Any:
    if setting.is_optional and "".join(words).lower() == "none":
        return None
    if setting.kind in (tuple, list) and setting.items[0] is str:  # A name may have a space.
        return [x.strip(" \"'") for word in words for x in word.strip("[]").split(",") if x.strip()]
    if setting.kind in (tuple, list):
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
