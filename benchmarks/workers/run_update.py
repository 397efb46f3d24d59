"""jaxrl's PPO update with a CNN, on random frames that are on the device already."""

import jax
import jax.numpy as jnp
from common import finish, frames_and_actions, peak_mib, read_job, timed

import jaxrl
from jaxrl.core.records import Context
from jaxrl.core.spaces import Box, Discrete, Spec
from jaxrl.training.runners.base import Envs
from jaxrl.training.runners.host.runner import HostRunner
from jaxrl.training.runners.playing import StandIn

settings, (seed,) = read_job(assumed={"shared_network": True, "compute_dtype": "float32"})
config = jaxrl.load_config(settings)
jaxrl.tune_cpu(config)
shape, num_actions = frames_and_actions(settings)
spec, key = Spec(Box(shape, "uint8"), Discrete(num_actions)), jax.random.key(seed)
runner = HostRunner(config, Envs(StandIn(spec)), Context(spec))
algorithm = runner.algorithm


@jax.jit
def start() -> tuple:
    state = runner.init(key)
    rollout = jax.tree.map(jnp.zeros_like, runner.shapes(config.num_envs).trajectory)
    frames = jax.random.bits(key, rollout.observation.shape, jnp.uint8)
    rewards = jax.random.normal(key, rollout.reward.shape)
    rows = {"observation": frames, "reward": rewards, "valid": ~rollout.valid}
    return state.learner, rollout._replace(**rows)


def learn(count: int) -> None:
    latest = state
    for _ in range(count):
        latest, _ = program(latest, rollout, key)
    jax.block_until_ready(latest)


state, rollout = start()
lowered = jax.jit(algorithm.learn).lower
program, compile_seconds = timed(lambda: lowered(state, rollout, key).compile())
learn(1)
_, seconds = timed(lambda: learn(config.num_updates))
finish(
    ["jaxrl", "jax", "flax", "optax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=compile_seconds,
    steps_per_second=config.last_step / seconds,
    peak_mib=peak_mib(),
)
