"""jaxrl's host runner, timed by a clock inside the environment from the third rollout on."""

import time
from typing import Any

import flax.linen as nn
import gymnasium
import jax
import numpy as np
from common import WARM_UP, finish, peak_mib, read_job, variant

import jaxrl
from jaxrl.core.records import HostEnv
from jaxrl.envs import make_env

WAIT_SECONDS = 0.005


class Tiny(nn.Module):
    """Sixteen features of a 7x7 grid of pixels."""

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        return nn.tanh(nn.Dense(16)(frames[:, :, ::12, ::12].reshape(len(frames), -1) / 255))


class Waiting(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


class Clocked(HostEnv):
    def __init__(self, env: HostEnv) -> None:
        self.env, self.spec, self.times = env, env.spec, []

    def open(self, seeds: list[int]) -> Any:
        pool = self.env.open(seeds)
        step = pool.step
        pool.step = lambda action: (self.times.append(time.perf_counter()), step(action))[1]
        return pool


settings, (seed,) = read_job(assumed={})
config = jaxrl.load_config(settings)
if variant() == "waiting":
    config = jaxrl.load_config(config, env=f"gymnasium:{config.env}")
# One more rollout, whose first step stops the clock.
updates = WARM_UP + config.num_updates + 1
config = jaxrl.load_config(config, total_steps=updates * config.steps_per_update, num_logs=updates)
jaxrl.tune_cpu(config)
source = config.env
if variant() == "waiting":
    source = lambda: Waiting(gymnasium.make(settings["env"]))  # noqa: E731
env = Clocked(make_env(source, config.env_options))
network = Tiny() if variant() == "tiny" else None
train = getattr(jaxrl, config.algorithm).make_train(config, env=env, network=network)
metrics = jax.device_get(train(jax.random.key(seed)).metrics)

starts, measured = env.times[:: config.rollout_length], slice(WARM_UP, -1)
phases = {name: float(x[measured].sum()) for name, x in metrics.items() if "time/" in name}
seconds = phases["time/learn"] if variant() == "learn" else starts[-1] - starts[WARM_UP]
finish(
    ["jaxrl", "jax", "flax", "optax", "gymnasium"] + ["envpool"] * ("envpool:" in config.env),
    device=jax.devices()[0].device_kind,
    steps_per_second=(settings["total_steps"] - int(np.sum(metrics["episodes"][measured])))
    / seconds,
    peak_mib=peak_mib(),
    seconds=seconds,
    phases=phases,
)
