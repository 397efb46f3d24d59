"""The `jaxrl` command. `--help` and `list` import no JAX."""

import argparse
import importlib
import os
import sys
import tomllib
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jaxrl
from jaxrl.core.config_files import presets
from jaxrl.core.errors import ConfigError, DivergedError, unknown

__all__ = ["main"]

_COMMANDS = {
    "train": "train a preset or a TOML config; `jaxrl train PRESET --help` lists its settings",
    "sweep": "train many seeds and settings, and rank them",
    "check": "tell whether a job compiles and fits on a GPU or a TPU slice that is not here",
    "eval": "score the policy of a run folder",
    "plot": "draw the learning curves of run or sweep folders",
    "record": "film a run's policy as a GIF or MP4, with its attention or its goal",
    "export": "write a run's policy as a file that needs only JAX",
    "list": "list the presets, or with `envs` the compiled environments",
}
_INTERRUPTED, _TERMINATED = 130, 143


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        options.setdefault("allow_abbrev", False)
        super().__init__(**options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. `docs/runs.md` lists the codes."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (ConfigError, DivergedError, OSError) as error:
        print(f"jaxrl: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("jaxrl: interrupted; run the same command to resume", file=sys.stderr)
        return _INTERRUPTED
    except SystemExit as leaving:
        if leaving.code != _TERMINATED:
            raise
        print("jaxrl: terminated; run the same command to resume", file=sys.stderr)
        return _TERMINATED


def run() -> NoReturn:
    """`main` as a whole process, which does not wait at its exit for what may never come."""
    warnings.formatwarning = lambda message, *_, **__: f"jaxrl: warning: {message}\n"
    try:
        code = main()
    except Exception:
        traceback.print_exc()
        _exit_now(1)  # Python would wait for the other hosts, and one may be what has failed.
    jax = sys.modules.get("jax")
    if code in (_INTERRUPTED, _TERMINATED) and not (jax and jax.distributed.is_initialized()):
        _exit_now(code)  # It would wait for an abandoned update.
    sys.exit(code)


def _exit_now(code: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(code)


def _dispatch(argv: list[str]) -> int:
    parser = Parser(
        prog="jaxrl",
        allow_abbrev=True,
        description="Functional reinforcement learning on JAX.",
        epilog="commands:\n" + "\n".join(f"  {name:8}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"jaxrl {jaxrl.__version__}")
    parser.add_argument("command", help=", ".join(_COMMANDS))
    command = parser.parse_args(argv[:1]).command
    if command not in _COMMANDS:
        raise unknown("command", command, _COMMANDS)
    if command == "list":
        _list(argv[1:])
        return 0
    return importlib.import_module(f"jaxrl.cli.{command}").main(argv[1:]) or 0


def _list(argv: list[str]) -> None:
    parser = Parser(prog="jaxrl list", description=_COMMANDS["list"])
    parser.add_argument("what", nargs="?", choices=("presets", "envs"), default="presets")
    if parser.parse_args(argv).what == "envs":
        import gymnax

        from jaxrl.envs.grid.layouts import MAZES

        print("\n".join([*sorted(gymnax.registered_envs), *(f"grid:{name}" for name in MAZES)]))
        return
    for name, path in presets().items():
        text = path.read_text(encoding="utf-8")
        summary = text.partition("\n")[0].removeprefix("# ")
        print(f"{name:33}{tomllib.loads(text)['total_steps']:>11,} steps  {summary}")
