"""Showing a run's progress: a bar in a terminal or notebook, and plain lines anywhere else."""

import contextlib
import datetime
import math
import sys
import time
import warnings
from typing import Any

from jaxrl.core.exits import say

_SECONDS_PER_LINE = 10.0


class Progress:
    def __init__(self, title: str, step: int, total: int, *, visible: bool) -> None:
        self._title, self._first_step, self._total = title, step, total
        self._started = self._last_line = time.monotonic()
        self._tenths, self._visible = 10 * step // total, visible
        self._bar: Any = None
        status = f"{'resuming at' if step else 'step'} {step:,} of {total:,}, compiling"
        if visible and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")):
            with warnings.catch_warnings(action="ignore"):  # that without ipywidgets it is text
                from tqdm.auto import tqdm
            form = "{desc} {bar}{postfix}"
            self._bar = tqdm(None, title, total, initial=step, postfix=status, bar_format=form)
        elif visible:
            say(f"{title}  {status}")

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
        if self._bar is not None:
            self._bar.n, self._bar.total = step, self._total
            with contextlib.suppress(OSError):  # The terminal has hung up.
                self._bar.set_postfix_str(status)
        elif 10 * step // self._total > self._tenths or now - self._last_line > _SECONDS_PER_LINE:
            self._tenths, self._last_line = 10 * step // self._total, now
            say(f"{self._title}  {100 * step // self._total:3}%  {status}")

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.close()
