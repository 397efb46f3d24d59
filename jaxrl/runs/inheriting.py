"""`init_from`: a new run that starts with all that another has learned."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Role, with_role
from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import Spec
from jaxrl.runs.loading import LEARNER, PARAMS, read_checkpoint
from jaxrl.runs.store.arrays import Arrays, flatten, unflatten
from jaxrl.runs.store.folder import RunInfo, read_run
from jaxrl.training.learning.actors import Actor
from jaxrl.training.learning.algorithm import Algorithm


def inheritance(source: Path, config: RunConfig, info: RunInfo, actor: Actor) -> Arrays:
    """The latest learner of the run in `source`, or only its policy if the algorithm is another."""
    try:
        old, old_info = read_run(source)
        shared = with_role(type(old), Role.SHAPES_POLICY) & vars(config).keys()
        differing = (name for name in sorted(shared) if getattr(old, name) != getattr(config, name))
        changes = [f"{name} = {getattr(old, name)!r}" for name in differing]
        if {*old.env_reading}.symmetric_difference(config.env_reading) & _felt_by(actor, info.spec):
            changes.append(f"env_reading = {list(old.env_reading)}")
        if not old_info.spec.has_shapes_of(info.spec):
            changes.append(f"an env with {old_info.spec}")
        if ("network" in old_info.own) != ("network" in info.own):
            changes.append("its own network" if "network" in old_info.own else "a built-in one")
        if changes:
            raise ConfigError(f"{source} has {', '.join(changes)}; give this run the same")
        latest = read_checkpoint(source, "latest").items()
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error.__cause__
    wanted = LEARNER if old.algorithm == config.algorithm else PARAMS
    no_unit = {f"{PARAMS}.reward_unit": np.zeros((), np.float32)}  # if it scaled no rewards
    return no_unit | {name: x for name, x in latest if name.startswith(wanted)}


def _felt_by(actor: Actor, spec: Spec) -> set[str]:
    """The readings that change what this network is given, or what its outputs mean."""
    has_own_heads = getattr(getattr(actor, "network", None), "_has_own_heads", True)
    is_stretched = any(getattr(x, "scale", ()) for x in jax.tree.leaves(spec.action_parts))
    return {"plain_spaces", *["unscaled_heads"] * (has_own_heads and is_stretched)}


def inherit(algorithm: Algorithm, learner: Any, arrays: Arrays) -> Any:
    """A new `learner` with those `arrays`. Optimisers and counters begin again."""
    fresh, params = flatten(learner, LEARNER), unflatten(arrays, learner.params, PARAMS)
    learned = flatten(jax.tree.map(_if_learned, learner, is_leaf=_is_optimizer), LEARNER)
    if algorithm.inherited is not None:
        prefixes = tuple(f"{LEARNER}.{name}" for name in ("params", *algorithm.inherited))
        learned = {name: x for name, x in fresh.items() if name.startswith(prefixes)}
    # A target network starts as a copy of the weights, and so of those that are inherited.
    targets = {
        name: jax.tree.map(np.copy, params.weights)
        for name, part in learner._asdict().items()
        if hasattr(params, "weights") and _is_copy(part, learner.params.weights)
    }
    kept = {n: arrays[n] for n, x in learned.items() if n in arrays and arrays[n].shape == x.shape}
    started = flatten(learner._replace(params=params, **targets), LEARNER)
    return unflatten(started | kept, learner, LEARNER)


def _is_optimizer(part: Any) -> bool:
    return type(part).__module__.startswith("optax")


def _if_learned(part: Any) -> Any:
    return None if _is_optimizer(part) or not jnp.issubdtype(part.dtype, jnp.floating) else part


def _is_copy(part: Any, weights: Any) -> bool:
    is_alike = len({jax.tree.structure(x) for x in (part, weights)}) == 1
    return is_alike and jax.tree.all(jax.tree.map(np.array_equal, part, weights))
