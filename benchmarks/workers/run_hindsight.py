"""jaxrl with hindsight, until its greedy policy reaches its goals often enough."""

import runpy
from pathlib import Path

import jax
import solving
from solving import seed, settings

import jaxrl

PACKAGES = ["jaxrl", "jax", "flax", "optax"]

own = {name: x for name, x in settings.items() if name not in solving.OWN}
config = jaxrl.load_config(own, seed=seed, num_logs=own["total_steps"] // settings["every"])
jaxrl.tune_cpu(config)
example = Path(__file__).parents[2] / "examples/reach_a_goal.py"
bits = runpy.run_path(str(example))["Bits"]() if config.algorithm == "dqn" else None


def watch(row: dict[str, float], run: jaxrl.RunView) -> None:
    def evaluate() -> float:
        options = {"num_episodes": solving.GOALS, "greedy": True, "log_info": ["success"]}
        key = jax.random.key(2**31 + int(row["step"]))
        played = jaxrl.evaluate(run.policy, bits or config.env, key, **options)
        return float(played.info["success"].sum()) / solving.GOALS  # In float32, 45 / 50 < 0.9.

    solving.judge(int(row["step"]), evaluate, PACKAGES)


jaxrl.fit(config, settings["folder"], env=bits, callback=watch, progress=False)
solving.end(PACKAGES)
