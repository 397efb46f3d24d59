"""Losses, row by row: arrays of one shape in, and an array of that shape out.

Reduce them with `masked_mean`, or with a sum. A loss is 0 on an invalid row. No gradient flows
into advantages, targets, or the old log-probabilities and values.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, ScalarLike

from jaxrl.ops.masking import masked

Rows = Float[Array, "*rows"]
Valid = Bool[Array, "*rows"] | None


def policy_gradient_loss(log_probs: Rows, advantages: Rows, valid: Valid = None) -> Rows:
    """`-log_probs * advantages` (Williams, 1992)."""
    log_probs, advantages = _inputs(valid, log_probs, advantages)
    return -log_probs * advantages


def clipped_surrogate_loss(
    log_probs: Rows,
    old_log_probs: Rows,
    advantages: Rows,
    valid: Valid = None,
    *,
    clip_range: ScalarLike,
) -> Rows:
    """PPO's policy loss (Schulman et al., 2017).

    ratio = exp(log_probs - old_log_probs)
    loss = -min(ratio * advantages, clip(ratio, 1 ± clip_range) * advantages)
    """
    log_probs, old_log_probs, advantages = _inputs(valid, log_probs, old_log_probs, advantages)
    ratios = jnp.exp(log_probs - old_log_probs)
    clipped = lax.stop_gradient(jnp.clip(ratios, 1 - clip_range, 1 + clip_range))
    # The clipped term is the lesser only where the clip binds, and there it has no gradient.
    return -jnp.where(clipped * advantages < ratios * advantages, clipped, ratios) * advantages


def value_loss(values: Rows, targets: Rows, valid: Valid = None) -> Rows:
    """`(values - targets)² / 2`."""
    values, targets = _inputs(valid, values, targets)
    return 0.5 * jnp.square(values - targets)


def clipped_value_loss(
    values: Rows, old_values: Rows, targets: Rows, valid: Valid = None, *, clip_range: ScalarLike
) -> Rows:
    """PPO's value loss. With `clip_range = inf` it is `value_loss`.

    clipped = clip(values, old_values ± clip_range)
    loss = max((values - targets)², (clipped - targets)²) / 2
    """
    values, old_values, targets = _inputs(valid, values, old_values, targets)
    clipped = lax.stop_gradient(jnp.clip(values, old_values - clip_range, old_values + clip_range))
    worse = jnp.where(jnp.abs(clipped - targets) > jnp.abs(values - targets), clipped, values)
    return value_loss(worse, targets)


def entropy_loss(entropies: Rows, valid: Valid = None) -> Rows:
    """`-entropies`: lowering it keeps the policy random."""
    return -masked(entropies, valid)


def _inputs(valid: Valid, prediction: Rows, *constants: Rows) -> tuple[Array, ...]:
    shapes = [jnp.shape(array) for array in (prediction, *constants)]
    if len(set(shapes)) > 1:
        # [T] against [T, 1] would broadcast to a wrong loss without complaint.
        raise ValueError(f"a loss needs arrays of one shape, but got {shapes}")
    return masked((prediction, *lax.stop_gradient(constants)), valid)
