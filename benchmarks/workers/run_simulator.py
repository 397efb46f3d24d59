"""jaxrl beside a suite's bare simulator under random actions, taking turns in one process.

The bare loop puts an environment's first state back when it ends, as Brax's wrapper does. For each
of those ends it is then charged one environment's share of resetting a whole batch.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from common import finish, peak_mib, read_job, timed

import jaxrl
from jaxrl.envs.making import make_env
from jaxrl.ops.kernels.sparse import replace_rows

TURNS = 3

settings, (seed,) = read_job(assumed={})
config = jaxrl.load_config(settings)
jaxrl.tune_cpu(config)
adapter = make_env(config.env, config.env_options)._one
env, suite, count = adapter.env, config.env.partition(":")[0], config.num_envs


def reset(key: jax.Array) -> Any:
    if suite == "craftax":
        return env.reset(key, adapter.params)
    return env.reset(key) if suite == "jumanji" else (env.reset(key),)


def step(now: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    if suite == "craftax":
        action = jax.random.randint(key, (), 0, env.num_actions)
        observation, state, _, done, _ = env.step(key, now[1], action, adapter.params)
        return (observation, state), done
    if suite == "jumanji":
        allowed = jnp.where(now[1].observation.action_mask, 0.0, -1e9)
        state, timestep = env.step(now[0], jax.random.categorical(key, allowed))
        return (state, timestep), timestep.last()
    state = env.step(now[0], jax.random.uniform(key, (env.action_size,), minval=-1))
    return (state,), state.done > 0


def play(first: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    def one(now: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        after, done = jax.vmap(step)(now, jax.random.split(key, count))
        # Warp shares some arrays among a batch, and the control suite never ends an episode.
        ends = suite != "playground"
        return replace_rows(done, after, lambda: first) if ends else after, done.sum()

    last, ends = jax.lax.scan(one, first, jax.random.split(key, config.total_steps // count))
    return last, ends.sum()


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    program = jax.jit(function).lower(*arguments).compile()
    return lambda: jax.block_until_ready(program(*arguments))


key = jax.random.PRNGKey(seed)
train, compile_seconds = timed(lambda: compiled(jaxrl.ppo.make_train(config), jax.random.key(seed)))
resets = compiled(jax.vmap(reset), jax.random.split(key, count))
bare = compiled(play, resets(), key)
train(), bare()  # A GPU loads its libraries' kernels on their first use.

ours = theirs = 0.0
for _ in range(TURNS):
    result, seconds = timed(train)
    ours += seconds
    (_, ends), seconds = timed(bare)
    theirs += seconds + int(ends) * timed(resets)[1] / count
# jaxrl spends a row on each reset, so those rows are not counted.
steps = config.total_steps - int(result.metrics["episodes"].sum())
finish(
    ["jaxrl", "jax", suite],
    device=jax.devices()[0].device_kind,
    compile_seconds=compile_seconds,
    steps_per_second=TURNS * steps / ours,
    peak_mib=peak_mib(),
    rivals={"bare simulator": TURNS * config.total_steps / theirs},
)
