"""Showing a run's progress: a bar in a terminal or notebook, and plain lines anywhere else."""

import contextlib
import datetime
import html
import math
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jaxrl.core.exits import say

_SECONDS_PER_LINE = 10.0


class Progress:
    def __init__(self, title: str, step: int, total: int, *, visible: bool) -> None:
        self._title, self._first_step, self._total = title, step, total
        self._started = self._last_line = time.monotonic()
        self._tenths = 10 * step // total
        self._live: Live | None = None
        self._handle: Any = None
        self._visible = visible
        if not visible:
            return
        console = Console(stderr=True)
        status = f"{'resuming at' if step else 'step'} {step:,} of {total:,}, compiling"
        if console.is_jupyter:
            # Rich's live display needs ipywidgets. An updated display works in every notebook.
            from IPython.display import display

            self._handle = display(self._bundle(step, status), raw=True, display_id=True)
        elif console.is_interactive:
            self._live = Live(self._bar(step, status), console=console, auto_refresh=False)
            self._live.start(refresh=True)
        else:
            self._print(status)

    def start_clock(self) -> None:
        """Compiling is over, and does not count toward the speed."""
        self._started = self._last_line = time.monotonic()

    def update(self, step: int, episode_return: float, share: float = 0) -> None:
        """`share` is of the whole run, if that may end before its last step."""
        if not self._visible:
            return
        self._total = round(step / share) if share else self._total
        now = time.monotonic()
        speed = (step - self._first_step) / max(now - self._started, 1e-9)
        left = datetime.timedelta(seconds=round((self._total - step) / max(speed, 1e-3)))
        score = "-" if math.isnan(episode_return) else f"{episode_return:.5g}"
        status = f"step {step:,}  return {score}  {speed:,.0f}/s  {left} left"
        if self._handle is not None:
            self._handle.update(self._bundle(step, status), raw=True)
        elif self._live is not None:
            with contextlib.suppress(OSError):  # The terminal has hung up.
                self._live.update(self._bar(step, status), refresh=True)
        elif 10 * step // self._total > self._tenths or now - self._last_line > _SECONDS_PER_LINE:
            self._tenths, self._last_line = 10 * step // self._total, now
            self._print(f"{100 * step // self._total:3}%  {status}")

    def close(self) -> None:
        if self._live is not None:
            with contextlib.suppress(OSError):
                self._live.stop()

    def _print(self, status: str) -> None:
        say(f"{self._title}  {status}")

    def _bar(self, step: int, status: str) -> Table:
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(no_wrap=True)
        line.add_column(ratio=1)
        line.add_column(no_wrap=True)
        line.add_row(Text(self._title), ProgressBar(self._total, step), Text(status))
        return line

    def _bundle(self, step: int, status: str) -> dict[str, str]:
        bar = f'<progress value="{step}" max="{self._total}"></progress>'
        return {
            "text/plain": f"{self._title}  {status}",
            "text/html": f"{html.escape(self._title)} {bar} {status}",
        }
