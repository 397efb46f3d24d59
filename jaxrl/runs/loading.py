"""Getting a policy back from a run folder, or its whole state."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.config import RunConfig
from jaxrl.core.config_parts import NetworkConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context
from jaxrl.core.settings import settings_of
from jaxrl.learning.scheduling import Scheduled
from jaxrl.networks.policy import Policy
from jaxrl.runners.base import RunState
from jaxrl.store import checkpoints
from jaxrl.store.arrays import Arrays, flatten, unflatten
from jaxrl.store.folder import RunInfo, read_run
from jaxrl.store.paths import as_folder

PARAMS = "state.learner.params"

_NETWORK_SETTINGS = {"shared_network", "squash_actions"} | settings_of(NetworkConfig).keys() - {
    *("compute_dtype", "microbatch_size", *settings_of(RunConfig))
}


def load_policy(
    run_dir: str | os.PathLike[str], *, network: Any = None, checkpoint: str | int = "latest"
) -> Policy:
    """The policy of a run's "latest" or "best" checkpoint, or of the one at a given step.

    A run folder holds no code, so a run that trained your own `network` needs it passed again.
    """
    folder = as_folder(run_dir)
    config, info = read_run(folder)
    if "network" in info.own and network is None:
        raise ConfigError(
            f"{folder} trained your own network; pass it again, as load_policy(..., network=...)"
        )
    arrays = read_checkpoint(folder, checkpoint)
    algorithm = Scheduled(config, Context(spec=info.spec, network=network)).algorithm
    like = jax.eval_shape(lambda: algorithm.init(jax.random.key(0)).params)
    return algorithm.actor.policy(jax.device_put(unflatten(arrays, like, PARAMS)))


def restore_state(arrays: Arrays, like: RunState) -> RunState:
    """A checkpoint without a buffer starts an empty one."""
    if f"{checkpoints.BUFFER}size" not in arrays:
        empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like.stored)
        arrays = arrays | flatten(empty, checkpoints.BUFFER.rstrip("."))
    return unflatten(arrays, like, "state")


def starting_params(source: Path, config: RunConfig, info: RunInfo) -> Arrays:
    """The latest policy of the run in `source`, if a new run with `config` can start from it."""
    try:
        old, old_info = read_run(source)
        shared = _NETWORK_SETTINGS.intersection(vars(old), vars(config))
        differing = (name for name in sorted(shared) if getattr(old, name) != getattr(config, name))
        changes = [f"{name} = {getattr(old, name)!r}" for name in differing]
        if (old.env_version == 1) != (config.env_version == 1):  # which reads spaces otherwise
            changes.append(f"env_version = {old.env_version}")
        if not old_info.spec.has_shapes_of(info.spec):
            changes.append(f"an env with {old_info.spec}")
        if ("network" in old_info.own) != ("network" in info.own):
            changes.append("its own network" if "network" in old_info.own else "a built-in one")
        if changes:
            raise ConfigError(f"{source} has {', '.join(changes)}; give this run the same")
        latest = read_checkpoint(source, "latest").items()
        no_unit = {f"{PARAMS}.reward_unit": np.zeros((), np.float32)}  # if it scaled no rewards
        return no_unit | {name: x for name, x in latest if name.startswith(PARAMS)}
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error.__cause__


def read_checkpoint(folder: Path, checkpoint: str | int) -> Arrays:
    steps = checkpoints.saved_steps(folder)
    if checkpoint in steps:
        return checkpoints.load(folder, int(checkpoint))
    if checkpoint not in ("latest", "best"):
        raise ConfigError(
            f"checkpoint is {checkpoint!r}, but must be 'latest', 'best' or a step of {steps}"
        )
    if (found := checkpoints.load_latest(folder)) is None:
        raise ConfigError(f"run_dir {folder} has no checkpoint yet; let jaxrl.fit reach one")
    latest, arrays = found
    best = checkpoints.best_step([step for step in steps if step <= latest], arrays)
    return checkpoints.load(folder, best) if checkpoint == "best" and best != latest else arrays
