"""An array that is too large for the device, of which a program fetches the rows that it draws."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Streamed:
    array: np.ndarray  # which a file may back

    def take(self, rows: Array) -> Array:
        like = jax.ShapeDtypeStruct((*rows.shape, *self.array.shape[1:]), self.array.dtype)
        return jax.pure_callback(self._take, like, rows, vmap_method="expand_dims")

    def _take(self, rows: Array) -> np.ndarray:
        return np.asarray(self.array[np.asarray(rows)])
