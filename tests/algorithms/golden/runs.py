"""Short runs whose parameters are pinned.

`python -m tests.algorithms.golden.runs NAME...` records them.
Record one again only for a correction, and state that correction in the commit.
"""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxrl
from jaxrl import extend, ops

FOLDER = Path(__file__).parent / "stored"
ENTRIES_PER_ARRAY = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnConfig(extend.Config):
    algorithm = "golden"

    def loss(self, rollout):
        errors = rollout.rewards + rollout.discounts * rollout.values[1:] - rollout.values[:-1]
        policy_loss = ops.policy_gradient_loss(rollout.log_probs, errors, rollout.valid)
        return {"loss": policy_loss + errors**2}


SHARED = {"num_envs": 4, "rollout_length": 16, "total_steps": 192, "learning_rate": 0.01}
SHARED |= {"hidden_sizes": (8,), "recurrent_size": 8}
SHARED |= {"normalize_observations": False, "normalize_returns": False}
NORMALISED = {"normalize_observations": True, "normalize_returns": True, "clip_rewards": True}
# The settings that the runs were recorded with, where the defaults are others.
RECORDED = {
    "a2c": {"optimizer": "adam", "gae_lambda": 1.0, "entropy_coef": 0.0},
    "ppo": {"num_epochs": 4, "value_clip_range": 0.2, "gae_lambda": 0.95, "entropy_coef": 0.01},
    "reinforce": {"shared_network": True, "standardize_returns": True, "baseline": False},
    "amigo": {"optimizer": "rmsprop", "optimizer_eps": 0.01, "curriculum_threshold": -0.5}
    | {"teacher_learning_rate": 2e-3, "teacher_entropy_coef": 0.05, "network": "maze_cnn"},
}
TEACHING = {"teacher_batch_size": 4, "goal_queue_size": 16, "curriculum_batches": 1}
TEACHING |= {"env_options": {"max_steps_in_episode": 6}}


def _runs():
    runs = {}
    for name in ("a2c", "ppo", "impala", "reinforce", "amigo", "golden"):
        envs = {"compiled": "CartPole-v1", "host": "gymnasium:CartPole-v1"}
        if name == "amigo":
            envs = {"compiled": "grid:KeyCorridorS3R1", "host": "minigrid:KeyCorridorS3R1"}
        for runner, env in envs.items():
            fields = {"algorithm": name, "env": env} | (TEACHING if name == "amigo" else {})
            fields |= {"chunk_length": 4} if name == "reinforce" else {}
            runs[f"{name}-{runner}"] = fields | ({} if name == "amigo" else NORMALISED)
            core = "lstm" if runner == "compiled" else "gru"
            runs[f"{name}-{runner}-recurrent"] = fields | {"recurrent": core}
    breakout = {"algorithm": "ppo", "env": "Breakout-MinAtar", "num_epochs": 2}
    runs["ppo-continuous"] = {"algorithm": "ppo", "env": "Pendulum-v1", "policy_lag": 1}
    runs["ppo-minatar"] = breakout
    runs["ppo-minatar_cnn"] = breakout | {"network": "minatar_cnn", "shared_network": True}
    runs["impala-impala_cnn"] = {"algorithm": "impala", "env": "Breakout-MinAtar"}
    runs["impala-impala_cnn"] |= {"network": "impala_cnn", "shared_network": True}
    runs["reinforce-attention"] = {"algorithm": "reinforce", "env": "Catch-bsuite"}
    runs["reinforce-attention"] |= {"network": "attention", "attention_width": 8}
    runs["reinforce-attention"] |= {"attention_strides": (1,), "optimizer_eps": 1e-2}
    runs["amigo-devices"] = runs["amigo-compiled"] | {"num_devices": 2, "frame_stack": 2}
    runs["amigo-restart"] = runs["amigo-compiled"] | {"restart_episode": True, "inner_goals": True}
    runs["ppo-devices"] = runs["ppo-compiled"] | {"num_devices": 2, "test_env": "same"}
    return {name: SHARED | RECORDED.get(x["algorithm"], {}) | x for name, x in runs.items()}


RUNS = _runs()


# Their first weights are Threefry's.
@mock.patch("jaxrl.networks.modes.light_key", lambda key: key)
def train(name):
    """Evenly spaced entries of each parameter, and the episodes that were played."""
    config = jaxrl.load_config(RUNS[name])._inheriting()
    module = extend if config.algorithm == "golden" else getattr(jaxrl, config.algorithm)
    result = module.make_train(config)(jax.random.key(0))
    arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): np.ravel(x)
        for path, x in jax.tree.leaves_with_path(result.policy.params._replace(reward_unit=None))
    }
    sampled = {path: x[:: -(-x.size // ENTRIES_PER_ARRAY)] for path, x in arrays.items()}
    return sampled | {key: np.asarray(result.metrics[key]) for key in ("episodes", "loss")}


def assert_ends_as_stored(name, tolerance=1e-3):
    # This run's rounding differs by 1.6e-3 between processors.
    found, tolerance = train(name), tolerance * (3 if name == "ppo-host-recurrent" else 1)
    with np.load(FOLDER / f"{name}.npz") as stored:
        assert found.keys() == stored.keys()
        for path, x in found.items():
            np.testing.assert_allclose(x, stored[path], tolerance, tolerance, err_msg=path)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for name in sys.argv[1:]:
        np.savez_compressed(FOLDER / f"{name}.npz", **train(name))
