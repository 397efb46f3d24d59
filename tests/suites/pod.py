"""One of two hosts, each with one device. Run by `test_hosts.py`."""

import hashlib
import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxrl
from jaxrl.runs.process import cluster
from tests.quickly import draw_natively

SIZES = {"num_envs": 2, "rollout_length": 4, "total_steps": 16, "num_devices": 2}
SETTINGS = {
    "a2c": SIZES | {"hidden_sizes": (4,)},
    "sac": SIZES | {"hidden_sizes": (4,), "warm_up_steps": 0, "buffer_size": 16, "batch_size": 2},
}
RUNS = {
    "brax:inverted_pendulum": ("sac", {"episode_length": 3, "backend": "spring"}),
    "playground:PendulumSwingup": ("a2c", {"episode_length": 3}),
    "craftax:Craftax-Classic-Symbolic-v1": ("a2c", {"max_timesteps": 3}),
    "jumanji:Snake-v1": ("a2c", {"time_limit": 3, "num_rows": 4, "num_cols": 4}),
}


def digest(policy):
    weights = np.concatenate([np.ravel(x) for x in jax.tree.leaves(policy)])
    assert np.isfinite(weights).all()
    return hashlib.sha256(weights.tobytes()).hexdigest()


def refusal(folder):
    """Of a task that was built before jaxrl could tell MJX which device is this host's."""
    from mujoco_playground import registry

    env = registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    try:
        jaxrl.fit(jaxrl.a2c.Config(**SETTINGS["a2c"]), folder / "built", env=env)
    except jaxrl.ConfigError as error:
        return str(error)


def main(coordinator, index, folder):
    cluster.join(coordinator, 2, index)
    seen = {"refusal": refusal(folder)}
    for env, (name, options) in RUNS.items():
        config = getattr(jaxrl, name).Config(env=env, env_options=options, **SETTINGS[name])
        result = jaxrl.fit(config, folder / env.partition(":")[0], progress=False)
        seen[env] = {
            "weights": digest(result.policy),
            "episodes": int(np.sum(result.metrics["episodes"])),
        }
    print(json.dumps(seen))


if __name__ == "__main__":
    draw_natively()
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
