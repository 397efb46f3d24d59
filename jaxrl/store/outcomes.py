"""`score.json`: how a member of a sweep ended."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.store.paths import write_whole

_OUTCOME = "score.json"


class Outcome(NamedTuple):
    score: float = math.nan
    diverged_at: int | None = None


def write_outcome(run: Path, asked: dict[str, Any], outcome: Outcome) -> None:
    score = outcome.score if math.isfinite(outcome.score) else None
    stored = asked | {"score": score, "diverged_at": outcome.diverged_at}
    write_whole(run / _OUTCOME, json.dumps(stored).encode())


def read_outcome(run: Path, asked: dict[str, Any] | None = None) -> Outcome | None:
    """None unless the run has been trained and scored, and as is now `asked`."""
    try:
        stored = json.loads((run / _OUTCOME).read_bytes())
        score, diverged_at = stored.pop("score"), stored.pop("diverged_at")
        outcome = Outcome(math.nan if score is None else float(score), diverged_at)
        return outcome if asked in (None, stored) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
