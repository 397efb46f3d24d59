"""The parser of every command, and its `--import`, which runs a user's own code."""

import argparse
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from jaxrl.core.errors import ConfigError, blaming, is_users

TRACEBACK = "--traceback"


_imported: dict[str, bytes] = {}  # the text of each module of the user's that --import has run


class Parser(argparse.ArgumentParser):
    def __init__(self, *, imports: bool = True, **options: Any) -> None:
        options.setdefault("allow_abbrev", False)
        super().__init__(**options)
        if imports:
            text = "a file or module that registers your own algorithm, network or environments"
            self.add_argument("--import", action=_Import, metavar="FILE", help=text)
        # It is here for `--help`. `main` takes it out, as it must also cover errors in parsing.
        self.add_argument(TRACEBACK, action="store_true", help="show an error's whole traceback")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")


def after_imports(prog: str, argv: list[str]) -> list[str]:
    """Run each `--import`, which may register what the other words name, and return those."""
    return Parser(prog=prog, add_help=False).parse_known_args(argv)[1]


class _Import(argparse.Action):
    def __call__(self, parser: Any, flags: Any, source: Any, option: Any = None) -> None:
        path = Path(source).expanduser()
        before = set(sys.modules)
        with blaming(f"--import {source}"):
            if path.suffix == ".py" or os.sep in source:
                _import_file(path.resolve(strict=True))
            else:
                sys.path.append(os.getcwd())
                importlib.import_module(source)
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if os.path.isfile(file) and (name == source or is_users(file)):
                _imported[name] = Path(file).read_bytes()


def imported_code() -> bytes:
    """All that `--import` has run, wherever its files lie."""
    return b"".join(_imported[name] for name in sorted(_imported))


def _import_file(path: Path) -> None:
    """By its name, so that its neighbours, Gymnasium and subprocesses all find the same module."""
    sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    found = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if found is None or Path(found.origin or "").resolve() != path:
        taken = f"is taken by {found.origin}" if found else "is not one that Python can import"
        raise ConfigError(f"the name {path.name} {taken}; rename the file, such as to my_lab.py")
    importlib.import_module(path.stem)
