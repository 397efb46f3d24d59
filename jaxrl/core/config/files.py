"""Finding and reading TOML configs and presets. Imports no JAX."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.core import migration
from jaxrl.core.config.settings import checked, settings_of
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.registry import ALGORITHMS, IF_OWN

RECORD, CONFIG = "run.json", "config.toml"  # of a run folder
MAX_BYTES = 1_000_000
NONE = "set_to_none"  # TOML has no None, so this lists the settings that are.

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]


def presets() -> dict[str, Path]:
    """Preset files by name. A wheel has them inside the package, a checkout beside it."""
    package = Path(__file__).parents[2]
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(root.glob("*/*.toml"))}


class Fields(NamedTuple):
    algorithm: Any  # or None
    given: dict[str, Any]
    implied: dict[str, Any]  # by the migration, for those that its algorithm has
    is_typed: bool = True  # and not a preset, or a config that jaxrl stored

    def build(self, config_class: Any, changes: Mapping[str, Any]) -> Any:
        config = config_class(**(fields := self.for_class(config_class)) | dict(changes))
        untyped = [name for name in fields if name not in changes and name != "_inherited"]
        return config if self.is_typed else config._inheriting(untyped)

    def for_class(self, config_class: type) -> dict[str, Any]:
        known = settings_of(config_class)
        return {name: x for name, x in self.implied.items() if name in known} | self.given


def read_fields(source: ConfigSource) -> Fields:
    """Those of a dict, a TOML path, a run folder or a preset."""
    if isinstance(source, Mapping):
        stored = dict(source)
    elif isinstance(source, str) and source in ALGORITHMS and not os.path.isfile(source):
        stored = {"algorithm": source}
    elif isinstance(source, str | os.PathLike):
        stored = _read_toml(path := _locate(source))
        if path.parent == Path(os.path.expanduser(source)):
            refuse_stored_imports(path.parent, stored)
    else:
        raise ConfigError(
            f"config is a {type(source).__name__}, but must be a Config, a dict of settings, "
            "a TOML path or a preset name"
        )
    fields, implied = migration.config(stored, "the config")
    fields |= dict.fromkeys(checked(NONE, fields.pop(NONE, ()), tuple, items=(str, ...)))
    is_preset = isinstance(source, str) and source in presets() and not os.path.isfile(source)
    is_typed = not (is_preset or migration.is_whole(stored))
    algorithm = fields.pop("algorithm", None)
    return Fields(algorithm, {str(k): x for k, x in fields.items()}, implied, is_typed)


_ZOOS = re.compile(r"pettingzoo:(pettingzoo|mpe2|magent2)(\.[a-z]\w*)*\.[a-z]\w*_v\d+")


def refuse_imports(folder: Path | str, names: Iterable[str], fix: str) -> None:
    for name in names:
        is_zoo = name.startswith("pettingzoo:") and not _ZOOS.fullmatch(name)
        if is_zoo or (name.startswith("gymnasium:") and name.count(":") > 1):
            raise ConfigError(
                f"{folder} has env {name!r}, and a run's files may not choose a module to "
                f"import; if you trust it, {fix}"
            )


def refuse_stored_imports(folder: Path, fields: Mapping[str, Any]) -> None:
    """For the settings of a run that is named in place of a config."""
    names = (str(fields.get(name)) for name in ("env", "test_env"))
    refuse_imports(folder, names, f"give its {CONFIG} as the config, and it as the run's folder")


def _locate(source: str | os.PathLike[str]) -> Path:
    path, known = Path(os.path.expanduser(source)), presets()
    if os.path.isfile(path):
        return path
    if path.as_posix() in known:
        return known[path.as_posix()]
    if os.path.isfile(path / RECORD):
        return path / CONFIG
    if os.path.isdir(path):
        raise ConfigError(f"config {str(path)!r} is a folder; name a TOML file, a run or a preset")
    if path.suffix == ".toml":
        raise ConfigError(f"config file {str(path)!r} does not exist; check the path")
    error = unknown("preset", os.fspath(source), [*known, *ALGORITHMS.added])
    raise ConfigError(f"{error} {IF_OWN}") if path.name == str(source) else error


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is over 1 MB, too large for a config; check the path")
        return parse_toml(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def parse_toml(data: bytes, path: Path) -> dict[str, Any]:
    try:
        # Windows PowerShell redirects to UTF-16, and Notepad may add a byte-order mark.
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
