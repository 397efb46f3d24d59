"""A search's folder: what the search is, and Optuna's record of it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core.config.loading import as_stored, differences, load_config, to_toml
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError, one_line
from jaxrl.core.migration import FORMAT_VERSION, VERSION
from jaxrl.runs.store.folder import read_json
from jaxrl.runs.store.paths import write_whole

MARKER, BASE, _JOURNAL = "search.json", "base.toml", "optuna.log"


def claim(folder: Path, config: RunConfig, about: dict[str, Any]) -> None:
    """Write down what the search is, or check that it is the one that the folder has."""
    about = json.loads(json.dumps({VERSION: FORMAT_VERSION} | about))
    if has_begun := (folder / _JOURNAL).exists():
        stored = read_json(folder / MARKER, FORMAT_VERSION)
        old = as_stored(load_config(folder / BASE)) | {
            n: stored.get(n, x) for n, x in about.items()
        }
        if changes := differences(old, as_stored(config) | about, [VERSION]):
            raise ConfigError(
                f"run_dir {folder} holds a different search ({changes}); choose a new folder, or "
                f"resume with {folder / BASE} as the config and the same options"
            )
        about = stored | {VERSION: FORMAT_VERSION}
    write_whole(folder / MARKER, f"{json.dumps(about, indent=2)}\n".encode())
    if not has_begun:
        write_whole(folder / BASE, to_toml(config).encode())


@contextlib.contextmanager
def reading_journal(folder: Path) -> Iterator[None]:
    """Optuna replays its journal without checking it, so damage can raise any error."""
    try:
        yield
    except (ConfigError, OSError):
        raise
    except Exception as error:
        raise ConfigError(
            f"{folder / _JOURNAL} is damaged ({one_line(error)}); restore it, or use a new folder"
        ) from None


def open_storage(optuna: Any, folder: Path) -> Any:
    """The folder is locked already, and a lock of Optuna's own would outlive a killed search."""

    class Unlocked:
        acquire = release = staticmethod(lambda: True)

    path = folder / _JOURNAL
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        *lines, cut = file.read().split(b"\n")
        for number, line in enumerate(lines, 1):  # Optuna would pass over a damaged last one.
            try:
                json.loads(line)["op_code"]
            except (ValueError, KeyError, TypeError):
                raise ConfigError(
                    f"{path} is damaged at line {number}; restore it, or delete that line and all "
                    "after it to go on from the trials before"
                ) from None
        file.truncate(file.tell() - len(cut))  # A kill may have cut the last line short.
    backend = optuna.storages.journal.JournalFileBackend(str(path), Unlocked())
    return optuna.storages.JournalStorage(backend)
