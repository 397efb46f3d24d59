"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

import dataclasses
from functools import partial

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl import extend, feeds, ops
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.ActorCriticConfig):
    """Settings of A2C. `docs/settings.md` describes each."""

    algorithm = "a2c"

    num_envs: int = 8
    rollout_length: int = 16
    optimizer: str = "rmsprop"
    learning_rate: float = 2e-3
    entropy_coef: float = 0.0
    normalize_returns: bool = True
    gae_lambda: float = setting(
        1.0, "0 is the one-step TD error, 1 the whole rollout's return.", at_least=0, at_most=1
    )
    policy_coef: float = setting(1.0, "Weight of the policy loss.", at_least=0)
    value_coef: float = setting(0.5, "Weight of the value loss.", at_least=0)


def loss(
    policy: extend.Policy,
    rollout: feeds.Trajectory,
    rewards: Float[Array, "T B"],
    discounts: Float[Array, "T B"],
    *,
    gae_lambda: float,
    policy_coef: float,
    value_coef: float,
    entropy_coef: float,
) -> dict[str, Float[Array, "T B"]]:
    """Each row's loss, with advantages A from GAE that carry no gradient in the first term:

    policy_coef * -log_prob * A + value_coef * A² - entropy_coef * entropy
    """
    distribution, values = extend.unroll(policy, rollout, bootstrap=True)
    gae = jax.vmap(partial(ops.generalized_advantages, lambda_=gae_lambda), 1, 1)
    advantages = gae(rewards, discounts, values, rollout.valid)
    log_probs, values = distribution.log_prob(rollout.action), values[:-1]

    policy_loss = ops.policy_gradient_loss(log_probs, advantages, rollout.valid)
    # A2C's published coefficients weigh the whole squared error, not half of it.
    value_loss = 2 * ops.value_loss(values, values + advantages, rollout.valid)
    entropy = distribution.entropy()
    return {
        "loss": policy_coef * policy_loss + value_coef * value_loss - entropy_coef * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "value": values,
    }


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """A2C takes one gradient step on each whole rollout."""
    actor = extend.actor_critic(config, context)
    descent = extend.descent(config, context, actor)
    objective = partial(
        loss,
        gae_lambda=config.gae_lambda,
        policy_coef=config.policy_coef,
        value_coef=config.value_coef,
        entropy_coef=config.entropy_coef,
    )

    def learn(state: extend.State, rollout: feeds.Trajectory, key: PRNGKeyArray) -> tuple:
        state, rewards, discounts = actor.rewards(state, rollout)
        return descent.step(objective, state, rollout, rewards, discounts)

    init = partial(extend.State.init, actor, descent)
    return extend.Algorithm(feeds.Rollouts(config.rollout_length), actor, init, learn)


make_train = extend.register_algorithm(Config, build)
