"""The dense layer of the built-in networks."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array


class Linear(nn.Module):
    """`nn.Dense` with orthogonal weights, stored as `[outputs, inputs]`.

    With wide inputs, XLA's CPU backend computes the gradient in this layout a fifth faster.
    """

    size: int
    gain: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        init = nn.initializers.orthogonal(self.gain, column_axis=0)
        weight = self.param("weight", init, (self.size, x.shape[-1]), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.size,), jnp.float32)
        return jnp.einsum("...i,oi->...o", x, weight) + bias
