"""Soft actor-critic, with a temperature that tunes itself (Haarnoja et al., 2018)."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl import extend, feeds
from jaxrl.extend import ConfigError, Total, setting

__all__ = ["Config", "build", "make_train"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.CriticConfig):
    """Settings of SAC. `docs/settings.md` describes each."""

    algorithm = "sac"

    normalize_rewards: bool = True
    learning_rate: float = setting(
        1e-3, "Step size, of the temperature too.", at_least=0, kept_if="tune_temperature"
    )
    temperature: float = setting(
        0.1,
        "The first weight of the entropy, in scaled rewards.",
        above=0,
        takes_schedule=False,
    )
    tune_temperature: bool = setting(True, "Tune it, at `learning_rate`, toward `target_entropy`.")
    target_entropy: float = setting(
        -1.0, "Per number of an action within ±1.", applies={"tune_temperature": [True]}
    )
    log_std_range: tuple[float, float] = setting(
        (-5.0, 2.0), "Limits of the policy's log-deviation."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (ends := list(self.log_std_range)) != sorted(ends):
            raise ConfigError(f"log_std_range is {ends}; put the lesser end first")


class State(NamedTuple):
    params: extend.Params
    optimizer_state: optax.OptState
    critics: extend.CriticState
    log_temperature: Float[Array, ""]
    temperature_state: optax.OptState
    steps: Int[Array, ""]  # of the critics


def loss(
    policy: extend.Policy,
    batch: feeds.Transitions,
    noise: Float[Array, "T N A"],
    *,
    judge: Callable[..., Array],
    temperature: Float[Array, ""],
) -> dict[str, Float[Array, "T N"]]:
    """The actor's loss, for an action that it would take now: temperature * log_prob - Q."""
    distribution: Any = policy.look(batch.observation).distribution
    action, log_prob = distribution.squash(noise)
    value = judge(policy.encode(batch.observation), action)
    return {"loss": temperature * log_prob - value, "entropy": -log_prob}


def build(config: Config, context: extend.Context, *, has_targets: bool = True) -> extend.Algorithm:
    """On each batch, SAC steps its critics and their targets, then its actor and temperature."""
    actor = extend.BoundedActor(config, context, log_std_range=config.log_std_range)
    critics, delay = (
        extend.Critics(config, context, actor, has_targets=has_targets),
        config.policy_delay,
    )
    descent = extend.descent(config, context, actor, every=delay, weight_decay=config.weight_decay)
    tuner = extend.Descent(optax.adam(config.learning_rate * config.tune_temperature), None)
    target_entropy = config.target_entropy * context.spec.action.size

    def init(key: PRNGKeyArray) -> State:
        (params, _), log_temperature = actor.init(key), jnp.log(jnp.float32(config.temperature))
        judges = critics.init(jax.random.fold_in(key, 1), params)
        params = critics.attached(params, judges)
        tuning = (log_temperature, tuner.init(log_temperature))
        return State(params, descent.init(params.weights), judges, *tuning, jnp.int32(0))

    def improve(state: State, batch: feeds.Transitions, noise: Array) -> tuple:
        judge, temperature = partial(critics.judge, state.critics), jnp.exp(state.log_temperature)
        objective = partial(loss, judge=judge, temperature=temperature)
        state, means = descent.step(objective, state, batch, noise)
        excess = means["entropy"] - target_entropy
        tuned, moments = tuner.apply(excess, state.temperature_state, state.log_temperature)
        return state._replace(log_temperature=tuned, temperature_state=moments), means

    def learn(state: State, batch: feeds.Transitions, key: PRNGKeyArray) -> tuple:
        state, batch = actor.scaled(state, batch)
        policy, temperature = actor.policy(state.params), jnp.exp(state.log_temperature)
        noise = jax.random.normal(key, (2, *batch.action.shape), jnp.float32)
        ahead: Any = policy.look(batch.next_observation).distribution
        action, log_prob = ahead.squash(noise[0])
        bonus = -temperature * log_prob
        judges, metrics = critics.learn(state.critics, policy, batch, action, bonus)
        state = state._replace(critics=critics.follow(judges), steps=state.steps + 1)

        is_due = delay == 1 or state.steps % delay == 0
        idle = (state, dict.fromkeys(("loss", "entropy"), jnp.float32(0)))
        state, means = extend.when(is_due, partial(improve, state, batch, noise[1]), idle)
        return state._replace(params=critics.attached(state.params, judges)), metrics | {
            "temperature": temperature,
            "policy_updates": Total(is_due),
            "policy_loss": Total(means["loss"], per="policy_updates"),
            "entropy": Total(means["entropy"], per="policy_updates"),
        }

    feed = feeds.Replay(config, context, recurrent=actor.recurrent)
    return extend.Algorithm(feed, actor, init, learn, "hidden_sizes, critic_sizes or num_atoms")


make_train = extend.register_algorithm(Config, build)
