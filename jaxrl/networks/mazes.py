"""AMIGo's pair of networks (Campero et al., 2021), for the observations of a maze."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxrl.core.spaces import CELL_SIZES
from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.networks.layers import GAIN, Conv, Linear
from jaxrl.ops.distributions import Categorical
from jaxrl.ops.kernels.grids import elu, halve, halve_codes, one_hot

_EMBEDDINGS = {"object": 5, "colour": 3, "state": 2}
_DEPTH = 32
_ORTHOGONAL = nn.initializers.orthogonal(GAIN)


class MazeCNN(nn.Module):
    """The student: embeddings, five convolutions of stride 2, and dense layers.

    It takes the codes of a `grid` of one or more frames and of the `carried` object, and perhaps
    a `goal` channel.
    """

    hidden_sizes: Sequence[int] = (256, 256)
    dtype: DTypeLike = dataclasses.field(default="float32", kw_only=True)

    @nn.compact
    def __call__(self, observations: dict[str, Array]) -> Float[Array, "N F"]:
        def weights(index: int, channels: int) -> tuple[Array, Array]:
            shape = (3, 3, channels, _DEPTH)
            kernel = self.param(f"kernel_{index}", _ORTHOGONAL, shape, jnp.float32)
            bias = self.param(f"bias_{index}", nn.initializers.zeros, (_DEPTH,), jnp.float32)
            return kernel.astype(self.dtype), bias.astype(self.dtype)

        codes, embeddings = observations["grid"], [x.astype(self.dtype) for x in _tables(self)]
        tables = embeddings * (codes.shape[-1] // len(embeddings))
        if "goal" in observations:
            # The goal shares the last code's table, which saves a look-up.
            last, size = tables.pop(), CELL_SIZES[-1]
            tables.append(
                jnp.concatenate(
                    [jnp.pad(last, ((0, 0), (0, 1)), constant_values=x) for x in (0, 1)]
                )
            )
            is_last = np.arange(codes.shape[-1]) == codes.shape[-1] - 1
            codes = jnp.where(observations["goal"] & is_last, codes + size, codes)
        kernel, bias = weights(0, sum(table.shape[1] for table in tables))
        x = elu(halve_codes(codes, tables, kernel) + bias)
        for index in range(1, 5):
            kernel, bias = weights(index, _DEPTH)
            x = elu(halve(x, kernel) + bias)

        carried = one_hot(observations["carried"], CELL_SIZES[:2]) @ block_diag(*embeddings[:2])
        x = jnp.concatenate([x.reshape(len(x), -1), carried], -1)
        for index, size in enumerate(self.hidden_sizes):
            dense = nn.Dense(size, dtype=self.dtype, kernel_init=_ORTHOGONAL, name=f"dense_{index}")
            x = nn.relu(dense(x))
        return x


class MazeTeacher(Network):
    """AMIGo's teacher: a logit for each cell that is `margin` from the edge, and a baseline."""

    margin: int = 0

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, Outputs]:
        matrix, cells = block_diag(*_tables(self)), inputs.observation
        x = (cells.reshape(-1, len(matrix)) @ matrix).reshape(
            inputs.first.size, *cells.shape[2:4], -1
        )
        init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's
        for index, depth in enumerate((16, 16, 16, 1)):
            x = elu(Conv(depth, 3, kernel_init=init, name=f"conv_{index}")(x))
        inner = slice(self.margin, -self.margin or None)
        logits = x[:, inner, inner].reshape(*inputs.first.shape, -1)
        return carry, Outputs(Categorical(logits), Linear(1, 1.0, name="baseline")(logits)[..., 0])


def _tables(owner: nn.Module) -> list[Array]:
    return [
        owner.param(name, nn.initializers.normal(1.0), (size, width), jnp.float32)
        for size, (name, width) in zip(CELL_SIZES, _EMBEDDINGS.items(), strict=True)
    ]
