"""Trees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


@jax.jit
def copied(tree: Any) -> Any:
    """One that a program may write over."""
    return jax.tree.map(jnp.copy, tree)


def first_difference(
    one: Any, other: Any, describe: Callable[[Any], Any]
) -> tuple[str, Any, Any] | None:
    """A path at which the leaves' descriptions differ, and both. A missing leaf's is None."""
    left, right = (
        {jax.tree_util.keystr(path): describe(x) for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (one, other)
    )
    pairs = ((path, left.get(path), right.get(path)) for path in left | right)
    return next((pair for pair in pairs if pair[1] != pair[2]), None)


def dotted(prefix: str, path: tuple[object, ...]) -> str:
    """The name of the leaf at `path`, as a checkpoint has it."""
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}"
