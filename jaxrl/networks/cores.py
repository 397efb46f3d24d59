"""The recurrent core, which is the only part of a network that is scanned over time."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxrl.ops.masking import masked

_CELLS = {"lstm": nn.OptimizedLSTMCell, "gru": nn.GRUCell}


def blank_memory(kind: str, size: int) -> PyTree:
    """One environment's memory at the start of an episode."""
    if kind == "none":
        return ()
    zeros = jnp.zeros(size, jnp.float32)
    return (zeros, zeros) if kind == "lstm" else zeros


class Core(nn.Module):
    """An LSTM or GRU that forgets at each episode's first observation."""

    kind: str
    size: int

    @nn.compact
    def __call__(
        self, memory: PyTree, features: Float[Array, "T B F"], first: Bool[Array, "T B"]
    ) -> tuple[PyTree, Float[Array, "T B H"]]:
        def step(cell: nn.Module, memory: PyTree, row: tuple[Array, Array]) -> PyTree:
            features_t, first_t = row
            return cell(masked(memory, ~first_t), features_t)

        cell = _CELLS[self.kind](self.size, name="cell")
        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(cell, memory, (features, first))
