"""Losses. Each is a mean over the valid rows of same-shaped arrays, and 0 if there are none.

No gradient flows into advantages, targets, or the old log-probabilities and values.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, ScalarLike

from jaxrl.ops.masking import masked
from jaxrl.ops.statistics import masked_mean

Rows = Float[Array, "*rows"]
Valid = Bool[Array, "*rows"] | None
Loss = Float[Array, ""]


def policy_gradient_loss(log_probs: Rows, advantages: Rows, valid: Valid = None) -> Loss:
    """`-mean(log_probs * advantages)` (Williams, 1992)."""
    log_probs, advantages = _inputs(valid, log_probs, advantages)
    return -masked_mean(log_probs * advantages, valid)


def clipped_surrogate_loss(
    log_probs: Rows,
    old_log_probs: Rows,
    advantages: Rows,
    valid: Valid = None,
    *,
    clip_range: ScalarLike,
) -> Loss:
    """PPO's policy loss (Schulman et al., 2017).

    ratio = exp(log_probs - old_log_probs)
    loss = -mean(min(ratio * advantages, clip(ratio, 1 ± clip_range) * advantages))
    """
    log_probs, old_log_probs, advantages = _inputs(valid, log_probs, old_log_probs, advantages)
    ratios = jnp.exp(log_probs - old_log_probs)
    clipped = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return -masked_mean(jnp.minimum(ratios * advantages, clipped * advantages), valid)


def value_loss(values: Rows, targets: Rows, valid: Valid = None) -> Loss:
    """`mean((values - targets)²) / 2`."""
    values, targets = _inputs(valid, values, targets)
    return 0.5 * masked_mean(jnp.square(values - targets), valid)


def clipped_value_loss(
    values: Rows, old_values: Rows, targets: Rows, valid: Valid = None, *, clip_range: ScalarLike
) -> Loss:
    """PPO's value loss. With `clip_range = inf` it is `value_loss`.

    clipped = clip(values, old_values ± clip_range)
    loss = mean(max((values - targets)², (clipped - targets)²)) / 2
    """
    values, old_values, targets = _inputs(valid, values, old_values, targets)
    clipped = jnp.clip(values, old_values - clip_range, old_values + clip_range)
    errors = jnp.maximum(jnp.square(values - targets), jnp.square(clipped - targets))
    return 0.5 * masked_mean(errors, valid)


def entropy_loss(entropies: Rows, valid: Valid = None) -> Loss:
    """`-mean(entropies)`: lowering it keeps the policy random."""
    return -masked_mean(entropies, valid)


def _inputs(valid: Valid, prediction: Rows, *constants: Rows) -> tuple[Array, ...]:
    shapes = [jnp.shape(array) for array in (prediction, *constants)]
    if len(set(shapes)) > 1:
        # [T] against [T, 1] would broadcast to a wrong loss without complaint.
        raise ValueError(f"a loss needs arrays of one shape, but got {shapes}")
    return masked((prediction, *lax.stop_gradient(constants)), valid)
