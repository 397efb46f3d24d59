"""How a job looks after its runs, as `fit` and `sweep` are told."""

import math
from typing import Any, NamedTuple

from jaxrl.core.config.settings import checked
from jaxrl.core.criteria import Criterion
from jaxrl.runs.callbacks import Callback
from jaxrl.training.driver import Pause, Standing
from jaxrl.training.evaluation import MOST_EPISODES


class Cadence(NamedTuple):
    """How often to checkpoint and to evaluate, under the names that `fit` takes."""

    checkpoint_every_steps: int | None = None
    checkpoint_every_minutes: float = 5.0
    eval_every_steps: int | None = None
    eval_episodes: int = 100
    checkpoint_every_episodes: int | None = None

    def checked(self) -> "Cadence":
        def check(name: str, value: Any) -> Any:
            if name.endswith("minutes"):
                return checked(name, value, float, above=0, inf_is_off=True)
            is_off = value is None and "every" in name
            most = MOST_EPISODES if name == "eval_episodes" else None
            return None if is_off else checked(name, value, int, at_least=1, at_most=most)

        return Cadence(*map(check, self._fields, self))

    def next_evaluation(self, now: Standing) -> float:
        return _after(now.step, self.eval_every_steps)

    def next_checkpoint(self, now: Standing) -> Pause:
        """Each evaluation has one too."""
        step = min(self.next_evaluation(now), _after(now.step, self.checkpoint_every_steps))
        return Pause(step, _after(int(now.running.episodes), self.checkpoint_every_episodes))


class Options(NamedTuple):
    cadence: Cadence
    callback: Callback | None
    criterion: Criterion | None  # of the best checkpoint
    progress: bool
    keep_checkpoints: int = 2
    movable: tuple[str, ...] = ()


def _after(count: int, every: int | None) -> float:
    return math.inf if every is None else (count // every + 1) * every
