"""A run folder: telling one from any other folder, and what it records about its run."""

import contextlib
import dataclasses
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import __version__, migration
from jaxrl.core.config import files
from jaxrl.core.config.files import CONFIG, RECORD
from jaxrl.core.config.loading import config_class, to_toml
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Spec
from jaxrl.runs.store.locks import LOCK, Lock, lock
from jaxrl.runs.store.paths import names_in, write_whole
from jaxrl.runs.store.spaces import spec_from_json, spec_to_json


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """What `run.json` holds. `own` names the objects that the user passed, which are not stored."""

    spec: Spec
    own: tuple[str, ...]
    init_from: str | None = None
    settings: tuple[str, ...] = ()  # the names that `config.toml` must have
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)  # of the user's code
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)  # by the migration
    init_with: str = ""  # the checkpoint and the parts of `init_from`, unless the latest and all


@contextlib.contextmanager
def hold(folder: Path, marker: str, kind: str) -> Iterator[Lock]:
    """Lock `folder` for one job. It must be new, empty, or have the `marker` file of its `kind`."""
    with contextlib.ExitStack() as stack:
        try:
            names = set(names_in(folder))
            if marker not in names and names - {LOCK, f"{marker}.tmp"}:
                raise ConfigError(
                    f"run_dir {folder} has other files and is not a {kind}; choose a new folder"
                )
            folder.mkdir(parents=True, exist_ok=True)
            held = stack.enter_context(lock(folder))
        except OSError as error:
            raise ConfigError(
                f"run_dir {folder} is unusable ({error.strerror or error}); choose another"
            ) from None
        yield held


def write_run(folder: Path, config: RunConfig, info: RunInfo) -> None:
    write_record(folder, config, info)
    write_config(folder, config)


def write_record(folder: Path, config: RunConfig, info: RunInfo) -> None:
    stored = {
        migration.VERSION: migration.FORMAT_VERSION,
        "jaxrl_version": __version__,
        **spec_to_json(info.spec),
        "own": info.own,
        "fingerprints": info.fingerprints,
        "init_from": info.init_from,
        "init_with": info.init_with,
        "settings": info.settings or _names(tomllib.loads(to_toml(config))),
    }
    write_whole(folder / RECORD, f"{json.dumps(stored, indent=2)}\n".encode())


def write_config(folder: Path, config: RunConfig) -> None:
    write_whole(folder / CONFIG, to_toml(config).encode())


def read_json(path: Path, format_version: int) -> dict[str, Any]:
    """A file that has any version up to `format_version`."""
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, repr(error)) from None
    if version not in range(1, format_version + 1):
        raise ConfigError(
            f"{path.parent} has format version {version!r}, but this jaxrl reads up to "
            f"{format_version}; upgrade jaxrl"
        )
    return stored


def read_info(folder: Path) -> RunInfo:
    if not (folder / RECORD).exists():
        raise ConfigError(f"run_dir {folder} is not a run: it has no {RECORD}; check the path")
    stored = migration.record(read_json(folder / RECORD, migration.FORMAT_VERSION), folder)
    try:
        own, settings = tuple(stored["own"]), tuple(stored["settings"])
        others = (stored["init_from"], settings, dict(stored["fingerprints"]))
        return RunInfo(spec_from_json(stored), own, *others, stored["renamed"], stored["init_with"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / RECORD, repr(error)) from None


def read_fields(folder: Path, info: RunInfo) -> files.Fields:
    """The whole of `config.toml`. Defaults must not stand in for what has been cut from it."""
    if not (folder / CONFIG).exists():
        raise ConfigError(f"run_dir {folder} has no {CONFIG}; restore it, or use a new folder")
    stored = files.parse_toml((folder / CONFIG).read_bytes(), folder / CONFIG)
    fields = files.read_fields(stored)
    present = {*_names(stored), *fields.given}
    # A cut shows in the tables too, which come last.
    needed = [*info.settings, *["test_env_options"] * ("test_env" in stored)]
    if missing := [name for name in needed if name not in present]:
        raise damaged(folder / CONFIG, f"it lacks {', '.join(missing[:3])}")
    return fields._replace(algorithm=info.renamed.get(str(fields.algorithm), fields.algorithm))


def read_run(folder: Path) -> tuple[RunConfig, RunInfo]:
    info = read_info(folder)
    fields = read_fields(folder, info)
    return fields.build(config_class(fields.algorithm), {}), info


def stored_config(folder: Path) -> RunConfig:
    """For a run that is to go on with its own settings."""
    config = read_run(folder)[0]
    files.refuse_stored_imports(folder, vars(config))
    return config


def _names(fields: dict[str, Any]) -> list[str]:
    options = (f"{n}.{key}" for n, x in fields.items() if isinstance(x, dict) for key in x)
    return [*(name for name in fields if name != "format_version"), *options]


def damaged(path: Path, cause: str) -> ConfigError:
    return ConfigError(f"{path} is damaged ({cause}); restore it")
