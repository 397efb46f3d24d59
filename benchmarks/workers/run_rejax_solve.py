"""Rejax at its published settings, as one compiled piece that is called until it scores."""

from typing import Any

import jax
import rejax
import solving
from rejax.evaluate import evaluate
from solving import seed, settings

PACKAGES = ["rejax", "jax", "flax", "optax", "gymnax"]

own, every = dict(settings["published"]), settings["every"]
kind, total = rejax.get_algo(own.pop("algorithm")), own.pop("total_timesteps")
piece = {"total_timesteps": every, "eval_freq": every, "skip_initial_evaluation": True}
algorithm = kind.create(env=settings["env"], **own, **piece).replace(eval_callback=lambda *_: ())


@jax.jit
def score(state: Any) -> jax.Array:
    env, params = algorithm.env, algorithm.env_params
    return evaluate(algorithm.make_act(state), state.rng, env, params, solving.EPISODES)[1].mean()


state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(seed))
# Compiled by hand, because the first piece turns the state's Python numbers into arrays.
advance = jax.jit(lambda state: algorithm.train(train_state=state)[0]).lower(state).compile()
while state.global_step < total:
    state = jax.block_until_ready(advance(state))
    solving.judge(int(state.global_step), lambda: score(state), PACKAGES)  # noqa: B023
solving.end(PACKAGES)
