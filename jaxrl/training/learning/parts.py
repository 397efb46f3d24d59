"""The names of a policy's parts, by which they are frozen or taken over from another run."""

import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.trees import dotted
from jaxrl.networks.modes import RUNNING

_HOLDERS = {
    r"params\.policies\.\w+\.": "params.",  # of several agents, which have the same parts
    r"(params\.weights|target)\.": "",
    r"(params\.critic|critics\.(weights|targets))\.": "critic.",
    r"params\.observation_statistics\.": "normalizer.",
    r"params\.": "",
}


def by_role(name: str) -> str:
    """An array's name, in which the torso that acts is the same, shared or not."""
    name = re.sub(r"\b(torso|core)s?_(shared|actor)\b", r"\1", name)
    return re.sub(r"\b(torso|core)s?_critic\b", r"critic_\1", name)


def part_of(name: str) -> str:
    """From an array's dotted path in a learner's state, to a name like "torso.dense_0.weight"."""
    for holder, prefix in _HOLDERS.items():
        name = re.sub(f"^{holder}", prefix, name)
    return re.sub(rf"{RUNNING}\.collections\.\w+\.", "", by_role(name))


def is_within(name: str, parts: Iterable[str]) -> bool:
    spelled = (part.strip().replace("normaliser", "normalizer") for part in parts)
    return f"{part_of(name)}.".startswith(tuple(f"{part}." for part in spelled))


def check_parts(setting: str, parts: Iterable[str], params: PyTree) -> None:
    names = [dotted("params", path) for path, _ in jax.tree.leaves_with_path(params)]
    names = [x for x in names if not x.startswith("params.opponent")]
    for part in (x for x in parts if not any(is_within(name, [x]) for name in names)):
        paths = [part_of(x).split(".") for x in names if "reward_unit" not in x]
        paths = [x for x in paths if RUNNING not in x]
        known = dict.fromkeys([x[0] for x in paths] + [".".join(x[:2]) for x in paths if x[2:]])
        raise ConfigError(
            f"{setting} has {part!r}, but this policy's parts are: {', '.join(known)}"
        )


def with_frozen(parts: Iterable[str], prefix: str, new: PyTree, old: PyTree) -> PyTree:
    """`new`, with these `parts` from `old`. Both lie at `prefix` in a learner's state."""

    def pick(path: Any, x: Any, y: Any) -> Any:
        return y if is_within(dotted(prefix, path), parts) else x

    return jax.tree.map_with_path(pick, new, old)


def freezing(optimizer: Any, parts: tuple[str, ...], owner: str) -> optax.GradientTransformation:
    """Frozen parts add nothing to the gradient's norm, and XLA does not work theirs out."""

    def zeroed(tree: PyTree) -> PyTree:
        return with_frozen(
            parts, owner or "params.weights", tree, jax.tree.map(jnp.zeros_like, tree)
        )

    def update(gradients: PyTree, state: Any, weights: PyTree = None) -> tuple[PyTree, Any]:
        changes, state = optimizer.update(zeroed(gradients), state, weights)
        return zeroed(changes), state

    return optax.GradientTransformation(optimizer.init, update) if parts else optimizer
