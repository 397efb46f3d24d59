"""Rejax's PPO, under jit and vmap as its documentation shows, with its evaluations turned off."""

from typing import Any

import jax
import numpy as np
import optax
import rejax
from common import EPISODES, finish, peak_mib, read_job, timed
from rejax.evaluate import evaluate

settings, seeds = read_job()
keys = jax.vmap(jax.random.PRNGKey)(np.array(seeds))
argument = keys if len(seeds) > 1 else keys[0]
each = jax.vmap if len(seeds) > 1 else lambda function: function


def build() -> tuple[rejax.PPO, jax.stages.Compiled]:
    updates = settings["total_steps"] // (settings["num_envs"] * settings["rollout_length"])
    gradient_steps = updates * settings["num_epochs"] * settings["num_minibatches"]
    algorithm = rejax.PPO.create(
        env=settings["env"],
        agent_kwargs={
            "hidden_layer_sizes": settings["hidden_sizes"],
            "activation": settings["activation"],
        },
        total_timesteps=settings["total_steps"],
        eval_freq=settings["total_steps"],
        skip_initial_evaluation=True,
        num_envs=settings["num_envs"],
        num_steps=settings["rollout_length"],
        num_epochs=settings["num_epochs"],
        num_minibatches=settings["num_minibatches"],
        learning_rate=optax.linear_schedule(settings["learning_rate"], 0, gradient_steps),
        max_grad_norm=settings["max_grad_norm"],
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
        clip_eps=settings["clip_range"],
        vf_coef=settings["value_coef"],
        ent_coef=settings["entropy_coef"],
    ).replace(eval_callback=lambda *_: ())
    return algorithm, jax.jit(each(algorithm.train)).lower(argument).compile()


def score(state: Any) -> jax.Array:
    env, params, key = algorithm.env, algorithm.env_params, jax.random.PRNGKey(2**31)
    _, returns = evaluate(algorithm.make_act(state), key, env, params, EPISODES)
    return returns.mean()


(algorithm, program), compile_seconds = timed(build)
(state, _), seconds = timed(lambda: jax.block_until_ready(program(argument)))
finish(
    ["rejax", "jax", "flax", "optax", "gymnax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=compile_seconds,
    steps_per_second=settings["total_steps"] * len(seeds) / seconds,
    peak_mib=peak_mib(),
    returns=np.ravel(each(score)(state)).tolist(),
)
