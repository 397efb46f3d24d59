"""Shortening what JAX prints when its coordinator gives up on a host.

It logs a stack trace from C++ and aborts, so only another process can step in.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator

from jaxrl.core.exits import STOP_SIGNALS, say

_FAILURE = re.compile(r"^[EF]\d{4} .*(coordination_service|JAX distributed service)")


def filter_native_log() -> None:
    """For the rest of this process. What Python itself writes goes out as before."""
    terminal = os.dup(2)
    command = [sys.executable, "-m", __name__]
    reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=terminal, stderr=terminal)
    sys.stderr = os.fdopen(terminal, "w", buffering=1, errors="backslashreplace")
    os.dup2(reader.stdin.fileno(), 2)  # type: ignore[union-attr]


def shortened(lines: Iterable[str]) -> Iterator[str]:
    """The lines before the coordinator's first complaint, and then one for all of the rest."""
    lines = iter(lines)
    for line in lines:
        if not _FAILURE.match(line):
            yield line.rstrip("\n")
            continue
        rest = line + "".join(lines)
        hosts = dict.fromkeys(re.findall(r"(?m)^(?:/job:\S*task:)?(\d+)$", rest))
        cause = f"lost host {', '.join(hosts) or '0, or the connection to it'}; see its own log"
        if "RegisterTask" in rest:
            cause = "not every host joined in time; see each one's log"
        if "Terminating process" in rest:
            yield f"jaxrl: error: {cause}, and run the same command to resume"


if __name__ == "__main__":
    for number in STOP_SIGNALS.values():
        signal.signal(number, signal.SIG_IGN)  # It ends when the job does.
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    for line in shortened(sys.stdin):
        say(line)
