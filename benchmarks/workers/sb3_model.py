"""Stable-Baselines3's A2C or PPO with jaxrl's settings."""

from typing import Any

import stable_baselines3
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
        "learning_rate": lambda remaining: settings["learning_rate"] * remaining,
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
