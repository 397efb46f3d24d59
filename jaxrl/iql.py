"""Implicit Q-learning, which values only the actions in its dataset (Kostrikov et al., 2022)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl import extend, feeds, ops
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]

_MOST_WEIGHT = 100.0
_UNUSED: dict = {"applies": {"algorithm": []}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.OfflineConfig, extend.CriticConfig):
    """Settings of IQL. `docs/settings.md` describes each."""

    algorithm = "iql"

    normalize_rewards: bool = True
    anneal_learning_rate: bool = True
    num_atoms: int = setting(1, "It stays 1, as IQL has plain values.", choices=[1])
    policy_delay: int = setting(1, "It changes nothing in IQL.", **_UNUSED)
    expectile: float = setting(
        0.7, "0.5 values the dataset's mean action, and near 1 its best.", above=0, at_most=0.999
    )
    advantage_weight: float = setting(
        3.0, "How much more an action is copied, as a log, per deviation of advantage.", at_least=0
    )


class State(NamedTuple):
    params: extend.Params  # of the policy, and of the value of an observation
    optimizer_state: optax.OptState
    critics: extend.CriticState


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """IQL steps its critics toward reward + discount * V(next_observation), and then V and π."""
    actor = extend.Imitator(config, context)
    critics = extend.Critics(config, context, actor)
    descent = extend.descent(config, context, actor, weight_decay=config.weight_decay)

    def loss(
        policy: extend.Policy, batch: feeds.Transitions, q: Float[Array, "T N"]
    ) -> dict[str, Float[Array, "T N"]]:
        """With A = Q - V:  |expectile - (A < 0)| * A² - exp(advantage_weight * A) * log_prob"""
        distribution, values = policy.look(batch.observation)
        value_loss = abs(config.expectile - (q < values)) * jnp.square(q - values)
        advantages = lax.stop_gradient(q - values)
        spread = ops.masked_mean(jnp.square(advantages), batch.valid, axis_name=context.axis_name)
        weights = jnp.exp(config.advantage_weight * advantages / (jnp.sqrt(spread) + 1e-8))
        policy_loss = jnp.minimum(weights, _MOST_WEIGHT) * actor.surprise(
            distribution, batch.action
        )
        return {
            "loss": policy_loss + value_loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
        }

    def init(key: PRNGKeyArray) -> State:
        params, _ = actor.init(key)
        judges = critics.init(jax.random.fold_in(key, 1), params)
        return State(params, descent.init(params.weights), judges)

    def learn(state: State, batch: feeds.Transitions, key: PRNGKeyArray) -> tuple:
        state, batch = actor.scaled(state, batch)
        policy, judges = actor.policy(state.params), state.critics
        taken = policy.encode(batch.observation), actor.to_unit(batch.action)
        q = critics.judge(judges._replace(weights=judges.targets), *taken)
        ahead = policy.look(batch.next_observation).value
        judges, metrics = critics.learn(judges, policy, batch, None, ahead)
        state, means = descent.step(loss, state._replace(critics=critics.follow(judges)), batch, q)
        return state, means | metrics | {"loss": means["loss"] + metrics["loss"]}

    feed = feeds.Offline(config, context, recurrent=actor.recurrent)
    return extend.Algorithm(feed, actor, init, learn, "hidden_sizes or critic_sizes")


make_train = extend.register_algorithm(Config, build)
