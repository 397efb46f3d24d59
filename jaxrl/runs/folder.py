"""A run folder: telling one from any other folder, and what it records about its run."""

import contextlib
import dataclasses
import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import jaxrl
from jaxrl.core.config import BaseConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Box, Discrete, Spec
from jaxrl.runs.configs import load_config, to_toml

FORMAT_VERSION = 1
_LOCK, _RECORD, _CONFIG = ".lock", "run.json", "config.toml"


@dataclasses.dataclass(frozen=True)
class Record:
    """What `run.json` holds. `own` names the objects that the user passed, which are not stored."""

    spec: Spec
    own: tuple[str, ...]


def as_folder(run_dir: str | os.PathLike[str]) -> Path:
    if not isinstance(run_dir, str | os.PathLike) or "://" in str(run_dir) or run_dir == "":
        raise ConfigError(f"run_dir is {run_dir!r}, but must be the path of a local folder")
    return Path(run_dir).expanduser()


@contextlib.contextmanager
def claim(folder: Path, config: BaseConfig, record: Record) -> Iterator[None]:
    """Hold `folder` for one job. It must be new, empty, or this same run."""
    config_text = to_toml(config)
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        if folder.exists() and not (folder / _RECORD).exists():
            names = {path.name for path in folder.iterdir()}
            if names - {_LOCK, f"{_RECORD}.tmp"}:
                raise ConfigError(
                    f"run_dir {folder} has other files and is not a run; choose a new folder"
                )
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ConfigError(f"run_dir {folder} is in use by a running job; choose another") from None
    except OSError as error:
        raise ConfigError(
            f"run_dir {folder} is unusable ({error.strerror}); choose another"
        ) from None
    try:
        if not (folder / _RECORD).exists():
            _write_record(folder, record)
        if not (folder / _CONFIG).exists():
            write_whole(folder / _CONFIG, config_text)
        _check_same_run(folder, config_text, record)
        yield
    finally:
        lock.release()


def read_run(folder: Path) -> tuple[BaseConfig, Record]:
    if not (folder / _RECORD).is_file():
        raise ConfigError(f"run_dir {folder} is not a run: it has no {_RECORD}; check the path")
    try:
        stored = json.loads((folder / _RECORD).read_text(encoding="utf-8"))
        version = stored["format_version"]
        if version == FORMAT_VERSION:
            spec = Spec(_from_json(stored["observation"]), _from_json(stored["action"]))
            record = Record(spec, tuple(stored["own"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{folder / _RECORD} is damaged ({error!r}); restore it") from None
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{folder} has format version {version!r}, but this jaxrl reads {FORMAT_VERSION}; "
            "upgrade jaxrl"
        )
    return load_config(folder / _CONFIG), record


def write_whole(path: Path, text: str) -> None:
    """A reader, or a run resumed after a kill, finds the old file or the new, never a part."""
    temporary = path.with_name(f"{path.name}.tmp")
    temporary.write_text(text, encoding="utf-8", newline="")
    temporary.replace(path)


def _write_record(folder: Path, record: Record) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "jaxrl_version": jaxrl.__version__,
        "observation": _to_json(record.spec.observation),
        "action": _to_json(record.spec.action),
        "own": record.own,
    }
    write_whole(folder / _RECORD, json.dumps(stored, indent=2) + "\n")


def _check_same_run(folder: Path, config_text: str, record: Record) -> None:
    stored_config, stored_record = read_run(folder)
    old = tomllib.loads(to_toml(stored_config)) | _described(stored_record)
    new = tomllib.loads(config_text) | _described(record)
    names = ["algorithm"] if old["algorithm"] != new["algorithm"] else list(new)
    changes = [f"{n} was {old[n]!r} and is now {new[n]!r}" for n in names if old[n] != new[n]]
    if changes:
        raise ConfigError(
            f"run_dir {folder} holds a different run ({'; '.join(changes)}); choose a new "
            "folder, or use the old settings to resume"
        )


def _described(record: Record) -> dict[str, Any]:
    return {"the env's spaces": record.spec, "the list of your own objects": record.own}


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"dict": {name: _to_json(part) for name, part in space.items()}}
    if isinstance(space, tuple):
        return {"tuple": [_to_json(part) for part in space]}
    return {type(space).__name__.lower(): dataclasses.asdict(space)}


def _from_json(stored: dict[str, Any]) -> Any:
    ((kind, content),) = stored.items()
    if kind == "dict":
        return {name: _from_json(part) for name, part in content.items()}
    if kind == "tuple":
        return tuple(_from_json(part) for part in content)
    fields = {name: tuple(x) if isinstance(x, list) else x for name, x in content.items()}
    return {"discrete": Discrete, "box": Box}[kind](**fields)
