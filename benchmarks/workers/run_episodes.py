"""REINFORCE on real frames, acting and learning, with every episode as long as the cap."""

import math
import time
from typing import Any

import jax
import numpy as np
from common import finish, peak_mib, read_job

import jaxrl
from jaxrl.core.records import TimeStep
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.making import make_env


class Endless(HostEnv):
    """A game that starts again unnoticed. The very first is short, and takes the compiling."""

    def __init__(self, env: HostEnv) -> None:
        self.env, self.spec, self.starts = env, env.spec, []

    def open(self, seeds: list[int]) -> Any:
        def clocked_reseed(seeds: list[int]) -> None:
            self.starts.append(time.perf_counter())
            reseed(seeds)
            self.steps = 0

        def endless_step(action: np.ndarray) -> TimeStep:
            self.steps += 1
            ends = np.full(len(action), len(self.starts) == 1 and self.steps > config.chunk_length)
            no = np.zeros_like(ends)
            return step(action)._replace(first=no, terminated=ends, truncated=no)

        pool = self.env.open(seeds)
        reseed, pool.reseed, step, pool.step = pool.reseed, clocked_reseed, pool.step, endless_step
        return pool


settings, (seed,) = read_job(assumed={})
count = math.ceil(settings["total_steps"] / settings["rollout_length"])
config = jaxrl.load_config(
    settings,
    total_steps=2**31,
    total_episodes=(1 + count) * settings["num_envs"],
    num_logs=1 + count,
    stop_at_return=np.inf,
)
jaxrl.tune_cpu(config)
env = Endless(make_env(config.env, config.env_options))
result = jax.block_until_ready(jaxrl.reinforce.make_train(config, env=env)(jax.random.key(seed)))
seconds = time.perf_counter() - env.starts[1]
finish(
    ["jaxrl", "jax", "flax", "optax", "envpool"],
    device=jax.devices()[0].device_kind,
    steps_per_second=count * config.steps_per_update / seconds,
    peak_mib=peak_mib(),
    phases={name: float(x[1:].sum()) for name, x in result.metrics.items() if "time/" in name},
)
