"""The attention agent (Mott et al., 2019), which sees a frame only through its own queries."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxrl.core.spaces import Space
from jaxrl.networks.heads import outputs_of
from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.networks.layers import GAIN, Conv, Linear
from jaxrl.networks.torsos import channels_last, to_float
from jaxrl.ops.kernels.conv_lstm import conv_lstm
from jaxrl.ops.masking import masked

_FREQUENCIES = 8
# Unscaled, the basis's 64 channels outweigh the few keys, and each map locks onto a fixed place.
_KEY_SCALE, _BASIS_SCALE = 4.0, 1 / 64


class _Start(NamedTuple):
    """The sizes of the first weights."""

    hidden_gain: float  # of what a cell of the ConvLSTM reads from itself and its neighbours
    gate_biases: tuple[float, ...]  # input, forget, candidate and output
    query_gain: float


_ON_PICTURES = _Start(1.0, (0.0, 0.0, 0.0, 0.0), 1.0)
# With a channel for each kind of object, it learns sooner if a cell shows only what is in it now.
# With one channel, only their movement tells objects apart.
_ON_GRIDS = _Start(0.3, (1.0, -2.0, 0.0, 1.0), 0.1)


class Memory(NamedTuple):
    vision: tuple[Float[Array, "h w C"], Float[Array, "h w C"]]
    core: tuple[Float[Array, "F"], Float[Array, "F"]]
    maps: Float[Array, "heads h w"]  # of the latest step


class Attention(Network):
    """Every size is in proportion to `width`, the ConvLSTM's, which is 128 in the paper."""

    frame_size: tuple[int, int]
    action_space: Space
    width: int = 128
    heads: int = 4
    strides: tuple[int, ...] = (4, 2)
    dtype: DTypeLike = "float32"
    head: nn.Module | None = None
    critic_head: nn.Module | None = None
    squashes: bool = False
    has_std_head: bool = False

    _has_own_heads = False
    takes_feedback = True

    @property
    def map_size(self) -> tuple[int, ...]:
        return tuple(math.ceil(size / math.prod(self.strides)) for size in self.frame_size)

    @nn.nowrap
    def initial_carry(self) -> Memory:
        vision = jnp.zeros((*self.map_size, self.width), jnp.float32)
        core = jnp.zeros(2 * self.width, jnp.float32)
        maps = jnp.zeros((self.heads, *self.map_size), jnp.float32)
        return Memory((vision, vision), (core, core), maps)

    @nn.compact
    def __call__(self, carry: Memory, inputs: Inputs) -> tuple[PyTree, Outputs]:
        frames = as_images(inputs.observation.reshape(-1, *inputs.observation.shape[2:]))
        is_grid = math.prod(self.strides) == 1 and frames.shape[-1] > 1
        start = _ON_GRIDS if is_grid else _ON_PICTURES
        vision, seen = self._see(carry.vision, frames, inputs.first, start)
        scan = nn.scan(_Query, variable_broadcast="params", split_rngs={"params": False})
        rows = (seen.reshape(*seen.shape[:2], -1, self.width), inputs.feedback, inputs.first)
        query = scan(self.heads, self.map_size, start.query_gain, name="core")
        core, (features, maps) = query(carry.core, rows)
        carry = Memory(vision, core, maps[-1].reshape(carry.maps.shape))
        return carry, outputs_of(self, features, features)

    def _see(
        self, state: PyTree, frames: Array, first: Array, start: _Start
    ) -> tuple[PyTree, Float[Array, "T B h w C"]]:
        x = to_float(frames, self.dtype)
        for index, stride in enumerate(self.strides):
            depth = max(self.width >> (len(self.strides) - index), 4)
            x = nn.relu(Conv(depth, kernel_size(stride), stride, name=f"conv_{index}")(x))

        # With only the middle tap at first, an object's features start where the object is.
        local = nn.initializers.delta_orthogonal(2.0)
        spread = nn.initializers.orthogonal(start.hidden_gain)
        biases = nn.initializers.constant(np.repeat(start.gate_biases, self.width))
        gates = 4 * self.width
        weights = (
            self.param("input_kernel", local, (3, 3, x.shape[-1], gates), jnp.float32),
            self.param("hidden_kernel", spread, (3, 3, self.width, gates), jnp.float32),
            self.param("gate_bias", biases, (gates,), jnp.float32),
        )
        state, weights = jax.tree.map(lambda x: x.astype(self.dtype), (state, weights))
        x = x.reshape(*first.shape, *x.shape[1:])
        result = conv_lstm(state, x, first, *weights)
        return jax.tree.map(lambda x: x.astype(jnp.float32), result)


class _Query(nn.Module):
    """One step: ask from the policy LSTM's last output, and feed it the answers."""

    heads: int
    map_size: tuple[int, ...]
    gain: float

    @nn.compact
    def __call__(self, core: PyTree, row: PyTree) -> PyTree:
        seen, feedback, first = row
        count, _, width = seen.shape
        core, basis = masked(core, ~first), spatial_basis(*self.map_size)
        num_keys = max(width // 16, 4)
        size = self.heads * (num_keys + basis.shape[1])

        x = nn.relu(Linear(width, GAIN, name="query_0")(core[1]))
        x = nn.relu(Linear(size, GAIN, name="query_1")(x))
        queries = Linear(size, self.gain, name="query_2")(x).reshape(count, self.heads, -1)
        # Queries of zero give flat maps, whose answers say nothing about where anything is.
        start = self.param(
            "query_start", nn.initializers.normal(1.0), (self.heads, num_keys), jnp.float32
        )
        queries += jnp.pad(start, ((0, 0), (0, basis.shape[1])))

        # Joining the basis to the keys and to the values would copy it for every frame.
        keys, values = seen[..., :num_keys], seen[..., num_keys:]
        what, where = queries[..., :num_keys], queries[..., num_keys:]
        maps = jax.nn.softmax(_KEY_SCALE * what @ keys.mT + _BASIS_SCALE * where @ basis.T)
        parts = [maps @ values, maps @ basis, queries, feedback]

        x = jnp.concatenate([part.reshape(count, -1) for part in parts], -1)
        x = nn.relu(Linear(4 * width, GAIN, name="answer_0")(x))
        x = Linear(2 * width, 1.0, name="answer_1")(x)
        core, features = nn.OptimizedLSTMCell(2 * width, name="lstm")(core, x)
        return core, (features, maps)


def spatial_basis(height: int, width: int) -> Float[np.ndarray, "positions 64"]:
    """`cos(pi u i / height) cos(pi v j / width)`, with all four counted from 1."""
    down, across = (
        np.cos(np.pi * np.outer(np.arange(1, size + 1), np.arange(1, _FREQUENCIES + 1)) / size)
        for size in (height, width)
    )
    return np.kron(down, across).astype(np.float32)


def kernel_size(stride: int) -> int:
    """A stride of 1 is for frames whose pixels are whole objects already."""
    return 2 * stride if stride > 1 else 1


def as_images(frames: Array) -> Array:
    """`[N, H, W, C]`, from frames with their channels first or last, or with none."""
    return frames[..., None] if frames.ndim == 3 else channels_last(frames)
