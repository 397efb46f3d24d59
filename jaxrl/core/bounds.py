"""The bounds of continuous actions, as `[low, high]`, and where a new policy tries them."""

import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import ConfigError

_UNBOUNDED = 1e30  # A bound such as the largest float means that there is none.
_SUITED = (0.25, 3.0)  # half-widths that a unit Gaussian covers, as in most published results


def representable(bounds: np.ndarray, dtype: str) -> np.ndarray:
    """Bounds that float32 and `dtype` both hold, rounded inward so that no action is outside."""
    if dtype == "float32":
        bounds = np.where(abs(bounds) < _UNBOUNDED, bounds, np.copysign(np.inf, bounds))
    elif dtype != "bool":
        limits = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else np.iinfo(dtype)
        bounds = np.array([bounds[0].clip(min=limits.min), bounds[1].clip(max=limits.max)])
    low, high = bounds
    if not (low <= high).all() or np.isposinf(low).any() or np.isneginf(high).any():
        raise ConfigError(
            f"env's actions have bounds that leave no {dtype} value; give each a low that is at "
            "most its high, within 32 bits"
        )
    near, inward = bounds.astype(np.float32), np.array([[np.inf], [-np.inf]], np.float32)
    inner = np.where([near[0] < low, near[1] > high], np.nextafter(near, inward), near)
    return np.where(inner[0] <= inner[1], inner, near).astype(np.float64)


def gaussian_frame(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """The centre and the scale that put a unit Gaussian over the bounds, if it is not there yet.

    One deviation reaches each bound. A single bound is at least one deviation from the centre.
    """
    is_bounded = np.isfinite(low) & np.isfinite(high)
    ends = np.where(is_bounded, [low, high], 0)
    middle, half = ends.mean(0), np.ptp(ends, 0) / 2
    centre = np.where(is_bounded, middle, np.clip(0, low + 1, high - 1))
    is_suited = (centre == 0) & (_SUITED[0] <= half) & (half <= _SUITED[1])
    scale = np.where(is_suited | (half == 0), 1.0, half)
    return (centre, scale) if centre.any() or (scale != 1).any() else ()
