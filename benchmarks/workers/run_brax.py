"""Brax's own PPO, which is also MuJoCo Playground's trainer, with its evaluation off."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax import envs
from brax.training import acting
from brax.training.agents.ppo import networks, train
from common import EPISODES, finish, peak_mib, read_job

EPOCHS = 5  # The first includes compiling.

assumed = {"squash_actions": True, "anneal_learning_rate": False, "value_clip_range": math.inf}
settings, (seed,) = read_job(assumed | {"normalize_returns": False, "shared_network": False})
suite, _, name = settings["env"].partition(":")
repeat = settings["env_options"].get("action_repeat", 1)
if suite == "playground":
    from mujoco_playground import registry, wrapper
# JAX has dropped this, and Brax still calls it.
jax.device_put_replicated = lambda tree, devices: jax.tree.map(
    lambda x: jnp.stack([x] * len(devices)), tree
)

times = [time.perf_counter()]
if suite == "brax":
    env, wrap = envs.get_environment(name), envs.training.wrap
else:
    impl = settings["env_options"].get("impl", "jax")
    env, wrap = registry.load(name, None, {"impl": impl}), wrapper.wrap_for_brax_training


def note_time(step: int, *_: Any) -> None:
    if step:
        times.append(time.perf_counter())


make_policy, weights, _ = train.train(
    env,
    num_timesteps=settings["total_steps"] * repeat,
    max_devices_per_host=1,
    wrap_env_fn=wrap,
    episode_length=1000,
    action_repeat=repeat,
    reward_scaling=settings["env_options"].get("reward_scale", 1.0),
    num_envs=settings["num_envs"],
    unroll_length=settings["rollout_length"],
    batch_size=settings["num_envs"] // settings["num_minibatches"],
    num_minibatches=settings["num_minibatches"],
    num_updates_per_batch=settings["num_epochs"],
    learning_rate=settings["learning_rate"],
    entropy_cost=settings["entropy_coef"],
    discounting=settings["gamma"],
    gae_lambda=settings["gae_lambda"],
    clipping_epsilon=settings["clip_range"],
    vf_loss_coefficient=settings["value_coef"],
    max_grad_norm=settings["max_grad_norm"] if settings["max_grad_norm"] < math.inf else None,
    normalize_observations=settings["normalize_observations"],
    network_factory=functools.partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=settings["hidden_sizes"],
        value_hidden_layer_sizes=settings["critic_sizes"] or settings["hidden_sizes"],
        activation=getattr(jax.nn, settings["activation"]),
    ),
    seed=seed,
    num_evals=EPOCHS + 1,
    run_evals=False,
    policy_params_fn=note_time,
)
first, *later = np.diff(times)
per_update = settings["num_envs"] * settings["rollout_length"]
per_epoch = math.ceil(settings["total_steps"] / EPOCHS / per_update) * per_update
peak = peak_mib()

played = wrap(env, episode_length=1000, action_repeat=repeat)
evaluator = acting.Evaluator(played, make_policy, EPISODES, 1000, repeat, jax.random.PRNGKey(2**31))
finish(
    ["brax", suite, "jax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=first - np.median(later),
    steps_per_second=per_epoch / np.median(later),
    peak_mib=peak,
    returns=[float(evaluator.run_evaluation(weights, {})["eval/episode_reward"])],
)
