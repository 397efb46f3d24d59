"""Getting a policy back from a run folder, or its whole state."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.options import apart
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context
from jaxrl.networks.policy import Policy, at_home
from jaxrl.runs.store import checkpoints
from jaxrl.runs.store.arrays import Arrays, unflatten
from jaxrl.runs.store.changes import values_at
from jaxrl.runs.store.folder import read_run
from jaxrl.runs.store.paths import as_folder
from jaxrl.training.learning.scheduling import Scheduled
from jaxrl.training.runners.base import LEARNER, RunState

PARAMS = f"{LEARNER}.params"


def load_policy(
    run_dir: str | os.PathLike[str],
    *,
    network: Any = None,
    critic: Any = None,
    checkpoint: str | int = "latest",
) -> Policy:
    """The policy of a run's "latest" or "best" checkpoint, or of the one at a given step.

    A run folder holds no code, so a run that trained your own `network` needs it passed again.
    Your own `critic` is needed only for `policy.value`.
    """
    folder = as_folder(run_dir)
    config, info = read_run(folder)
    if "network" in info.own and network is None:
        raise ConfigError(
            f"{folder} trained your own network; pass it again, as load_policy(..., network=...)"
        )
    step, arrays = read_checkpoint(folder, checkpoint)
    spec = dataclasses.replace(info.spec, reading=config.env_reading)
    algorithm = Scheduled(config, Context(spec=spec, network=network, critic=critic)).algorithm
    like = jax.eval_shape(lambda: algorithm.init(jax.random.key(0)).params)
    like = like._replace(critic=None) if "critic" in info.own and critic is None else like
    policy = algorithm.actor.policy(jax.device_put(unflatten(arrays, like, PARAMS)))
    moved = {name: np.float32(x) for name, x in apart(values_at(folder, step))[1].items()}
    return at_home(policy, None if "env" in info.own else config.env, config.env_options, moved)


def restore_state(arrays: Arrays, like: RunState) -> RunState:
    """With an empty replay buffer, which `buffers.refilled` fills."""
    empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like.stored)
    return unflatten(arrays, like._replace(stored=None), "state")._replace(stored=empty)


def read_checkpoint(folder: Path, checkpoint: str | int) -> tuple[int, Arrays]:
    """Its step, and its arrays."""
    steps = checkpoints.saved_steps(folder)
    if checkpoint in steps:
        return int(checkpoint), checkpoints.load(folder, int(checkpoint))
    if checkpoint not in ("latest", "best"):
        raise ConfigError(
            f"checkpoint is {checkpoint!r}, but must be 'latest', 'best' or a step of {steps}"
        )
    if (found := checkpoints.load_latest(folder)) is None:
        raise ConfigError(f"run_dir {folder} has no checkpoint yet; let jaxrl.fit reach one")
    latest, arrays = found
    best = checkpoints.best_step([step for step in steps if step <= latest], arrays)
    is_earlier = checkpoint == "best" and best != latest
    return (best, checkpoints.load(folder, best)) if is_earlier else found
