"""Drawing mazes with the same probabilities as MiniGrid's, but with no loop.

Where MiniGrid draws again until a place is allowed, these draw once among the allowed places.
Arrays are indexed `[x, y]`, and directions are right, down, left and up.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxrl.envs.grid import cells as c
from jaxrl.envs.grid.cells import cell, kind_of

_MOST_DRAWS = 48
_WALL = cell(c.WALL, c.GREY)


class Layout(NamedTuple):
    cells: Int[Array, "W H"]
    position: Int[Array, ""]  # the agent's, as x * H + y
    direction: Int[Array, ""]


class Plan:
    """A maze being drawn, which starts as `columns x rows` closed rooms that share their walls."""

    def __init__(self, key: PRNGKeyArray, room_size: int, columns: int = 1, rows: int = 1) -> None:
        self.pitch = room_size - 1
        self.x, self.y = np.indices((columns * self.pitch + 1, rows * self.pitch + 1))
        is_wall = (self.x % self.pitch == 0) | (self.y % self.pitch == 0)
        self.cells = jnp.asarray(np.where(is_wall, _WALL, cell(c.EMPTY)), jnp.int32)
        self._bits, self._used = jax.random.bits(key, (_MOST_DRAWS,), jnp.uint32) >> 1, 0
        # MiniGrid keeps objects away from a stand-in for the agent, in the middle room.
        x, y = (n // 2 * self.pitch + room_size // 2 for n in (columns, rows))
        self._is_clear = abs(self.x - x) + abs(self.y - y) > 1

    def draws(self, count: int) -> Array:
        self._used += count
        assert self._used <= _MOST_DRAWS
        return self._bits[self._used - count : self._used].astype(jnp.int32)

    def below(self, limit: Any) -> Array:
        return self.draws(1)[0] % limit

    def at(self, x: Any, y: Any) -> Array:
        return jnp.equal(self.x, x) & jnp.equal(self.y, y)

    def room(self, column: Any, row: Any) -> Array:
        """With its walls, or the gaps where they were."""
        x, y = self.x - column * self.pitch, self.y - row * self.pitch
        return (x >= 0) & (x <= self.pitch) & (y >= 0) & (y <= self.pitch)

    def doorway(self, column: Any, row: Any, side: int) -> tuple[Any, Any]:
        """A random cell of the room's wall in direction `side`."""
        along, across = 1 + self.below(self.pitch - 1), self.pitch * (side < 2)
        x, y = (along, across) if side % 2 else (across, along)
        return column * self.pitch + x, row * self.pitch + y

    def put(self, where: Any, thing: Any) -> None:
        self.cells = jnp.where(where, thing, self.cells)

    def scatter(self, area: Any, thing: Any, *, keep_clear: bool = True) -> None:
        """Put `thing` on a random empty cell of `area`."""
        allowed = area & self._is_empty() & (self._is_clear | (not keep_clear))
        self.put(self.at(*divmod(self._one_of(allowed), self.x.shape[1])), thing)

    def with_agent(self, area: Any, *, facing_anything: bool = False) -> Layout:
        """On an empty cell, and unless `facing_anything`, facing no door or object."""
        is_bare = self._is_empty() | (kind_of(self.cells) == c.WALL) | facing_anything
        ahead = [jnp.roll(is_bare, shift, axis) for shift in (-1, 1) for axis in (0, 1)]
        allowed = (area & self._is_empty())[..., None] & jnp.stack(ahead, -1)
        return Layout(self.cells, *divmod(self._one_of(allowed), 4))

    def _is_empty(self) -> Array:
        return kind_of(self.cells) == c.EMPTY

    def _one_of(self, allowed: Array) -> Array:
        counts = jnp.cumsum(allowed.ravel(), dtype=jnp.int32)
        return (counts <= self.below(counts[-1])).sum(dtype=jnp.int32)


def empty(key: PRNGKeyArray, size: int, is_random: bool) -> Layout:
    plan = Plan(key, size)
    plan.put(plan.at(size - 2, size - 2), cell(c.GOAL, c.GREEN))
    if is_random:
        return plan.with_agent(plan.room(0, 0), facing_anything=True)
    return Layout(plan.cells, jnp.int32(size + 1), jnp.int32(0))


def door_key(key: PRNGKeyArray, size: int) -> Layout:
    plan = Plan(key, size)
    split = 2 + plan.below(size - 4)
    plan.put(plan.at(size - 2, size - 2), cell(c.GOAL, c.GREEN))
    plan.put(split == plan.x, _WALL)
    plan.put(plan.at(split, 1 + plan.below(size - 3)), cell(c.DOOR, c.YELLOW, c.LOCKED))
    plan.scatter(split > plan.x, cell(c.KEY, c.YELLOW), keep_clear=False)
    return plan.with_agent(split > plan.x, facing_anything=True)


def key_corridor(key: PRNGKeyArray, room_size: int, rows: int) -> Layout:
    plan = Plan(key, room_size, 3, rows)
    is_inside = (plan.x % plan.pitch > 0) & (plan.y > 0) & (plan.y < plan.y.max())
    plan.put((plan.x // plan.pitch == 1) & is_inside, cell(c.EMPTY))
    locked, colour = plan.below(rows), plan.below(6)
    plan.put(plan.at(*plan.doorway(2, locked, 2)), cell(c.DOOR, colour, c.LOCKED))
    plan.scatter(plan.room(2, locked), cell(c.BALL, plan.below(6)) | c.TARGET)
    plan.scatter(plan.room(0, plan.below(rows)), cell(c.KEY, colour))
    layout = plan.with_agent(plan.room(1, rows // 2))

    # Doors are added in a random order until every room can be reached. Give each a random time:
    # a room is reached at the earliest, over paths, of the latest time on the path.
    never = np.iinfo(np.int32).max
    is_locked = jnp.stack([jnp.zeros(rows, bool), jnp.arange(rows) == locked])
    to_corridor = jnp.where(is_locked, never, plan.draws(2 * rows).reshape(2, rows))
    to_below = plan.draws(2 * rows - 2).reshape(2, rows - 1)
    to_below = jnp.where(is_locked[:, 1:] | is_locked[:, :-1], never, to_below)
    reached = to_corridor
    for _ in range(rows - 1):
        reached = reached.at[:, 1:].min(jnp.maximum(reached[:, :-1], to_below))
        reached = reached.at[:, :-1].min(jnp.maximum(reached[:, 1:], to_below))
    end = jnp.where(is_locked, 0, reached).max()
    for half, column in enumerate((0, 2)):
        for side, times in ((column, to_corridor[half]), (1, to_below[half])):
            for row, time in enumerate(times):
                door = cell(c.DOOR, plan.below(6), c.CLOSED)
                plan.put(plan.at(*plan.doorway(column, row, side)) & (time <= end), door)
    return layout._replace(cells=plan.cells)


def one_door(key: PRNGKeyArray, hidden: bool, blocked: bool) -> Layout:
    plan = Plan(key, 6, 2, 1)
    _obstruct(plan, (0, 0), 0, plan.below(6), hidden, blocked)
    plan.scatter(plan.room(1, 0), cell(c.BALL, c.BLUE) | c.TARGET)
    return plan.with_agent(plan.room(0, 0))


def two_doors(key: PRNGKeyArray, hidden: bool, blocked: bool, start_column: int) -> Layout:
    """As in MiniGrid's v0, the second ball may land on the first key, and leave no solution."""
    plan = Plan(key, 6, 3, 3)
    middle, upper, lower = jnp.argsort(plan.draws(6))[:3].astype(jnp.int32)
    plan.put(plan.at(*plan.doorway(1, 1, 0)), cell(c.DOOR, middle, c.CLOSED))
    _obstruct(plan, (2, 1), 3, upper, hidden, blocked)
    _obstruct(plan, (2, 1), 1, lower, hidden, blocked)
    plan.scatter(plan.room(2, 0), cell(c.BALL, c.BLUE) | c.TARGET)
    return plan.with_agent(plan.room(start_column, 1))


def _obstruct(
    plan: Plan, room: tuple[int, int], side: int, colour: Array, hidden: bool, blocked: bool
) -> None:
    """A locked door, `blocked` by a ball, whose key is `hidden` in a box."""
    x, y = plan.doorway(*room, side)
    plan.put(plan.at(x, y), cell(c.DOOR, colour, c.LOCKED))
    if blocked:
        dx, dy = [(1, 0), (0, 1), (-1, 0), (0, -1)][side]
        plan.put(plan.at(x - dx, y - dy), cell(c.BALL, c.GREEN))
    key = cell(c.KEY, colour)
    plan.scatter(plan.room(*room), cell(c.BOX, c.GREY, inside=key) if hidden else key)


class Maze(NamedTuple):
    draw: Callable[[PRNGKeyArray], Layout]
    max_steps: int


def _mazes() -> dict[str, Maze]:
    mazes = {}
    for n in (5, 6, 8, 16):
        mazes[f"Empty-{n}x{n}"] = Maze(partial(empty, size=n, is_random=False), 4 * n**2)
        mazes[f"DoorKey-{n}x{n}"] = Maze(partial(door_key, size=n), 10 * n**2)
    for n in (5, 6):
        mazes[f"Empty-Random-{n}x{n}"] = Maze(partial(empty, size=n, is_random=True), 4 * n**2)
    for n, rows in [(3, 1), (3, 2), (3, 3), (4, 3), (5, 3), (6, 3)]:
        draw = partial(key_corridor, room_size=n, rows=rows)
        mazes[f"KeyCorridorS{n}R{rows}"] = Maze(draw, 30 * n**2)
    for name in ("l", "lh", "lhb"):
        draw = partial(one_door, hidden="h" in name, blocked="b" in name)
        mazes[f"ObstructedMaze-1D{name}"] = Maze(draw, 288)
    for name, start_column, max_steps in [("2Dlhb", 2, 576), ("1Q", 1, 720)]:
        draw = partial(two_doors, hidden=True, blocked=True, start_column=start_column)
        mazes[f"ObstructedMaze-{name}"] = Maze(draw, max_steps)
    return dict(sorted(mazes.items()))


MAZES = _mazes()
