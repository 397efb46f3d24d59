"""The action space that goes with an action mask of several axes, once that is flattened."""

import math

import numpy as np
from gymnasium import spaces


def masked_choices(
    sizes: np.ndarray, mask_shape: tuple[int, ...]
) -> tuple[spaces.Space, tuple[int, ...]]:
    """The space of an action whose parts have these `sizes`, and the sizes that it joins, if any.

    A mask with an axis for each part makes one choice among all of their combinations, in the order
    of `np.unravel_index`. Any other has a row for each part.
    """
    if mask_shape == tuple(sizes.tolist()):
        return spaces.Discrete(math.prod(mask_shape)), mask_shape
    return spaces.MultiDiscrete(np.full(sizes.shape, mask_shape[-1])), ()
