"""Scoring the policy of a run folder as a sweep scores its members."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl.core.config.files import refuse_imports
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import UserObjects
from jaxrl.runs.loading import load_policy
from jaxrl.runs.store.folder import read_run
from jaxrl.training import evaluation
from jaxrl.training.caching import compilation_cached

Envs = dict[str, tuple[Any, Mapping[str, Any]]]  # with their options, by their metrics' prefix


def envs_of(config: RunConfig, own_env: Any = None) -> Envs:
    env = config.env if own_env is None else own_env
    envs: Envs = {"": (env, config.env_options)}
    if test := config.test_env:
        envs["test/"] = (env if test == "same" else test, config.test_env_options)
    return envs


def score_checkpoint(folder: Path, step: int, split: str, own: UserObjects) -> dict[str, float]:
    """The means of 100 episodes, by name. `split` is "test/" for the test environment."""
    config, _ = read_run(folder)
    if split not in (envs := envs_of(config, own.env)):
        raise ConfigError(f"{folder} has no test_env to be scored on; leave that run out")
    env, options = envs[split]
    if env is not own.env:
        refuse_imports(folder, [env], "pass that name to jaxrl.table as env=")
    with compilation_cached():
        policy = load_policy(folder, network=own.network, checkpoint=step)
        key = evaluation.scoring_key(config.seed)
        scores = evaluation.evaluate(
            policy, env, key, env_options=options, log_info=config.log_info
        )
    return {split + name: float(x) for name, x in evaluation.means_of(scores).items()}
