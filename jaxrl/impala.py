"""IMPALA: an actor-critic that corrects for old actors with V-trace (Espeholt et al., 2018)."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl import extend, feeds, ops
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.ActorCriticConfig):
    """Settings of IMPALA. `docs/settings.md` describes each."""

    algorithm = "impala"

    num_envs: int = 16
    rollout_length: int = 20
    policy_lag: int = 1
    optimizer: str = "rmsprop"
    optimizer_eps: float = 0.01
    learning_rate: float = 3e-3
    entropy_coef: float = 0.0
    max_grad_norm: float = 40.0
    normalize_returns: bool = True
    rho_clip: float = setting(
        1.0, "Limit on the importance weight of each TD error.", above=0, inf_is_off=True
    )
    c_clip: float = setting(
        1.0, "Limit on the weights that carry errors back in time.", above=0, inf_is_off=True
    )
    vtrace_lambda: float = setting(1.0, "A further decay of those weights.", at_least=0, at_most=1)
    value_coef: float = setting(0.5, "Weight of the value loss.", at_least=0)
    sum_over_envs: bool = setting(
        False, "Sum the loss over environments too, and not only over time."
    )


def loss(
    policy: extend.Policy,
    rollout: feeds.Trajectory,
    rewards: Float[Array, "T B"],
    discounts: Float[Array, "T B"],
    *,
    vtrace: Callable[..., ops.VTrace],
    value_coef: float,
    entropy_coef: float,
    scale: Float[Array, ""],
) -> dict[str, Float[Array, "T B"]]:
    """Each row's loss, with V-trace's advantages A and targets, which carry no gradient:

    scale * (-log_prob * A + value_coef * (target - value)² / 2 - entropy_coef * entropy)
    """
    distribution, values = extend.unroll(policy, rollout, bootstrap=True)
    log_probs, valid = distribution.log_prob(rollout.action), rollout.valid
    log_ratios = ops.masked(log_probs - rollout.extras.log_prob, valid)
    targets, advantages = jax.vmap(vtrace, 1, 1)(rewards, discounts, values, log_ratios, valid)

    policy_loss = ops.policy_gradient_loss(log_probs, advantages, valid)
    value_loss = ops.value_loss(values[:-1], targets, valid)
    entropy = distribution.entropy()
    return {
        "loss": scale * (policy_loss + value_coef * value_loss - entropy_coef * entropy),
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "value": values[:-1],
        "kl": jnp.expm1(log_ratios) - log_ratios,
    }


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """IMPALA takes one step on the loss summed over time, and averaged or summed over envs."""
    actor = extend.actor_critic(config, context)
    descent = extend.descent(config, context, actor)
    vtrace = partial(
        ops.vtrace, rho_clip=config.rho_clip, c_clip=config.c_clip, lambda_=config.vtrace_lambda
    )
    objective = partial(
        loss, vtrace=vtrace, value_coef=config.value_coef, entropy_coef=config.entropy_coef
    )

    def learn(state: extend.State, rollout: feeds.Trajectory, key: PRNGKeyArray) -> tuple:
        state, rewards, discounts = actor.rewards(state, rollout)
        # A step takes the mean over rows. RMSProp's large epsilon makes the scale matter.
        count = ops.sum_devices(rollout.valid.sum(dtype=jnp.float32), context.axis_name)
        scale = count if config.sum_over_envs else count / config.num_envs
        return descent.step(partial(objective, scale=scale), state, rollout, rewards, discounts)

    init = partial(extend.State.init, actor, descent)
    return extend.Algorithm(feeds.Rollouts(config.rollout_length), actor, init, learn)


make_train = extend.register_algorithm(Config, build)
