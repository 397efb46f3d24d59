"""Calling NumPy from a program. On a CPU, that takes no copies and makes no JAX arrays."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array

from jaxrl.ops.kernels.forms import by_platform


def call_host(
    function: Callable[..., list[np.ndarray]], like: list[Any], *arrays: Array
) -> list[Array]:
    """`function` must be pure and keep none of its arguments. `vmap` gives them all its axes."""

    def call(*arguments: Any) -> list[np.ndarray]:
        return function(*map(np.asarray, arguments))

    def fill(_: Any, outputs: list[Any], *arguments: Any) -> None:
        for output, result in zip(outputs, call(*arguments), strict=True):
            np.asarray(output)[...] = result

    return by_platform(
        lambda *x: jax.pure_callback(call, like, *x, vmap_method="broadcast_all"),
        *arrays,
        cpu=buffer_callback(fill, like, vmap_method="broadcast_all"),
    )
