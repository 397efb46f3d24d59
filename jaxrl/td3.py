"""TD3: a deterministic actor, with twin critics and smoothed targets (Fujimoto et al., 2018)."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxrl import extend, feeds
from jaxrl.extend import Total, setting

__all__ = ["Config", "build", "make_train", "unit_action"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.CriticConfig):
    """Settings of TD3, whose noises are in half-ranges. `docs/settings.md` describes each."""

    algorithm = "td3"

    normalize_rewards: bool = True
    policy_delay: int = 2
    exploration_noise: float = setting(0.2, "Deviation of the noise on actions.", at_least=0)
    noise_spread: float = setting(
        0.0, "Each episode's deviation is less by up to this share.", at_least=0, at_most=1
    )
    target_noise: float = setting(0.2, "Deviation of the noise on a target's action.", at_least=0)
    target_noise_clip: float = setting(0.5, "Limit on that noise.", at_least=0, inf_is_off=True)
    target_actor: bool = setting(
        True, "Keep a slow actor for targets. Without, the critics' targets move on every step."
    )
    judge_by_both: bool = setting(False, "Train the actor on both critics, and not on the first.")


class State(NamedTuple):
    params: extend.Params
    optimizer_state: optax.OptState
    critics: extend.CriticState
    target: PyTree  # the actor's, if it has one
    steps: Int[Array, ""]  # of the critics


def unit_action(policy: extend.Policy, observation: PyTree) -> Float[Array, "T N A"]:
    """The actor's choice without noise, within ±1."""
    distribution: Any = policy.look(observation).distribution
    return jnp.tanh(distribution.mean)


def loss(
    policy: extend.Policy, batch: feeds.Transitions, *, judge: Callable[..., Array]
) -> dict[str, Float[Array, "T N"]]:
    """The actor's loss: -Q of the action that it would take now."""
    action = unit_action(policy, batch.observation)
    return {"loss": -judge(policy.encode(batch.observation), action)}


def build(config: Config, context: extend.Context, actor_loss: Any = None) -> extend.Algorithm:
    """TD3 steps its critics on each batch, and its actor and targets on every `policy_delay`.

    `actor_loss(actor, policy, batch, judge)` takes the place of `loss`.
    """
    noise, spread, delay = config.exploration_noise, config.noise_spread, config.policy_delay
    actor = extend.BoundedActor(config, context, noise=noise, spread=spread)
    critics = extend.Critics(config, context, actor)
    descent = extend.descent(config, context, actor, every=delay, weight_decay=config.weight_decay)

    def init(key: PRNGKeyArray) -> State:
        params, _ = actor.init(key)
        judges = critics.init(jax.random.fold_in(key, 1), params)
        params = critics.attached(params, judges)
        target = params.weights if config.target_actor else None
        return State(params, descent.init(params.weights), judges, target, jnp.int32(0))

    def improve(state: State, batch: feeds.Transitions) -> tuple:
        judge = partial(critics.value, state.critics)
        judge = partial(critics.judge, state.critics) if config.judge_by_both else judge
        objective = partial(actor_loss, actor) if actor_loss else loss
        state, means = descent.step(partial(objective, judge=judge), state, batch)
        if config.target_actor:
            tau = jnp.float32(config.tau)
            target = optax.incremental_update(state.params.weights, state.target, tau)
            state = state._replace(target=target, critics=critics.follow(state.critics))
        return state, means["loss"]

    def learn(state: State, batch: feeds.Transitions, key: PRNGKeyArray) -> tuple:
        state, batch = actor.scaled(state, batch)
        slow = actor.policy(state.params._replace(weights=state.target or state.params.weights))
        noise = config.target_noise * jax.random.normal(key, batch.action.shape, jnp.float32)
        noise = jnp.clip(noise, -config.target_noise_clip, config.target_noise_clip)
        action = jnp.clip(unit_action(slow, batch.next_observation) + noise, -1, 1)
        judges, metrics = critics.learn(state.critics, slow, batch, action)
        judges = judges if config.target_actor else critics.follow(judges)
        state = state._replace(critics=judges, steps=state.steps + 1)

        is_due, idle = delay == 1 or state.steps % delay == 0, (state, jnp.float32(0))
        state, policy_loss = extend.when(is_due, partial(improve, state, batch), idle)
        return state._replace(params=critics.attached(state.params, judges)), metrics | {
            "policy_updates": Total(is_due),
            "policy_loss": Total(policy_loss, per="policy_updates"),
        }

    source: Any = feeds.Offline if config.is_offline else feeds.Replay
    feed = source(config, context, recurrent=actor.recurrent)
    return extend.Algorithm(feed, actor, init, learn, "hidden_sizes, critic_sizes or num_atoms")


make_train = extend.register_algorithm(Config, build)
