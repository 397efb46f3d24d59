"""Returns and advantages for one trajectory. They are targets, so no gradient flows back.

`discounts[t]` is gamma, or 0 where row `t` terminates. A time limit keeps its discount: the
invalid row after it holds the final observation, whose value is the bootstrap. Every result is
0 on an invalid row, and nothing carries across one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, ScalarLike

from jaxrl.ops.kernels.loops import sum_ahead, sum_ahead_until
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
    deltas = rewards + _discounted(discounts, values[1:]) - values[:-1]
    return _sum_ahead(*masked((deltas, discounts * lambda_), valid))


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


def returns_to_go(
    rewards: Float[Array, "T *B"], discounts: Float[Array, "T *B"], valid: Bool[Array, "T *B"]
) -> Float[Array, "T *B"]:
    """The discounted sum of the remaining rewards of whole episodes, which begin at row 0.

    G[t] = rewards[t] + discounts[t] * G[t+1],  with G = 0 after the last valid row
    """
    rows = lax.stop_gradient(masked((rewards, discounts), valid))
    return sum_ahead_until(valid.sum(0).max(), *rows)


def categorical_targets(
    rewards: Float[Array, "*rows"],
    discounts: Float[Array, "*rows"],
    chances: Float[Array, "*rows K"],
    atoms: Float[Array, "K"],
) -> Float[Array, "*rows K"]:
    """The distribution of `rewards + discounts * Z`, where `Z` has `chances` over even `atoms`.

    Each atom is moved, clipped to their range, and shared between its two neighbours in proportion
    to its nearness (Bellemare et al., 2017). No mass is lost, even where one lands on another.
    """
    moved = jnp.clip(rewards[..., None] + discounts[..., None] * atoms, atoms[0], atoms[-1])
    places = (moved - atoms[0]) * ((len(atoms) - 1) / (atoms[-1] - atoms[0]))
    shares = jnp.maximum(1 - jnp.abs(places[..., None, :] - jnp.arange(len(atoms))[:, None]), 0)
    return lax.stop_gradient((shares * chances[..., None, :]).sum(-1))


class VTrace(NamedTuple):
    """Targets for the critic, and advantages for the policy gradient."""

    targets: Float[Array, "T"]
    advantages: Float[Array, "T"]


def vtrace(
    rewards: Float[Array, "T"],
    discounts: Float[Array, "T"],
    values: Float[Array, "T+1"],
    log_ratios: Float[Array, "T"],
    valid: Bool[Array, "T"] | None = None,
    *,
    rho_clip: ScalarLike = 1.0,
    c_clip: ScalarLike = 1.0,
    lambda_: ScalarLike = 1.0,
) -> VTrace:
    """V-trace (Espeholt et al., 2018). On policy, it gives the lambda-return and GAE.

    `log_ratios` is the learner's log-probability of each action, less the actor's.

    rho = min(exp(log_ratios), rho_clip),  c = lambda_ * min(exp(log_ratios), c_clip)
    delta[t] = rewards[t] + discounts[t] * values[t+1] - values[t]
    e[t] = rho[t] * delta[t] + discounts[t] * c[t] * e[t+1],  with e[T] = 0
    targets[t] = values[t] + e[t]
    advantages[t] = rho[t] * (delta[t] + discounts[t] * lambda_ * e[t+1])
    """
    deltas = rewards + _discounted(discounts, values[1:]) - values[:-1]
    deltas, decays, log_ratios, values_t = lax.stop_gradient(
        masked((deltas, discounts * lambda_, log_ratios, values[:-1]), valid)
    )
    rho, c = (jnp.minimum(jnp.exp(log_ratios), clip) for clip in (rho_clip, c_clip))
    errors = _sum_ahead(rho * deltas, c * decays)
    return VTrace(values_t + errors, rho * (deltas + decays * jnp.pad(errors[1:], (0, 1))))


def _sum_ahead(terms: Float[Array, "T"], decays: Float[Array, "T"]) -> Float[Array, "T"]:
    return sum_ahead(*lax.stop_gradient((terms, decays)))


def _discounted(discounts: Float[Array, "T"], values: Float[Array, "T"]) -> Float[Array, "T"]:
    # A terminal state's value is never used, so it may be NaN.
    return jnp.where(discounts == 0, 0, discounts * values)
