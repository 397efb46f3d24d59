"""Cutting a rollout into shuffled minibatches of sequences.

A recurrent network replays whole rollouts from the carry that they began with. A feed-forward
one has nothing to carry, so its sequences are single rows and mix freely.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree


def as_sequences(rows: PyTree, *, recurrent: bool) -> PyTree:
    """`[T, B, ...]` as it is, or as `[1, T * B, ...]` without recurrence."""
    return rows if recurrent else jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), rows)


def shuffled_indices(
    key: PRNGKeyArray, num_sequences: int, num_epochs: int, num_minibatches: int
) -> Int[Array, "steps sequences"]:
    """The sequences of each gradient step. Every epoch visits each sequence once."""
    order = jnp.broadcast_to(jnp.arange(num_sequences), (num_epochs, num_sequences))
    order = jax.random.permutation(key, order, axis=1, independent=True)
    return order.reshape(num_epochs * num_minibatches, -1)


def take(tree: PyTree, indices: Int[Array, "sequences"], axis: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.take(x, indices, axis=axis, mode="clip"), tree)
