"""PQN: Q(λ) on fresh rollouts of many environments (Gallici et al., 2025).

It has no replay buffer and no target network. LayerNorm keeps the values stable instead.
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
class Config(
    extend.MinibatchConfig,
    extend.EpsilonConfig,
    extend.RewardConfig,
    extend.OptimizerConfig,
    extend.NetworkConfig,
):
    """Settings of PQN. `docs/settings.md` describes each."""

    algorithm = "pqn"

    num_envs: int = 32
    rollout_length: int = 16
    num_minibatches: int = 8
    activation: str = "normed_relu"
    optimizer: str = "radam"
    optimizer_eps: float = 1e-8
    learning_rate: float = 3e-3
    max_grad_norm: float = 10.0
    normalize_returns: bool = True
    q_lambda: float = setting(
        0.8, "0 is one-step Q-learning, 1 the whole rollout's return.", at_least=0, at_most=1
    )
    reward_scale: float = setting(4.0, "A factor on the rewards that are learned from.", above=0)
    sum_values: bool = setting(
        False,
        "Learn the sum of the values of a policy's agents from their joint reward (VDN).",
        applies={"share_policy": [True]},
        roles=extend.Role.OF_AGENTS,
    )


def loss(
    policy: extend.Policy, batch: feeds.Trajectory, targets: Float[Array, "T B"], team: int = 1
) -> dict[str, Float[Array, "T B"]]:
    """Each row's loss: (Q(observation, action) - target)² / 2."""
    values = extend.unroll(policy, batch).distribution.value_of(batch.action)  # type: ignore[union-attr]
    values = _team_mean(ops.masked(values, batch.valid), team) if team > 1 else values
    return {"loss": ops.value_loss(values, targets), "value": values}


def _team_mean(x: Array, size: int) -> Array:
    """In each agent's column. As a mean, a team's value keeps the units of `episode_return`."""
    return x.reshape(len(x), -1, size).mean(-1, jnp.float32).repeat(size, -1)


def _of_teams(
    rollout: feeds.Trajectory, rewards: Array, values: Array, gamma: float, size: int
) -> tuple[Array, ...]:
    """A team goes on for as long as any of its agents has a future."""
    playing = jnp.concatenate([rollout.valid, ~rollout.next_timestep.last[None]])
    counts = playing | jnp.pad(rollout.valid & ~rollout.terminated, ((1, 0), (0, 0)))
    each = (rewards, counts[1:], ops.masked(values, counts), rollout.valid)
    rewards, goes_on, values, valid = (_team_mean(x, size) for x in each)
    return rewards, gamma * (goes_on > 0), values, valid > 0


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """PQN fixes its targets once for each rollout. With V = max Q, they are

    G[t] = reward[t] + discount[t] * (q_lambda * G[t+1] + (1 - q_lambda) * V[t+1])

    with V alone after the last row and after a time limit. A random action does not cut the trace.
    """
    actor, team = extend.q_actor(config, context), context.team_size if config.sum_values else 1
    descent = extend.descent(config, context, actor, together=team)
    shuffle = extend.minibatches(config, actor, together=team)
    returns = jax.vmap(partial(ops.lambda_returns, lambda_=config.q_lambda), 1, 1)

    def init(key: PRNGKeyArray) -> extend.State:
        state = extend.State.init(actor, descent, key)  # `reward_scale` alone needs a unit too.
        return state._replace(params=state.params._replace(reward_unit=jnp.float32(0)))

    def learn(state: extend.State, rollout: feeds.Trajectory, key: PRNGKeyArray) -> tuple:
        state, rewards, discounts = actor.rewards(state, rollout, config.reward_scale)
        values = actor.values(state.params, rollout)
        rows: tuple = rewards, discounts, values, rollout.valid
        if team > 1:
            rows = _of_teams(rollout, rewards, values, config.gamma, team)
        targets = returns(*rows)
        return descent.scan(partial(loss, team=team), state, *shuffle(key, rollout, targets))

    return extend.Algorithm(feeds.Rollouts(config.rollout_length), actor, init, learn)


make_train = extend.register_algorithm(Config, build)
