"""Twelve small tasks of different kinds, on which each algorithm's defaults are tuned.

Importing this file registers `task:Battery` and `task:Gamble`, so `jaxrl tune` can use them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces

from jaxrl import extend


class Battery(extend.Env):
    """Trade a day's electricity, in kWh, kW and money. Power is cheap at 6:00 and dear at 18:00."""

    observation_space = spaces.Dict(
        charge=spaces.Box(0, 1000, (1,)),
        price=spaces.Box(0, 300, (1,)),
        hour=spaces.Box(0, 24, (1,)),
    )
    action_space = spaces.Box(-250, 250, (1,))
    time_limit = 24

    def reset(self, key: jax.Array) -> tuple[Any, extend.TimeStep]:
        state = self._state(jnp.zeros(1), jnp.zeros(1), key)
        return state, extend.TimeStep(state)

    def step(self, state: Any, power: jax.Array, key: jax.Array) -> tuple[Any, extend.TimeStep]:
        bought = jnp.clip(power, -state["charge"], 1000 - state["charge"])
        after = self._state(state["charge"] + bought, state["hour"] + 1, key)
        cost = bought * state["price"] / 1000
        return after, extend.TimeStep(after, -cost, terminated=after["hour"] == 24)

    def _state(self, charge: jax.Array, hour: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        price = 100 - 60 * jnp.sin(jnp.pi * hour / 12) + 5 * jax.random.normal(key)
        return {"charge": charge, "price": price, "hour": hour}


class Gamble(extend.Env):
    """One arm always pays 2. The other pays 50 one time in five, and so is worth 10."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    time_limit = 1

    def reset(self, key: jax.Array) -> tuple[Any, extend.TimeStep]:
        return (), extend.TimeStep(jnp.ones(1))

    def step(self, state: Any, arm: jax.Array, key: jax.Array) -> tuple[Any, extend.TimeStep]:
        pays = jnp.array([2.0, 50.0 * (jax.random.uniform(key) < 0.2)])
        return (), extend.TimeStep(jnp.ones(1), pays[arm], terminated=True)


_OWN = {"Battery": Battery, "Gamble": Gamble}
extend.register_suite("task", lambda name: _OWN[name](), names=lambda: _OWN)


class Task(NamedTuple):
    """`random` and `best` count as 0 and 1: about an untrained policy's return, and the best."""

    env: str
    steps: int  # SAC and TD3 get a tenth of them.
    random: float
    best: float
    solved: float
    is_discrete: bool = True
    settings: dict[str, Any] = {}  # noqa: RUF012 (that the task needs of any algorithm)


TASKS = {
    "cartpole": Task("CartPole-v1", 100_000, 22, 500, 450),
    "acrobot": Task("Acrobot-v1", 100_000, -500, -80, -110),
    "catch": Task("Catch-bsuite", 50_000, -0.6, 1, 0.9),
    "gamble": Task("task:Gamble", 20_000, 6, 10, 5),
    "deep_sea": Task("DeepSea-bsuite", 30_000, 0, 0.99, 0.9, settings={"env_options": {"size": 6}}),
    "memory": Task("MemoryChain-bsuite", 30_000, 0, 1, 0.9, settings={"recurrent": "gru"}),
    "breakout": Task("Breakout-MinAtar", 100_000, 0.5, 10, 8),
    "pendulum": Task("Pendulum-v1", 100_000, -1230, -150, -250, is_discrete=False),
    "mountain_car": Task("MountainCarContinuous-v0", 100_000, -50, 95, 90, is_discrete=False),
    "reacher": Task("Reacher-misc", 100_000, 17, 30, 28, is_discrete=False),
    "battery": Task("task:Battery", 100_000, -36, 114, 100, is_discrete=False),
    "brax": Task("brax:inverted_pendulum", 100_000, 5, 1000, 950, is_discrete=False),
}


def settings_for(algorithm: str, task: Task) -> dict[str, Any] | None:
    """All that is set beside the defaults, or None if the algorithm does not suit the task."""
    is_continuous_only = algorithm in ("sac", "td3")
    if is_continuous_only if task.is_discrete else algorithm in ("dqn", "pqn"):
        return None
    if algorithm == "dqn" and "recurrent" in task.settings:
        return None
    steps = task.steps // 10 if is_continuous_only else task.steps
    return {"env": task.env, "total_steps": steps} | task.settings
