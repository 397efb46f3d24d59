"""The `jaxrl` command. `--help` and `list` import no JAX.

Nothing slow is imported here, not even NumPy, as a Ctrl-C before `run` would print a traceback.
"""

import argparse
import contextlib
import importlib
import select
import signal
import sys
import tomllib
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxrl.cli.parsing import TRACEBACK, Parser
from jaxrl.core import __version__, registry
from jaxrl.core.errors import ConfigError, EnvError, one_line, place_of, unknown
from jaxrl.core.exits import STOP_SIGNALS, exit_at_once, exit_now, say, say_error, say_stopped

__all__ = ["main", "run"]

_COMMANDS = {
    "train": "train a preset or a TOML config; `jaxrl train PRESET --help` lists its settings",
    "sweep": "train many seeds and settings, and rank them",
    "tune": "search ranges of settings for the best, and score those on fresh seeds",
    "check": "tell whether a job compiles and fits on a GPU or a TPU slice that is not here",
    "eval": "score the policy of a run folder, or all those of a sweep",
    "plot": "draw the learning curves of run or sweep folders",
    "table": "tabulate algorithms by environments, as Markdown, LaTeX or CSV",
    "record": "film a run's policy as a GIF or MP4, with its attention or its goal",
    "collect": "record a run's policy as a dataset to learn from",
    "export": "write a run's policy as an ONNX file, or one that needs only JAX",
    "list": "list the presets, or with `envs` the compiled environments",
}
_STOPPED = [128 + number for number in STOP_SIGNALS.values()]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. `docs/runs.md` lists the codes."""
    return _attempt(list(sys.argv[1:] if argv is None else argv))[0]


def _attempt(argv: list[str]) -> tuple[int, bool]:
    """The exit code, and whether any other hosts are leaving with this one."""
    try:
        code = _dispatch([word for word in argv if word != TRACEBACK])
        sys.stdout.flush()
        return code, True
    except (ConfigError, FloatingPointError, EnvError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _has_lost_its_reader():
            return 0, True  # A command prints when its work is done, and `head` has had enough.
        _report(error, _with_place(error), argv)
        is_alone = isinstance(error, EnvError | ConnectionError | ChildProcessError)
        return 2 if isinstance(error, ConfigError) else 1, not is_alone
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        fix = (
            "lower num_envs, any buffer_size or trials_at_once, microbatch_size, the network's "
            "size or the number of episodes"
        )
        _report(error, f"out of memory ({one_line(error)}); {fix}", argv)
        return 1, False
    except KeyboardInterrupt:
        number = int(signal.SIGINT)
    except SystemExit as leaving:
        if leaving.code not in _STOPPED:
            raise
        number = int(leaving.code or 0) - 128
    say_stopped(number)
    return 128 + number, True


def _report(error: BaseException, message: str, argv: list[str]) -> None:
    if TRACEBACK in argv:
        say("".join(traceback.format_exception(error)).rstrip())
    say_error(Exception(message))


def _with_place(error: BaseException) -> str:
    """The message, and where the code that jaxrl called has failed. Files need no such place."""
    cause = error
    while cause.__cause__ and isinstance(cause, ConfigError | EnvError):
        cause = cause.__cause__
    place = place_of(cause, or_library=True)
    if cause is error or isinstance(cause, ConfigError | OSError) or place in str(error):
        return str(error)
    return f"{error} (raised at {place}; {TRACEBACK} shows more)"


def _has_lost_its_reader() -> bool:
    """Whether standard output is the pipe that has broken, as an environment's may too."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be no file.
        (poller := select.poll()).register(sys.stdout, select.POLLERR | select.POLLHUP)
        return bool(poller.poll(0))
    return False


def run() -> NoReturn:
    """`main` as a whole process. After a failure it exits at once, since a peer may be gone."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, exit_at_once)  # A job takes over once it has work to save.
    warnings.formatwarning = lambda message, *_, **__: f"jaxrl: warning: {message}\n"
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    if any(word.startswith(("--distributed", "--coordinator")) for word in sys.argv):
        from jaxrl.cli.native_log import filter_native_log

        filter_native_log()
    if any(word.startswith("--import") for word in sys.argv):
        from jaxrl.cli import cpu

        cpu.may_restart = True
    try:
        code, is_together = _attempt(sys.argv[1:])
    except Exception:
        say(traceback.format_exc().rstrip())
        exit_now(1)  # Python would wait for the other hosts, and one may be what has failed.
    jax = sys.modules.get("jax")
    has_peers = jax and jax.distributed.is_initialized()
    # It would wait for a lost host or an abandoned update, or fail again on a closed pipe.
    if (not is_together if has_peers else code in _STOPPED) or not _flushes():
        exit_now(code)
    sys.exit(code)


def _flushes() -> bool:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        return False
    return True


def _dispatch(argv: list[str]) -> int:
    parser = Parser(
        prog="jaxrl",
        imports=False,
        allow_abbrev=True,
        description="Functional reinforcement learning on JAX.",
        epilog="commands:\n" + "\n".join(f"  {name:8}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"jaxrl {__version__}")
    parser.add_argument("command", help=", ".join(_COMMANDS))
    command = parser.parse_args(argv[:1]).command
    if command not in _COMMANDS:
        raise unknown("command", command, _COMMANDS)
    if command == "list":
        _list(argv[1:])
        return 0
    return importlib.import_module(f"jaxrl.cli.{command}").main(argv[1:]) or 0


def _list(argv: list[str]) -> None:
    from jaxrl.core.config.files import presets

    parser = Parser(prog="jaxrl list", description=_COMMANDS["list"])
    parser.add_argument("what", nargs="?", choices=("presets", "envs"), default="presets")
    if parser.parse_args(argv).what == "envs":
        _list_envs()
        return
    for name, path in presets().items():
        text = path.read_text(encoding="utf-8")
        summary = text.partition("\n")[0].removeprefix("# ")
        print(f"{name:33}{tomllib.loads(text)['total_steps']:>11,} steps  {summary}")
    for names in (registry.ALGORITHMS, registry.NETWORKS, registry.SUITES):
        for name in sorted(names.added):
            print(f"{name:33}your {names.kind}")


def _list_envs() -> None:
    import gymnax

    from jaxrl.envs.grid.layouts import MAZES
    from jaxrl.envs.prefixes import suite_named

    print("\n".join([*sorted(gymnax.registered_envs), *(f"grid:{name}" for name in MAZES)]))
    for prefix in registry.SUITES:
        try:
            suite = suite_named(prefix)
        except ConfigError as error:
            say(str(error))
            continue
        for name in sorted(suite.names()) if suite and suite.names else ():
            print(f"{prefix}:{name}")
