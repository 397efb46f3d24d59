"""Going back through whole episodes a chunk at a time, over the chunks that were played only."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl.core.records import Metrics, Packed, Trajectory
from jaxrl.kernels.loops import sum_ahead_until
from jaxrl.ops.masking import masked

# (weights, memory, rows, their targets) -> the memory after, and terms by row
ChunkLoss = Callable[[PyTree, PyTree, Trajectory, Array], tuple[PyTree, Metrics]]


def returns_to_go(
    rewards: Float[Array, "T B"], discounts: Float[Array, "T B"], valid: Bool[Array, "T B"]
) -> Float[Array, "T B"]:
    """The discounted sum of each episode's remaining rewards, and 0 after its end."""
    return sum_ahead_until(valid.sum(0).max(), *masked((rewards, discounts), valid))


def backpropagate(
    loss: ChunkLoss,
    weights: PyTree,
    episodes: Trajectory,
    targets: Float[Array, "T B"],
    length: int,
    env: Int[Array, ""],
) -> tuple[PyTree, Packed]:
    """The gradient of one episode's summed "loss", and the sum of each term.

    Each chunk is run again from the memory that its actor had, and hands the gradient of that
    memory to the chunk before. Only one chunk's activations are ever held.
    """

    @partial(jax.jit, inline=True)  # traced once, for its shapes and for the loop
    def pull_back(chunk: Array, memory_gradient: PyTree) -> tuple[PyTree, PyTree]:
        def cut(x: Array) -> Array:
            start = (chunk * length, env, *[0] * (x.ndim - 2))
            return lax.dynamic_slice(x, jnp.array(start), (length, 1, *x.shape[2:]))

        def forward(weights: PyTree, memory: PyTree) -> tuple[Array, Packed]:
            rows = episodes._replace(start_carry=None)
            after, terms = loss(weights, memory, *jax.tree.map(cut, (rows, targets)))
            # The later chunks' loss, to first order in this one's last memory.
            later = jax.tree.map(lambda x, slope: (x * slope).sum(), after, memory_gradient)
            sums = jax.tree.map(lambda x: x.sum((1, 2)), Packed.of(terms))
            return sum(jax.tree.leaves(later), terms["loss"].sum()), sums

        memory = jax.tree.map(lambda x: x[env, chunk][None], episodes.start_carry.memory)
        gradients, sums = jax.grad(forward, (0, 1), has_aux=True, allow_int=True)(weights, memory)
        earlier = jax.tree.map(_as_float, gradients[1])
        return (gradients[0], sums), earlier

    def step_back(done: Array, loop: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        totals, memory_gradient = pull_back(count - 1 - done, loop[1])
        return jax.tree.map(jnp.add, loop[0], totals), memory_gradient

    count = (episodes.valid[:, env].sum() + length - 1) // length
    nothing = jax.tree.map(
        lambda x: jnp.zeros((1, *x.shape[2:]), jnp.float32), episodes.start_carry.memory
    )
    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(pull_back, count, nothing)[0])
    return lax.fori_loop(0, count, step_back, (totals, nothing))[0]


def _as_float(gradient: Array) -> Array:
    """A counter in a network's memory has no gradient."""
    is_none = gradient.dtype == jax.dtypes.float0
    return jnp.zeros(gradient.shape, jnp.float32) if is_none else gradient.astype(jnp.float32)
