"""DQN (Mnih et al., 2015), with each part of Rainbow (Hessel et al., 2018) as a switch."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxrl import extend, feeds, ops
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]

_of_priorities = partial(setting, at_least=0, at_most=1, applies={"prioritized": [True]})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(
    extend.AtomsConfig,
    extend.ReplayConfig,
    extend.EpsilonConfig,
    extend.OptimizerConfig,
    extend.NetworkConfig,
):
    """Settings of DQN. `docs/settings.md` describes each."""

    algorithm = "dqn"

    total_steps: int = 200_000
    rollout_length: int = 1
    batch_size: int = 64
    n_step: int = 3
    activation: str = "relu"
    max_grad_norm: float = 10.0
    normalize_rewards: bool = True
    target_period: int = setting(
        100, "Gradient steps between copies to the target network.", at_least=1, at_most=2**30
    )
    huber: bool = setting(
        False,
        "Make the loss linear beyond an error of 1, which undervalues rare rewards.",
        applies={"num_atoms": [1]},
    )
    double: bool = setting(True, "Let the network pick the action that its target values.")
    dueling: bool = setting(True, "Add a stream for the state's own value.")
    noisy: bool = setting(False, "Explore by learned noise on the head's weights.")
    head_sizes: tuple[int, ...] = setting(
        (), "Widths of the dense layers in each stream of the head.", at_least=1, at_most=2**24
    )
    prioritized: bool = setting(False, "Draw the steps with large errors more often.")
    priority_exponent: float = _of_priorities(0.5, "0 draws evenly, 1 in proportion to errors.")
    importance_exponent: float = _of_priorities(
        0.4, "How far the loss makes up for that at first. It rises to 1."
    )


class State(NamedTuple):
    params: extend.Params
    optimizer_state: optax.OptState
    target: PyTree
    steps: Int[Array, ""]  # of the optimiser


def loss(
    policy: extend.Policy,
    batch: feeds.Transitions,
    importance: Float[Array, "T N"],
    *,
    target: extend.Policy,
    key: PRNGKeyArray,
    double: bool,
    huber: bool,
    atoms: tuple[float, ...],
) -> dict[str, Float[Array, "T N"]]:
    """Each step's loss, toward `reward + discount * target(next_observation, best action)`.

    With atoms it is the cross-entropy to that distribution, and otherwise a function of the error.
    """
    keys = jax.random.split(key, 3)  # for noisy layers
    now: Any = policy.look(batch.observation, keys[0]).distribution
    ahead: Any = target.look(batch.next_observation, keys[1]).distribution
    chooser = policy.look(batch.next_observation, keys[2]).distribution if double else ahead
    best, values = chooser.mode(), now.value_of(batch.action)
    if atoms:
        chances = jax.nn.softmax(ahead.logits_of(best))
        targets = ops.categorical_targets(batch.reward, batch.discount, chances, jnp.array(atoms))
        errors = losses = optax.softmax_cross_entropy(now.logits_of(batch.action), targets)
    else:
        errors = values - batch.reward - batch.discount * ahead.value_of(best)
        losses = optax.huber_loss(errors) if huber else optax.l2_loss(errors)
    return {"loss": importance * losses, "value": values, "priority": errors}


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """DQN takes a gradient step on each batch, and now and then copies its weights to a target."""
    head = {"dueling": config.dueling, "noisy": config.noisy, "atoms": config.atoms}
    actor = extend.q_actor(config, context, hidden_sizes=config.head_sizes, **head)
    descent = extend.descent(config, context, actor)
    exponent = config.priority_exponent if config.prioritized else None
    feed = feeds.Replay(config, context, exponent, recurrent=actor.recurrent)
    objective = partial(loss, double=config.double, huber=config.huber, atoms=config.atoms)

    def init(key: PRNGKeyArray) -> State:
        params, _ = actor.init(key)
        return State(params, descent.init(params.weights), params.weights, jnp.int32(0))

    def importance(batch: feeds.Transitions, count: Array) -> Float[Array, "T N"]:
        """`chance ** -beta`, over the greatest in the batch."""
        if not config.prioritized:
            return batch.chance
        left = jnp.maximum(1 - count / config.num_gradient_steps, 0)
        chance = jnp.where(batch.valid, batch.chance, 1)
        least = lax.pmin(chance.min(), context.axis_name) if context.axis_name else chance.min()
        return (least / chance) ** (1 - left * (1 - config.importance_exponent))

    def learn(state: State, batch: feeds.Transitions, key: PRNGKeyArray) -> tuple:
        state, batch = actor.scaled(state, batch)
        target = actor.policy(state.params._replace(weights=state.target))
        step_loss = partial(objective, target=target, key=key)
        weights = importance(batch, state.steps)
        state, metrics = descent.step(step_loss, state, batch, weights, by_row="priority")
        is_due = (state.steps + 1) % config.target_period == 0
        copied = optax.tree.where(is_due, state.params.weights, state.target)
        return state._replace(target=copied, steps=state.steps + 1), metrics

    return extend.Algorithm(feed, actor, init, learn, "hidden_sizes, head_sizes or num_atoms")


make_train = extend.register_algorithm(Config, build)
