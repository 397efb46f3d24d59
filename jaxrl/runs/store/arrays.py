"""A state as a flat table of named arrays, so that no class is ever stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Packed, is_key
from jaxrl.core.trees import dotted

Arrays = dict[str, np.ndarray]


def flatten(tree: PyTree, prefix: str) -> Arrays:
    """Each array of `tree` under its dotted path, such as `state.learner.params.weights...`."""

    def stored(x: jax.Array) -> np.ndarray:
        # A copy of a device's array, since training writes over it while this is being saved.
        return (
            x if isinstance(x, np.ndarray) else np.array(jax.random.key_data(x) if is_key(x) else x)
        )

    tree = jax.tree.map(
        lambda x: Packed(np.asarray(x.array), x.names).unpack() if _is_packed(x) else x,  # type: ignore[arg-type]
        tree,
        is_leaf=_is_packed,
    )
    return {dotted(prefix, path): stored(x) for path, x in jax.tree.leaves_with_path(tree)}


def unflatten(arrays: Arrays, like: PyTree, prefix: str) -> PyTree:
    """The inverse of `flatten`, into the structure and shapes of `like`, in the host's memory."""

    def fetch(name: str, shape: tuple[int, ...]) -> np.ndarray:
        found = np.zeros(shape) if 0 in shape else arrays.get(name)
        if found is None or found.shape != shape:
            has = "no such array" if found is None else f"shape {found.shape}"
            raise ConfigError(
                f"this run needs {name} of shape {shape}, but the checkpoint has {has}; pass the "
                "same env, network and optimizer that it trained with"
            )
        return found

    def restore(path: tuple[object, ...], x: PyTree) -> PyTree:
        name = dotted(prefix, path)
        if _is_packed(x):
            values: Any = np.array([fetch(f"{name}.{n}", ()) for n in x.names], np.float32)
            return Packed(values, x.names)
        if is_key(x):
            data = fetch(name, jax.eval_shape(jax.random.key_data, x).shape)
            return jax.random.wrap_key_data(jnp.array(data), dtype=x.dtype)
        return fetch(name, x.shape).astype(x.dtype)

    return jax.tree.map_with_path(restore, like, is_leaf=_is_packed)


def names_of(tree: PyTree, prefix: str) -> list[str]:
    return [dotted(prefix, path) for path, _ in jax.tree.leaves_with_path(tree)]


def _is_packed(x: object) -> bool:
    return isinstance(x, Packed)
