"""Proximal policy optimisation (Schulman et al., 2017).

Collect a rollout, estimate its advantages once, and then take several epochs of small steps on a
loss that stops paying for a move far from the policy that collected it. To change the algorithm,
copy this file and give `Config.algorithm` another name.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl import extend, feeds, ops
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.MinibatchConfig, extend.ActorCriticConfig):
    """Settings of PPO. `docs/settings.md` describes each."""

    algorithm = "ppo"

    num_epochs: int = 8
    learning_rate: float = 1.5e-3
    normalize_returns: bool = True
    gae_lambda: float = setting(
        0.95, "0 is the one-step TD error, 1 the whole rollout's return.", at_least=0, at_most=1
    )
    clip_range: float = setting(
        0.2, "How far the probability ratio may move from 1.", above=0, inf_is_off=True
    )
    value_clip_range: float = setting(
        float("inf"), "How far a value may move from its old prediction.", above=0, inf_is_off=True
    )
    value_coef: float = setting(0.5, "Weight of the value loss.", at_least=0)
    normalize_advantages: bool = setting(True, "Standardise advantages within each minibatch.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_advantages and self.minibatch_size == 1:
            raise extend.ConfigError(
                "num_minibatches leaves one row per minibatch, whose standardised advantage is "
                "always 0; lower num_minibatches, or set normalize_advantages = false"
            )


def loss(
    policy: extend.Policy,
    batch: feeds.Trajectory,
    advantages: Float[Array, "T B"],
    targets: Float[Array, "T B"],
    *,
    clip_range: float,
    value_clip_range: float,
    value_coef: float,
    entropy_coef: float,
) -> dict[str, Float[Array, "T B"]]:
    """Each row's loss, and the other terms to log. With ratio = exp(log_prob - old_log_prob):

    -min(ratio * A, clip(ratio, 1 ± clip_range) * A) + value_coef * value_loss
    - entropy_coef * entropy
    """
    distribution, values = extend.unroll(policy, batch)
    log_probs, old = distribution.log_prob(batch.action), batch.extras

    policy_loss = ops.clipped_surrogate_loss(
        log_probs, old.log_prob, advantages, clip_range=clip_range
    )
    value_loss = ops.clipped_value_loss(values, old.value, targets, clip_range=value_clip_range)
    entropy = distribution.entropy()

    log_ratios = log_probs - old.log_prob
    ratios = jnp.exp(log_ratios)
    return {
        "loss": policy_loss + value_coef * value_loss - entropy_coef * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "value": old.value,
        "kl": ratios - 1 - log_ratios,  # KL(old || new), unbiased and with no negative terms
        "clip_fraction": jnp.abs(ratios - 1) > clip_range,
    }


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """PPO takes a gradient step on each minibatch of a rollout, epoch by epoch."""
    actor = extend.actor_critic(config, context)
    descent = extend.descent(config, context, actor)
    shuffle = extend.minibatches(config, actor)
    gae = jax.vmap(partial(ops.generalized_advantages, lambda_=config.gae_lambda), 1, 1)
    standardize = jax.vmap(partial(ops.standardize, axis_name=context.axis_name))
    objective = partial(
        loss,
        clip_range=config.clip_range,
        value_clip_range=config.value_clip_range,
        value_coef=config.value_coef,
        entropy_coef=config.entropy_coef,
    )

    def learn(state: extend.State, rollout: feeds.Trajectory, key: PRNGKeyArray) -> tuple:
        state, rewards, discounts = actor.rewards(state, rollout)
        rollout = actor.revalued(state.params, rollout)
        values = actor.values(state.params, rollout)  # T + 1 rows, the last to bootstrap from
        advantages = gae(rewards, discounts, values, rollout.valid)
        targets = values[:-1] + advantages
        explained = ops.explained_variance(
            values[:-1], targets, rollout.valid, axis_name=context.axis_name
        )

        batches, advantages, targets = shuffle(key, rollout, advantages, targets)
        if config.normalize_advantages:
            advantages = standardize(advantages, batches.valid)
        state, metrics = descent.scan(objective, state, batches, advantages, targets)
        return state, metrics | {"explained_variance": explained}

    init = partial(extend.State.init, actor, descent)
    return extend.Algorithm(feeds.Rollouts(config.rollout_length), actor, init, learn)


make_train = extend.register_algorithm(Config, build)
