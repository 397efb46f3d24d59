"""Stable-Baselines3's algorithms, or SBX's, with jaxrl's settings."""

from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike


def build(
    settings: dict[str, Any], seed: int, policy: str, env: Any, network: dict[str, Any]
) -> Any:
    is_adam = settings["optimizer"] == "adam"
    optimizer = {"optimizer_kwargs": {"eps": settings["optimizer_eps"]}} if is_adam else {}
    if not is_adam and settings["rmsprop_form"] == "tensorflow":
        optimizer = {"optimizer_class": RMSpropTFLike}
        optimizer["optimizer_kwargs"] = {"eps": settings["optimizer_eps"]}
    shared = {
        "policy": policy,
        "env": env,
        "seed": seed,
        "device": "cpu",
        "n_steps": settings["rollout_length"],
        "learning_rate": _rate(settings),
        "max_grad_norm": settings["max_grad_norm"],
        "gamma": settings["gamma"],
        "gae_lambda": settings["gae_lambda"],
        "ent_coef": settings["entropy_coef"],
        "policy_kwargs": network | optimizer,
    }
    if settings["algorithm"] == "a2c":
        return stable_baselines3.A2C(
            **shared,
            vf_coef=settings["value_coef"],
            use_rms_prop=not is_adam,
            rms_prop_eps=settings["optimizer_eps"],
        )
    return stable_baselines3.PPO(
        **shared,
        n_epochs=settings["num_epochs"],
        batch_size=settings["num_envs"] * settings["rollout_length"] // settings["num_minibatches"],
        clip_range=settings["clip_range"],
        clip_range_vf=settings["value_clip_range"],
        vf_coef=settings["value_coef"] / 2,  # It weighs the whole squared error.
    )


def build_replay(
    library: Any,
    settings: dict[str, Any],
    seed: int,
    env: Any,
    network: dict[str, Any],
    policy: str = "MlpPolicy",
    **more: Any,
) -> Any:
    """`library` is `stable_baselines3` or `sbx`."""
    name, own = settings["algorithm"], {}
    if name == "dqn":
        steps_per_batch = (
            settings["num_envs"] * settings["rollout_length"] // settings["num_batches"]
        )
        own = {
            "target_update_interval": settings["target_period"] * steps_per_batch,
            "exploration_fraction": settings["exploration_share"],
            "exploration_final_eps": settings["final_epsilon"],
            "max_grad_norm": settings["max_grad_norm"],
        }
    if name == "td3":
        zeros = np.zeros(env.action_space.shape)
        own = {
            "action_noise": NormalActionNoise(zeros, zeros + settings["exploration_noise"]),
            "policy_delay": settings["policy_delay"],
        }
    return getattr(library, name.upper())(
        policy,
        env,
        seed=seed,
        device="cpu",
        learning_rate=_rate(settings),
        learning_starts=settings["warm_up_steps"],
        train_freq=settings["rollout_length"],
        gradient_steps=settings["num_batches"],
        n_steps=settings["n_step"],
        policy_kwargs=network,
        **{x: settings[x] for x in ("buffer_size", "batch_size", "gamma", "tau") if x in settings},
        **own,
        **more,
    )


def make_env(name: str) -> gymnasium.Env:
    """The Gymnasium or MinAtar original of an environment."""
    if not name.endswith("-MinAtar"):
        return gymnasium.make(name.rpartition(":")[2])
    from minatar.gym import BaseEnv

    # gymnax's port has no sticky actions, and stops at 1,000 steps.
    game = name.removesuffix("-MinAtar").lower()
    env = BaseEnv(game, use_minimal_action_set=True, sticky_action_prob=0.0)
    return gymnasium.wrappers.TimeLimit(env, 1000)


def _rate(settings: dict[str, Any]) -> Any:
    rate = settings["learning_rate"]
    return (lambda remaining: rate * remaining) if settings["anneal_learning_rate"] else rate
