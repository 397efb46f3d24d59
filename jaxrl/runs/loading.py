"""Getting a policy back from a run folder."""

import os
from typing import Any

import jax

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Parts
from jaxrl.networks.policy import Policy
from jaxrl.runs import checkpoints
from jaxrl.runs.folder import as_folder, read_run


def load_policy(run_dir: str | os.PathLike[str], *, network: Any = None) -> Policy:
    """The policy of a run's latest checkpoint.

    A run folder holds no code, so a run that trained your own `network` needs it passed again.
    """
    folder = as_folder(run_dir)
    config, record = read_run(folder)
    if "network" in record.own and network is None:
        raise ConfigError(
            f"{folder} trained your own network; pass it again, as load_policy(..., network=...)"
        )
    arrays = checkpoints.load_latest(folder)
    if arrays is None:
        raise ConfigError(f"run_dir {folder} has no checkpoint yet; let jaxrl.fit reach one")
    algorithm = config._build(Parts(spec=record.spec, network=network))
    like = jax.eval_shape(lambda: algorithm.init(jax.random.key(0)).params)
    return algorithm.policy(checkpoints.unflatten(arrays, like, "state.learner.params"))
