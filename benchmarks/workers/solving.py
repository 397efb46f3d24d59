"""The clock of a `solve` case. It starts with the process, and stands still during evaluations."""

import os
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from common import finish, peak_mib, read_job

EPISODES, GOALS = 20, 50  # in an evaluation, without hindsight and with
OWN = ("score", "every", "most_seconds", "folder", "started_at")  # among the settings


settings, (seed,) = read_job(assumed={})
MOST_SECONDS = settings.get("most_seconds", 180)
_start, _steps, _score = settings["started_at"], 0, float("nan")


def judge(steps: int, evaluate: Callable[[], float], packages: list[str]) -> None:
    """End the process if the policy has reached the score, or if its time is up."""
    global _start, _steps, _score
    before = time.time()
    _steps, _score = steps, float(evaluate())
    if before - _start > MOST_SECONDS:
        end(packages)
    if _score >= settings["score"]:
        end(packages, before - _start)
    _start += time.time() - before


def end(packages: list[str], seconds: float | None = None) -> NoReturn:
    """Without `seconds`, it has failed."""
    finish(packages, seconds_to_score=seconds, steps=_steps, returns=[_score], peak_mib=peak_mib())
    sys.stdout.flush()
    os._exit(0)
