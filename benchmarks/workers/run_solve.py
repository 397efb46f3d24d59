"""jaxrl's preset under `fit`, as `jaxrl train` runs it, until its policy reaches a score."""

import jax
import solving
from solving import seed, settings

import jaxrl

PACKAGES = ["jaxrl", "jax", "flax", "optax", "gymnax"]

config = jaxrl.load_config(settings["preset"], seed=seed)
config = jaxrl.load_config(config, num_logs=config.total_steps // settings["every"])
jaxrl.tune_cpu(config)


def watch(row: dict[str, float], run: jaxrl.RunView) -> None:
    def evaluate() -> float:
        key = jax.random.key(2**31 + int(row["step"]))
        played = jaxrl.evaluate(run.policy, config.env, key, num_episodes=solving.EPISODES)
        return played.returns.mean()

    solving.judge(int(row["step"]), evaluate, PACKAGES)


jaxrl.fit(config, settings["folder"], callback=watch, progress=False)
solving.end(PACKAGES)
