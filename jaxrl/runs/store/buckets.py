"""Paths in a Google Cloud Storage bucket, which behave as `pathlib`'s do."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import fsspec.config
from etils import epath

from jaxrl.core.errors import one_line


class BucketPath:
    """Every fault is an `OSError`, where gcsfs and its HTTP and credential libraries have many."""

    def __init__(self, path: Any) -> None:
        # A cached listing would hide what another job has written since.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        self._path = epath.Path(path)

    def __fspath__(self) -> str:
        return os.fspath(self._path)

    __str__ = __fspath__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and self._path == other._path

    def __hash__(self) -> int:
        return hash(self._path)

    def __lt__(self, other: "BucketPath") -> bool:
        return str(self) < str(other)

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self._path / name)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._path, name) if name != "_path" else super().__getattribute__(name)
        return self._guarded(found) if callable(found) else _adopted(found)

    def iterdir(self) -> list["BucketPath"]:
        """gcsfs lists a folder's marker, which the web console makes, under the folder's name."""
        entries = map(BucketPath, self._guarded(lambda: set(self._path.iterdir()))())
        return [entry for entry in entries if entry.name != self.name or entry.exists()]

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            with _as_os_error(self):
                return _adopted(method(*arguments, **options))

        return call


def _adopted(value: Any) -> Any:
    return BucketPath(value) if isinstance(value, epath.Path) else value


@contextlib.contextmanager
def _as_os_error(path: BucketPath) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError):
        raise
    except Exception as error:
        raise OSError(f"the bucket failed on {path}: {one_line(error)}") from error
