"""The unit in which an algorithm learns from rewards, so that the task's own does not matter.

All rewards are divided by one number, which leaves the best policy as it was. That number only
grows, and so it soon settles, and a rare large reward widens it and needs no clipping.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl.core.config.off_policy import REACH
from jaxrl.feeds.buffer import Transitions
from jaxrl.ops.masking import masked, max_devices
from jaxrl.ops.statistics import masked_mean

REWARD_LIMIT = 10.0  # in units

_LONGEST_HORIZON = 1000
_HEADROOM = 2.5  # for returns that are better than those of the buffer's average step

Unit = Float[Array, ""]


def divided(rewards: Array, unit: Unit) -> Array:
    """The unit is 0 only while every reward has been."""
    return rewards / jnp.where(unit > 0, unit, 1)


def least_for(rewards: Float[Array, "T B"], valid: Bool[Array, "T B"], axis: str | None) -> Unit:
    """The least unit that keeps these rewards within the limit."""
    return max_devices(jnp.abs(masked(rewards, valid)), axis) / REWARD_LIMIT


def of_rewards(batch: Transitions, axis: str | None) -> Unit:
    """Their root mean square."""
    return jnp.sqrt(masked_mean(jnp.square(batch.reward), batch.valid, axis_name=axis))


def of_atoms(batch: Transitions, axis: str | None) -> Unit:
    """The unit with which atoms cover the returns that such steps add up to."""

    def horizon(discount: Array) -> Array:
        return 1 / jnp.maximum(1 - discount, 1 / _LONGEST_HORIZON)

    pair = (jnp.abs(batch.reward), batch.discount)
    reward, discount = (masked_mean(x, batch.valid, axis_name=axis) for x in pair)
    largest, top_discount = (max_devices(x, axis) for x in pair)
    likely = _HEADROOM * jnp.maximum(largest, reward * horizon(discount))
    return jnp.minimum(likely, largest * horizon(top_discount)) / REACH
