"""A torso that sees a whole maze from where the agent stands, and in less detail further away.

What it learns about one door then holds for every door, wherever it is and however it is faced.
"""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxrl.core.spaces import CELL_SIZES
from jaxrl.networks.torsos import MLP
from jaxrl.ops.kernels.grids import one_hot
from jaxrl.ops.kernels.regions import any_within

_WALL, _DOOR, _KEY, _BALL, _BOX, _EXIT, _LAVA, _AGENT = 2, 4, 5, 6, 7, 8, 9, 10  # as in MiniGrid
_DOOR_STATES = 3
_BANDS = np.array([1, 2, 4], np.int32)  # the least distance of each, on either side of the agent


class MazeMLP(nn.Module):
    """Dense layers on the `surroundings` in each frame of a `grid`, and on the `carried` object.

    It takes their codes, and perhaps a `goal` channel.
    """

    hidden_sizes: Sequence[int] = (128, 128)
    dtype: DTypeLike = dataclasses.field(default="float32", kw_only=True)

    @nn.compact
    def __call__(self, observations: dict[str, Array]) -> Float[Array, "N F"]:
        grid, parts = observations["grid"], [one_hot(observations["carried"], CELL_SIZES[:2])]
        for frame in jnp.split(grid, grid.shape[-1] // len(CELL_SIZES), -1):
            things = things_in(frame)
            if "goal" in observations:
                # A distant goal shares its region, so what its own cell holds is given apart.
                goal = observations["goal"][..., 0]
                parts.append(one_hot(_codes_at(goal, frame), CELL_SIZES))
                things.append(goal)
            parts.append(surroundings(things, frame))
        return MLP(self.hidden_sizes, nn.relu, dtype=self.dtype, name="mlp")(parts)


def things_in(frame: UInt8[Array, "N W H 3"]) -> list[Bool[Array, "N W H"]]:
    """Where each kind of object is, each state of a door, and each colour of an object."""
    kind, colour, state = jnp.unstack(frame, axis=-1)
    return [
        *(kind == x for x in (_WALL, _KEY, _BALL, _BOX, _EXIT, _LAVA)),
        *((kind == _DOOR) & (state == x) for x in range(_DOOR_STATES)),
        *((kind >= _DOOR) & (kind <= _BOX) & (colour == x) for x in range(CELL_SIZES[1])),
    ]


def surroundings(
    things: Sequence[Bool[Array, "N W H"]], frame: UInt8[Array, "N W H 3"]
) -> Bool[Array, "N 7 7 things"]:
    """Which things are in each region, from behind the agent to ahead, and from left to right."""
    is_agent = frame[..., 0] == _AGENT
    facing = _codes_at(is_agent, frame)[:, 2:]  # 0 is along x, and each right turn adds 1
    columns = _bands(is_agent.any(2), (facing == 1) | (facing == 2))
    seen = any_within(things, columns, _bands(is_agent.any(1), facing >= 2))
    return jnp.where((facing % 2 == 1)[..., None, None], seen.swapaxes(1, 2), seen)


def _bands(is_agent: Bool[Array, "N L"], backwards: Bool[Array, "N 1"]) -> Bool[Array, "N 7 L"]:
    places = np.arange(is_agent.shape[1], dtype=np.int32)
    agent = (is_agent * places).sum(1, keepdims=True)
    offset = jnp.where(backwards, agent - places, places - agent)
    band = jnp.sign(offset) * sum(abs(offset) >= least for least in _BANDS)
    return band[:, None] == np.arange(-len(_BANDS), len(_BANDS) + 1, dtype=np.int32)[:, None]


def _codes_at(cell: Bool[Array, "N W H"], frame: UInt8[Array, "N W H 3"]) -> Int[Array, "N 3"]:
    return jnp.int32(cell[..., None] * frame).sum((1, 2))
