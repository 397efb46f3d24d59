"""jaxrl, by its public interface and tuned as the command line tunes it."""

import jax
import numpy as np
from common import EPISODES, finish, learning_steps, peak_mib, read_job, timed, variant

import jaxrl
from jaxrl.envs.gymnax.importing import import_gymnax
from jaxrl.envs.prefixes import suite_named

settings, seeds = read_job(assumed={})
config = jaxrl.load_config(settings)
jaxrl.tune_cpu(config, num_runs=len(seeds))
prefix, colon, _ = config.env.partition(":")
suite_named(prefix) if colon else import_gymnax()  # No library's imports are timed.
keys = jax.vmap(jax.random.key)(np.array(seeds))
argument = keys if len(seeds) > 1 else keys[0]


def build() -> jax.stages.Compiled:
    train = getattr(jaxrl, config.algorithm).make_train(config)
    return jax.jit(jaxrl.map_runs(train) if len(seeds) > 1 else train).lower(argument).compile()


def score(policy: jaxrl.Policy) -> jax.Array:
    options = {"num_episodes": EPISODES, "env_options": config.env_options}
    return jaxrl.evaluate(policy, config.env, jax.random.key(2**31), **options).returns.mean()


program, compile_seconds = timed(build)
if variant() == "warm":  # A GPU loads its libraries' kernels on their first use.
    jax.block_until_ready(program(argument))
result, seconds = timed(lambda: jax.block_until_ready(program(argument)))
# jaxrl spends a row on each reset and the peers do not, so those rows are not counted.
steps = learning_steps(settings) * len(seeds) - int(result.metrics["episodes"].sum())
finish(
    ["jaxrl", "jax", "flax", "optax", "gymnax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=compile_seconds,
    steps_per_second=steps / seconds,
    peak_mib=peak_mib(),
    returns=np.ravel((jax.vmap(score) if len(seeds) > 1 else score)(result.policy)).tolist(),
)
