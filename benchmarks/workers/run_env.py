"""An environment alone, with random actions, resets and whole observations.

The variants are the originals: Farama's maze, and gymnax's own step of MinAtar Seaquest.
"""

import jax
import numpy as np
from common import finish, peak_mib, read_job, timed, variant

from jaxrl.envs.making import make_env

FARAMA_SHARE = 200  # It plays this many times fewer environments.

settings, (seed,) = read_job()
length = settings["total_steps"] // settings["num_envs"]
is_faramas, env = variant() == "farama", make_env(settings["env"], {})
count = max(1, settings["num_envs"] // FARAMA_SHARE) if is_faramas else settings["num_envs"]
actions = np.random.default_rng(seed).integers(env.spec.action.size, size=(length, count))
actions = np.int32(actions)
if variant() == "gymnax":
    from jaxrl.envs.gymnax import seaquest

    seaquest.step_env = env.env.step_env

if is_faramas:
    pool = make_env(f"mini{settings['env']}", {}).open(list(range(count)))
    pool.reset()
    resets, seconds = timed(lambda: sum(int(pool.step(row).first.sum()) for row in actions))
else:
    keys = jax.random.split(jax.random.key(seed), (length, count))

    @jax.jit
    def play(actions: jax.Array, keys: jax.Array) -> jax.Array:
        def step(loop: tuple, row: tuple) -> tuple:
            state, timestep = env.step(loop[0], loop[1].last, *row)
            return (state, timestep), (timestep.first.sum(), timestep.observation)

        return jax.lax.scan(step, env.reset(keys[0]), (actions, keys))[1]

    program = play.lower(actions, keys).compile()
    (firsts, _), seconds = timed(lambda: jax.block_until_ready(program(actions, keys)))
    resets = int(firsts.sum())
finish(
    ["jaxrl", "jax", "minigrid" if is_faramas else "gymnax"],
    steps_per_second=(actions.size - resets) / seconds,
    peak_mib=peak_mib(),
)
