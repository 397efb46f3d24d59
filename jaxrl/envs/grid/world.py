"""MiniGrid's rules, as the `CompiledEnv` of a `grid:` name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import unknown
from jaxrl.core.records import TimeStep
from jaxrl.envs.grid import cells as c
from jaxrl.envs.grid.cells import cell, colour_of, kind_of, state_of
from jaxrl.envs.grid.layouts import MAZES
from jaxrl.ops.kernels.sparse import select, update_rows
from jaxrl.ops.masking import masked

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)

_LEAST = {"max_steps_in_episode": 1, "maze_seed": 0}


class State(NamedTuple):
    cells: Int[Array, "WH"]
    position: Int[Array, ""]  # among the cells
    direction: Int[Array, ""]
    carried: Int[Array, ""]  # a cell
    time: Int[Array, ""]


def maze_options(name: str, options: Mapping[str, Any]) -> tuple[int, int | None]:
    """A maze's time limit, and the seed of its one layout if it has only one."""
    if name not in MAZES:
        raise unknown("maze", name, MAZES)
    for option in options.keys() - _LEAST.keys():
        raise unknown("env_options entry", option, _LEAST)
    given = {
        option: checked(f"env_options.{option}", x, int, at_least=_LEAST[option], at_most=MAX_INT32)
        for option, x in options.items()
    }
    return given.get("max_steps_in_episode", MAZES[name].max_steps), given.get("maze_seed")


class GridWorld:
    draws_ahead = True

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.time_limit, self._seed = maze_options(name, options)
        self.most_steps: float = self.time_limit
        self._draw = jax.jit(MAZES[name].draw, inline=True)
        self._shape = jax.eval_shape(lambda: self._draw(jax.random.key(0))).cells.shape
        self.spec = c.maze_spec(*self._shape)

    def reset(self, keys: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, no = self.draw(keys), jnp.zeros(len(keys), bool)
        return state, TimeStep(jax.vmap(self._observe)(state), jnp.float32(no), ~no, no, no)

    def draw(self, keys: PRNGKeyArray) -> State:
        return jax.vmap(self._start)(keys)

    def step(
        self, state: PyTree, last: Array, action: Array, keys: PRNGKeyArray, drawn: PyTree = None
    ) -> tuple[PyTree, TimeStep]:
        state, won = jax.vmap(self._move)(state, action)
        reward = jnp.where(won, 1 - 0.9 * jnp.float32(state.time) / self.time_limit, 0)
        reward, won, late = masked((reward, won, (state.time >= self.time_limit) & ~won), ~last)
        if drawn is None:
            state = update_rows(last, state, lambda rows: self.draw(keys[rows]))
        else:
            state = select(last, drawn, state)
        return state, TimeStep(jax.vmap(self._observe)(state), reward, last, won, late)

    def _start(self, key: PRNGKeyArray) -> State:
        if self._seed is not None:
            key = jax.random.key(self._seed, impl="threefry2x32")
        cells, position, direction = self._draw(key)
        return State(cells.ravel(), position, direction, jnp.int32(cell(c.EMPTY)), jnp.int32(0))

    def _move(self, state: State, action: Array) -> tuple[State, Array]:
        """The state after `action`, and whether it wins."""
        height, nothing = self._shape[1], cell(c.EMPTY)
        there = state.position + jnp.array([height, 1, -height, -1], jnp.int32)[state.direction]
        ahead, carried = state.cells[there], state.carried
        kind, door = kind_of(ahead), state_of(ahead)

        is_free = (kind == c.EMPTY) | (kind == c.GOAL) | (kind == c.DOOR) & (door == c.OPEN)
        walks = (action == FORWARD) & is_free
        takes = (action == PICK_UP) & (kind >= c.KEY) & (kind <= c.BOX) & (carried == nothing)
        swaps = takes | (action == DROP) & (kind == c.EMPTY)
        can_turn = (door != c.LOCKED) | (carried == cell(c.KEY, colour_of(ahead)))
        turned = cell(c.DOOR, colour_of(ahead), jnp.where(door == c.OPEN, c.CLOSED, c.OPEN))

        after = jnp.where(swaps, carried, ahead)
        after = jnp.where((action == TOGGLE) & (kind == c.DOOR) & can_turn, turned, after)
        after = jnp.where((action == TOGGLE) & (kind == c.BOX), c.inside_of(ahead), after)
        return State(
            cells=jnp.where(jnp.arange(len(state.cells)) == there, after, state.cells),
            position=jnp.where(walks, there, state.position),
            direction=(state.direction + (action == RIGHT) + 3 * (action == LEFT)) % 4,
            carried=jnp.where(swaps, ahead, carried),
            time=state.time + 1,
        ), walks & (kind == c.GOAL) | takes & (ahead & c.TARGET > 0)

    def _observe(self, state: State) -> dict[str, Array]:
        agent = cell(c.AGENT, c.RED, state.direction)
        cells = jnp.where(jnp.arange(len(state.cells)) == state.position, agent, state.cells)
        grid = c.visible(cells, 3).reshape(*self._shape, 3)
        return {"grid": grid, "carried": c.visible(state.carried, 2)}
