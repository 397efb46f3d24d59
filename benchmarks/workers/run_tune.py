"""A search by `jaxrl.tune`, or by Optuna over `jaxrl.fit`. Compiling is timed too."""

import tempfile
from typing import Any

import searching
from common import read_job, variant

import jaxrl
from jaxrl.envs.gymnax.importing import import_gymnax

settings, (seed,) = read_job()
config = jaxrl.load_config(settings, seed=seed, num_logs=searching.ROUNDS)
jaxrl.tune_cpu(config, num_runs=1 if variant() == "fit" else searching.TRIALS)
import_gymnax()  # No library's imports are timed.
tune, options = jaxrl.tune, {"eval_episodes": searching.EPISODES, "progress": False}


def by_fit(rate: float, goes_on: Any) -> None:
    def watch(row: dict[str, float], run: jaxrl.RunView) -> None:
        if "eval/episode_return" in row and not goes_on(row["eval/episode_return"]):
            run.stop()

    own, every = jaxrl.load_config(config, learning_rate=rate), searching.steps_per_round(settings)
    with tempfile.TemporaryDirectory() as folder:
        jaxrl.fit(own, folder, eval_every_steps=every, callback=watch, **options)


def search() -> list[Any]:
    if variant() == "fit":
        return searching.optimize(by_fit, seed)
    ranges = {"learning_rate": f"log({searching.LOW}, {searching.HIGH})"}
    sizes = {"trials": searching.TRIALS, "rounds": searching.ROUNDS, "seeds": 1, "final_seeds": 0}
    with tempfile.TemporaryDirectory() as folder:
        found = tune(
            config, folder, ranges, **sizes, **searching.sampler_and_pruner(seed), **options
        )
    return [(x.score, x.rounds) for x in found.trials]


searching.report(["jaxrl", "jax"], search, settings)
