"""Files in a local folder or a Google Cloud Storage bucket.

A bucket cannot append to a file, lock one or rename a folder, but it replaces a file all at once.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core.errors import ConfigError, brief

_SECONDS_PER_UPLOAD = 30.0


def as_folder(run_dir: Any, name: str = "run_dir") -> Path:
    """A `pathlib` path, or for a bucket a `BucketPath`, which has the same methods."""
    text = os.fspath(run_dir) if isinstance(run_dir, str | os.PathLike) else ""
    if text.startswith("gs://") and text.removeprefix("gs://").strip("/"):
        from jaxrl.runs.store.buckets import BucketPath  # which is slow to import

        return BucketPath(text)  # type: ignore[return-value]
    # pathlib turns gs://bucket into gs:/bucket, which would be a local folder named "gs:".
    if not text or "\0" in text or re.match(r"[a-z][a-z0-9+]*://|gs:/", text):
        raise ConfigError(
            f"{name} is {brief(run_dir)}, but must be the path of a local folder, or a string like "
            "'gs://bucket/folder'"
        )
    return Path(os.path.expanduser(text))


def as_file(path: Any, name: str) -> Path:
    """Somewhere to write one file, in a folder that exists."""
    file = as_folder(path, name)
    if is_local(file) and (file.is_dir() or not file.parent.is_dir()):
        raise ConfigError(f"{name} is {str(path)!r}, but must name a file in a folder that exists")
    return file


def is_local(path: Any) -> bool:
    return isinstance(path, Path)


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if folder.exists() else []


def write_whole(path: Path, data: bytes) -> None:
    """A reader, or a run resumed after a kill, finds the old file or the new, never a part."""
    with _writing(path):
        target = path.with_name(f"{path.name}.tmp") if is_local(path) else path
        target.write_bytes(data)
        if target != path:
            target.replace(path)


def copy_tree(source: Path, target: Path, *, without: str = "") -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name in set(names_in(source)) - {without}:
        if (source / name).is_dir():
            copy_tree(source / name, target / name)
        else:
            (target / name).write_bytes((source / name).read_bytes())


def remove_tree(path: Any) -> None:
    if is_local(path):
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.rmtree()


class GrowingFile:
    """A file to append to. In a bucket it is written again whole, every so often."""

    def __init__(self, path: Path, start: bytes) -> None:
        self._path, self._data = path, bytearray(start)
        self._write()

    def append(self, data: bytes) -> None:
        if is_local(self._path):
            with _writing(self._path), self._path.open("ab") as file:
                file.write(data)
        else:
            self._data += data
            if time.monotonic() - self._written_at > _SECONDS_PER_UPLOAD:
                self._write()

    def flush(self) -> None:
        if len(self._data) > self._written:
            self._write()

    def _write(self) -> None:
        write_whole(self._path, bytes(self._data))
        self._written, self._written_at = len(self._data), time.monotonic()


def write_failed(path: Path, cause: object) -> OSError:
    return OSError(
        f"{path} could not be written ({cause}); if the disk is full, free some space. Earlier "
        "checkpoints are whole, and the same command resumes from the latest"
    )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_failed(path, error.strerror or error) from error
