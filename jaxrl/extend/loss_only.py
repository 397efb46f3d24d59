"""The shortest way to an actor-critic algorithm: a config with one loss."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxrl.core.config.parts import ActorCriticConfig
from jaxrl.core.config.settings import setting
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, Metrics, Trajectory
from jaxrl.core.registry import ALGORITHMS
from jaxrl.feeds import Rollouts
from jaxrl.networks.policy import Policy
from jaxrl.ops.distributions import Distribution
from jaxrl.ops.masking import masked
from jaxrl.training.learning.actors import actor_critic
from jaxrl.training.learning.algorithm import Algorithm, State
from jaxrl.training.learning.descent import descent
from jaxrl.training.learning.unrolling import unroll


class Rollout(NamedTuple):
    """`T` steps of some `B` environments, replayed by the learner. Read it by field.

    Row `t` is the step from observation `t` to `t + 1`. Gradients flow through the first three.
    """

    distribution: Distribution  # with batch axes [T, B]
    values: Float[Array, "T+1 B"]  # the last is only to bootstrap from
    log_probs: Float[Array, "T B"]  # of the actions that were taken
    old_log_probs: Float[Array, "T B"]  # as the actors had them
    observations: PyTree
    actions: Array
    rewards: Float[Array, "T B"]  # scaled, with normalize_returns
    discounts: Float[Array, "T B"]  # gamma, or 0 on a termination
    valid: Bool[Array, "T B"]  # pass it to jaxrl.ops


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ActorCriticConfig):
    """Subclass it as a frozen dataclass, with a name in `algorithm`, settings and a `loss`.

    Once the class is defined, configs and run folders with that name open like any other.
    """

    normalize_returns: bool = True
    num_epochs: int = setting(1, "Gradient steps on each rollout.", at_least=1)

    def __init_subclass__(cls) -> None:
        name = getattr(cls, "algorithm", None)
        # Under a parent's name, it would open the parent's runs and go on with its own loss.
        taken = [*ALGORITHMS.built_in, *(getattr(x, "algorithm", None) for x in cls.__bases__)]
        if not (isinstance(name, str) and name.isidentifier()) or name in taken:
            raise ConfigError(
                f"{cls.__name__}.algorithm is {name!r}, but must be a new one-word name; add "
                'algorithm = "mine" to the class, with no type annotation'
            )
        ALGORITHMS.add(name, cls)

    def loss(self, rollout: Rollout) -> Metrics:
        """Arrays `[T, B]` by name. Each is logged as a mean over valid rows; "loss" is lowered."""
        raise ConfigError(f"{type(self).__name__} has no loss; define loss(self, rollout)")

    @property
    def num_gradient_steps(self) -> int:
        return self.num_updates * self.num_epochs

    def _build(self, context: Context) -> Algorithm:
        actor = actor_critic(self, context)
        stepper = descent(self, context, actor)

        def learn(state: State, batch: Trajectory, key: PRNGKeyArray) -> tuple[State, Metrics]:
            state, *signals = actor.rewards(state, batch)
            state, means = lax.scan(
                lambda state, _: stepper.step(self._terms, state, batch, *signals),
                state,
                length=self.num_epochs,
            )
            return state, jax.tree.map(jnp.mean, means)

        init = partial(State.init, actor, stepper)
        return Algorithm(Rollouts(self.rollout_length), actor, init, learn)

    def _terms(self, policy: Policy, batch: Trajectory, *signals: Array) -> Metrics:
        distribution, values = unroll(policy, batch, bootstrap=True)
        values = jnp.concatenate([values[:-1], lax.stop_gradient(values[-1:])])
        seen = policy.spec.shaped(batch.observation, batch.valid.shape)
        rows = masked(
            (distribution.log_prob(batch.action), batch.extras.log_prob, seen), batch.valid
        )
        terms = self.loss(
            Rollout._make((distribution, values, *rows, batch.action, *signals, batch.valid))
        )
        return {"value": values[:-1]} | terms if isinstance(terms, dict) else terms
