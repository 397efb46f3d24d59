"""Means and variances over valid rows. With `axis_name`, the rows of all devices count."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl.ops.masking import masked, sum_devices

_EPSILON = 1e-8
_ROUNDING, _LEAST_STD = 1e-6, 1e-12


def masked_mean(
    x: Shaped[Array, "*rows"],
    valid: Bool[Array, "*rows"] | None = None,
    *,
    axis_name: str | None = None,
) -> Float[Array, ""]:
    """The mean of the valid entries, or 0 if there are none."""
    count = x.size if valid is None else valid.sum(dtype=jnp.float32)
    total, count = sum_devices((masked(x, valid).sum(dtype=jnp.float32), count), axis_name)
    return total / jnp.maximum(count, 1)


def standardize(
    x: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"] | None = None,
    *,
    axis_name: str | None = None,
) -> Float[Array, "*rows"]:
    """`(x - mean) / (std + 1e-8)` over the valid entries, and 0 on the others."""
    _, mean, variance = moments(x, valid, x.ndim, axis_name)
    return masked(x - mean, valid) / (jnp.sqrt(variance) + _EPSILON)


def explained_variance(
    predictions: Float[Array, "*rows"],
    targets: Float[Array, "*rows"],
    valid: Bool[Array, "*rows"] | None = None,
    *,
    axis_name: str | None = None,
) -> Float[Array, ""]:
    """`1 - var(targets - predictions) / var(targets)`, or 0 where the targets do not vary."""
    both = jnp.stack([targets - predictions, targets], axis=-1)
    _, _, (unexplained, total) = moments(both, valid, targets.ndim, axis_name)
    return jnp.where(total == 0, 0.0, 1 - unexplained / total)


class RunningStatistics(NamedTuple):
    """The mean and variance of every sample so far, merged by batch (Chan et al., 1979)."""

    num_samples: Float[Array, ""]
    mean: Float[Array, "*shape"]
    variance: Float[Array, "*shape"]

    @classmethod
    def init(cls, shape: tuple[int, ...] = ()) -> "RunningStatistics":
        """No samples yet: mean 0 and variance 1, which the first batch replaces."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(num_samples=jnp.zeros((), jnp.float32), mean=zeros, variance=zeros + 1)

    def update(
        self,
        batch: Shaped[Array, "..."],
        valid: Bool[Array, "..."] | None = None,
        *,
        axis_name: str | None = None,
    ) -> "RunningStatistics":
        """Add `batch`, of shape `[*rows, *shape]`. `valid` has shape `[*rows]`."""
        row_axes = batch.ndim - self.mean.ndim
        if row_axes < 0 or batch.shape[row_axes:] != self.mean.shape:
            raise ValueError(f"batch has shape {batch.shape}, but must end in {self.mean.shape}")
        count, mean, variance = moments(batch, valid, row_axes, axis_name)
        total = self.num_samples + count
        share = count / jnp.maximum(total, 1)
        shift = mean - self.mean
        return RunningStatistics(
            num_samples=total,
            mean=self.mean + share * shift,
            variance=(1 - share) * self.variance + share * ((1 - share) * shift * shift + variance),
        )

    @property
    def std(self) -> Float[Array, "*shape"]:
        """The deviation, but no less than the mean's rounding or 1e-12, so safe to divide by."""
        return jnp.maximum(jnp.sqrt(self.variance), _ROUNDING * jnp.abs(self.mean) + _LEAST_STD)

    def normalize(self, x: Shaped[Array, "..."], *, limit: float = jnp.inf) -> Float[Array, "..."]:
        """`(x - mean) / std`, clipped to `±limit`."""
        return jnp.clip((x - self.mean) / self.std, -limit, limit)


def moments(
    x: Array, valid: Array | None, row_axes: int, axis_name: str | None
) -> tuple[Array, Array, Array]:
    """Count, mean and variance over the leading axes.

    A second pass corrects the rounding of the first, which is all the variance a constant has.
    """
    axes = tuple(range(row_axes))
    valid = jnp.ones(x.shape[:row_axes], bool) if valid is None else valid
    x = masked(x, valid).astype(jnp.promote_types(x.dtype, jnp.float32))
    count, total = sum_devices((valid.sum(dtype=x.dtype), x.sum(axes)), axis_name)
    mean = total / jnp.maximum(count, 1)
    offsets = masked(x - mean, valid)
    sums = sum_devices((offsets.sum(axes), jnp.square(offsets).sum(axes)), axis_name)
    error, squares = (x / jnp.maximum(count, 1) for x in sums)
    return count, mean + error, jnp.maximum(squares - jnp.square(error), 0)
