"""`score.json`, which says how a run ended, and `evaluation.json`, which keeps what it scored."""

import contextlib
import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.runs.store.checkpoints import saved_steps
from jaxrl.runs.store.folder import CONFIG
from jaxrl.runs.store.paths import write_whole

_OUTCOME, _EVALUATION = "score.json", "evaluation.json"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class Outcome(NamedTuple):
    score: float = math.nan
    diverged_at: int | None = None


def write_outcome(run: Path, asked: dict[str, Any], outcome: Outcome) -> None:
    score = outcome.score if math.isfinite(outcome.score) else None
    stored = asked | {"score": score, "diverged_at": outcome.diverged_at, "step": _latest(run)}
    write_whole(run / _OUTCOME, json.dumps(stored).encode())


def read_ending(run: Path) -> tuple[Outcome, dict[str, Any]] | None:
    """An outcome and what was asked, unless the run has none or has gone on since."""
    try:
        stored = json.loads((run / _OUTCOME).read_bytes())
        score, diverged_at = stored.pop("score"), stored.pop("diverged_at")
        outcome = Outcome(math.nan if score is None else float(score), diverged_at)
        return (outcome, stored) if stored.pop("step", math.inf) >= _latest(run) else None
    except _UNREADABLE:
        return None


def read_outcome(run: Path, asked: dict[str, Any]) -> Outcome | None:
    """None unless the run has been trained and scored, and as is now `asked`."""
    ending = read_ending(run)
    return ending[0] if ending and ending[1] == asked else None


def write_evaluation(run: Path, step: int, means: dict[str, float]) -> None:
    """Add to what the policy of `step` has scored. A folder that is read-only goes without."""
    steps = _evaluated(run)
    steps[str(step)] = steps.get(str(step), {}) | {
        name: x if math.isfinite(x) else None for name, x in means.items()
    }
    with contextlib.suppress(OSError):
        write_whole(run / _EVALUATION, json.dumps({"config": _crc(run), "steps": steps}).encode())


def read_evaluations(run: Path) -> dict[int, dict[str, float]]:
    """The means by step, unless the folder has been given to another config since."""
    try:
        return {
            int(step): {name: math.nan if x is None else float(x) for name, x in means.items()}
            for step, means in _evaluated(run).items()
        }
    except _UNREADABLE:
        return {}


def _evaluated(run: Path) -> dict[str, Any]:
    try:
        stored = json.loads((run / _EVALUATION).read_bytes())
        steps = {step: dict(means) for step, means in stored["steps"].items()}
        return steps if stored["config"] == _crc(run) else {}
    except _UNREADABLE:
        return {}


def _latest(run: Path) -> int:
    return max(saved_steps(run), default=0)


def _crc(run: Path) -> int:
    return zlib.crc32((run / CONFIG).read_bytes())
