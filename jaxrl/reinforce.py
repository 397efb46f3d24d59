"""REINFORCE (Williams, 1992) on whole episodes, by workers that each have their own optimiser."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxrl import extend, feeds, networks, ops
from jaxrl.extend import setting

__all__ = ["Config", "build", "make_train"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.EpisodeConfig, extend.ActorCriticConfig):
    """Settings of REINFORCE, whose `num_envs` are workers. `docs/settings.md` describes each."""

    algorithm = "reinforce"

    timeout_is_terminal: bool = setting(
        False, "It changes nothing, as REINFORCE never bootstraps.", applies={"algorithm": []}
    )
    optimizer_eps: float = 1e-8
    learning_rate: float = 2e-3
    max_grad_norm: float = float("inf")
    entropy_coef: float = 0.0
    normalize_returns: bool = True
    chunk_length: int = setting(
        32, "Steps that are backpropagated at once, which changes only rounding.", at_least=1
    )
    standardize_returns: bool = setting(False, "Standardise the returns within each episode.")
    baseline: bool = setting(True, "Subtract a learned value from each return.")
    value_coef: float = setting(
        0.5, "Weight of the baseline's loss.", at_least=0, applies={"baseline": [True]}
    )

    @property
    def rows_per_chunk(self) -> int:
        return min(self.chunk_length, self.rollout_length)

    @property
    def minibatch_size(self) -> int:
        return self.num_envs * self.rows_per_chunk


class State(NamedTuple):
    params: extend.Params
    optimizer_state: optax.OptState  # with a leading axis over all devices' workers
    return_statistics: ops.RunningStatistics | None
    steps: Int[Array, ""]
    updates: Int[Array, ""]


def loss(
    outputs: networks.Outputs,
    chunk: feeds.Trajectory,
    returns: Float[Array, "T B"],
    *,
    baseline: bool,
    value_coef: float,
    entropy_coef: float,
) -> dict[str, Float[Array, "T B"]]:
    """Each row's loss. Without a baseline, the value counts as 0:

    -log_prob * (return - value) + value_coef * (return - value)² / 2 - entropy_coef * entropy
    """
    distribution, values = outputs
    advantages = returns - values if baseline else returns
    policy_loss = ops.policy_gradient_loss(distribution.log_prob(chunk.action), advantages)
    value_loss = ops.value_loss(values, returns) if baseline else 0 * policy_loss
    entropy = distribution.entropy()
    return {
        "loss": policy_loss + value_coef * value_loss - entropy_coef * entropy,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "value": values,
    }


def per_worker(optimizer: optax.GradientTransformation, count: int) -> optax.GradientTransformation:
    """The sum of `count` steps from the same weights, each with its own gradient and state."""

    def update(gradients: PyTree, states: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
        changes, states = jax.vmap(optimizer.update, (0, 0, None))(gradients, states, weights)
        return jax.tree.map(lambda x: x.sum(0), changes), states

    return optax.GradientTransformation(jax.vmap(optimizer.init, None, axis_size=count), update)


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """REINFORCE plays one episode with each worker, and adds up their steps."""
    actor = extend.actor_critic(config, context)
    # The number of updates is not known beforehand, so `learn` anneals.
    one = extend.descent(config, context, steady_rate=config.learning_rate)
    descent = extend.Descent(per_worker(one.optimizer, config.num_envs), context.axis_name, actor)
    anneals = config.anneal_learning_rate and context.optimizer is None
    objective = partial(
        loss,
        baseline=config.baseline,
        value_coef=config.value_coef,
        entropy_coef=config.entropy_coef,
    )

    def init(key: PRNGKeyArray) -> State:
        return State(*extend.State.init(actor, descent, key), jnp.uint32(0), jnp.int32(0))

    def learn(state: State, episodes: feeds.Trajectory, key: PRNGKeyArray) -> tuple:
        state, rewards, discounts = actor.rewards(state, episodes)
        returns = ops.returns_to_go(rewards, discounts, episodes.valid)
        if config.standardize_returns:
            returns = jax.vmap(ops.standardize, 1, 1)(returns, episodes.valid)
        params = state.params
        gradients, metrics = descent.gradients_by_episode(objective, params, episodes, returns)

        done = jnp.maximum(
            state.steps / float(config.total_steps), state.updates / config.num_updates
        )
        scale = 1 - done.astype(jnp.float32) % 1 * anneals
        weights, moments = descent.apply(gradients, state.optimizer_state, params.weights, scale)
        steps = ops.sum_devices(episodes.valid.sum(dtype=jnp.uint32), context.axis_name)
        return state._replace(
            params=params._replace(weights=weights),
            optimizer_state=moments,
            steps=state.steps + steps,
            updates=state.updates + 1,
        ), metrics

    feed = feeds.Episodes(config.rollout_length, config.chunk_length)
    sized_by = "num_envs, hidden_sizes, recurrent_size or attention_width"
    return extend.Algorithm(feed, actor, init, learn, sized_by)


make_train = extend.register_algorithm(Config, build)
