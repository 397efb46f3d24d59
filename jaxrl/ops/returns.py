"""Returns and advantages for one trajectory. They are targets, so no gradient flows back.

`discounts[t]` is gamma, or 0 where row `t` terminates. A time limit keeps its discount: the
invalid row after it holds the final observation, whose value is the bootstrap. Every result is
0 on an invalid row, and nothing carries across one.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, ScalarLike

from jaxrl.ops.masking import masked


def generalized_advantages(
    rewards: Float[Array, "T"],
    discounts: Float[Array, "T"],
    values: Float[Array, "T+1"],
    valid: Bool[Array, "T"] | None = None,
    *,
    lambda_: ScalarLike,
) -> Float[Array, "T"]:
    """GAE (Schulman et al., 2016). With `lambda_ = 0` it is the one-step TD error.

    delta[t] = rewards[t] + discounts[t] * values[t+1] - values[t]
    A[t] = delta[t] + discounts[t] * lambda_ * A[t+1],  with A[T] = 0
    """

    def step_back(advantage_tp1: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        delta_t, decay_t = row
        advantage_t = delta_t + decay_t * advantage_tp1
        return advantage_t, advantage_t

    deltas = rewards + _discounted(discounts, values[1:]) - values[:-1]
    rows = masked((deltas, discounts * lambda_), valid)
    return lax.stop_gradient(
        lax.scan(step_back, jnp.zeros((), deltas.dtype), rows, reverse=True)[1]
    )


def lambda_returns(
    rewards: Float[Array, "T"],
    discounts: Float[Array, "T"],
    values: Float[Array, "T+1"],
    valid: Bool[Array, "T"] | None = None,
    *,
    lambda_: ScalarLike,
) -> Float[Array, "T"]:
    """The lambda-return (Sutton, 1988), which is GAE plus the value.

    G[t] = rewards[t] + discounts[t] * ((1 - lambda_) * values[t+1] + lambda_ * G[t+1])

    with G = values on an invalid row and at `T`.
    """
    advantages = generalized_advantages(rewards, discounts, values, valid, lambda_=lambda_)
    return lax.stop_gradient(advantages + masked(values[:-1], valid))


def n_step_returns(
    rewards: Float[Array, "T"],
    discounts: Float[Array, "T"],
    values: Float[Array, "T+1"],
    valid: Bool[Array, "T"] | None = None,
    *,
    n: int,
) -> Float[Array, "T"]:
    """`n` rewards and then a value, or fewer where the episode or the trajectory ends first.

    G_n[t] = rewards[t] + discounts[t] * G_(n-1)[t+1]

    with G = values for n = 0, on an invalid row and at `T`.
    """
    if n < 1:
        raise ValueError(f"n is {n}, but must be at least 1")

    def look_further(_: Array, returns: Array) -> Array:
        longer = rewards + _discounted(discounts, returns[1:])
        return returns.at[:-1].set(
            longer if valid is None else jnp.where(valid, longer, values[:-1])
        )

    returns = lax.fori_loop(0, min(n, len(rewards)), look_further, values)
    return lax.stop_gradient(masked(returns[:-1], valid))


def _discounted(discounts: Float[Array, "T"], values: Float[Array, "T"]) -> Float[Array, "T"]:
    # A terminal state's value is never used, so it may be NaN.
    return jnp.where(discounts == 0, 0, discounts * values)
