"""Following a config's schedules, by building its algorithm anew from each update's values.

That happens while a program is traced, and so costs nothing when it runs. No algorithm has to
know of schedules, and a run's position is all that they need in order to resume.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl.core.config.options import OPTION, Options
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.schedules import Schedule, schedules_of
from jaxrl.core.config.tracing import with_traced
from jaxrl.core.records import Context
from jaxrl.training.learning.algorithm import Algorithm
from jaxrl.training.learning.joint import algorithm_for


def value_at(schedule: Schedule, share: Array) -> Array:
    shares, values = jnp.float32(schedule.shares), jnp.float32(schedule.values)
    passed = (share >= shares[1:]).sum()
    if schedule.shape == "steps":
        return values[passed]
    i = jnp.minimum(passed, len(values) - 2)
    part = jnp.clip((share - shares[i]) / (shares[i + 1] - shares[i]), 0, 1)
    if schedule.shape == "exponential":
        return values[i] * (values[i + 1] / values[i]) ** part
    if schedule.shape == "cosine":
        part = jnp.sin(jnp.pi / 2 * part) ** 2
    return values[i] * (1 - part) + values[i + 1] * part


class Scheduled:
    """`algorithm` has the first values, except that its actor acts by those of each step."""

    def __init__(self, config: RunConfig, context: Context) -> None:
        self._config, self._context, self._schedules = config, context, schedules_of(config)
        self.moves = Options.of(config.env_options).schedules  # of the environment
        self.algorithm = self._built({name: float(x) for name, x in self._schedules.items()})
        if self._schedules:
            actor = copy.copy(self.algorithm.actor)
            actor.act = jax.jit(self._act, inline=True)  # type: ignore[method-assign]
            self.algorithm = self.algorithm._replace(actor=actor)

    def at(self, step: Array) -> tuple[Algorithm, dict[str, Array]]:
        """The algorithm and the values of the update that begins at `step`."""
        values, options = self._values(self._schedules, step), self.options_at(step).items()
        algorithm = self._built(values) if values else self.algorithm
        return algorithm, values | {OPTION + name: x for name, x in options}

    def options_at(self, step: Any) -> dict[str, Array]:
        return self._values(self.moves, step)

    def _values(self, schedules: dict[str, Schedule], step: Any) -> dict[str, Array]:
        # A run that goes on past its end begins them again.
        length = float(min(self._config.total_steps, self._config.last_step))
        return {name: value_at(x, step % length / length) for name, x in schedules.items()}

    def _act(self, *arguments: Any) -> Any:
        return self.at(arguments[-1])[0].actor.act(*arguments)

    def _built(self, values: dict[str, Any]) -> Algorithm:
        steady = {"anneal_learning_rate": False} if "learning_rate" in values else {}
        return algorithm_for(with_traced(self._config, values | steady), self._context)
