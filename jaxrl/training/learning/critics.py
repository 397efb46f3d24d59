"""Two critics of continuous actions with slow targets, as SAC and TD3 both have them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl.core.config.off_policy import CriticConfig
from jaxrl.core.records import Context, Metrics
from jaxrl.feeds import Transitions
from jaxrl.networks.policy import Params, Policy
from jaxrl.networks.values import mean_of
from jaxrl.ops import categorical_targets
from jaxrl.training.learning.descent import descent
from jaxrl.training.learning.exploring import BoundedActor


class CriticState(NamedTuple):
    """The weights of both critics, and those of their targets.

    Each array has a first axis of 2, so that an accelerator launches one kernel for both.
    """

    weights: PyTree
    targets: PyTree
    optimizer_state: optax.OptState


class Critics:
    """Two networks of an observation, as `policy.encode` gives it, and an action within ±1.

    Unless the actor's torso is the plain `mlp`, each has its own copy of that before its layers.
    Unless it `has_targets`, they bootstrap from themselves, and there is nothing to `follow`.
    """

    def __init__(
        self,
        config: CriticConfig,
        context: Context,
        actor: BoundedActor,
        *,
        has_targets: bool = True,
    ) -> None:
        self._has_targets = has_targets
        self._network, self._actor = actor.critic, actor
        self._descent = descent(config, context, actor, weight_decay=config.weight_decay)
        self._atoms, self._tau, self._pessimistic = config.atoms, config.tau, config.pessimistic

    def init(self, key: PRNGKeyArray, params: Params) -> CriticState:
        policy = self._actor.policy(params)
        seen = jax.tree.map(lambda x: x[0], policy.encode(policy.spec.blank_observation(1, 1)))
        action = jnp.zeros((1, policy.spec.action.size), jnp.float32)
        keys = jax.random.split(key)
        both = lax.map(lambda key: self._network.init(key, seen, action)["params"], keys)
        return CriticState(both, both if self._has_targets else None, self._descent.init(both))

    def attached(self, params: Params, state: CriticState) -> Params:
        """`params` with the first critic's weights, which `policy.value` needs."""
        return params._replace(critic=jax.tree.map(lambda x: x[0], state.weights))

    def value(self, state: CriticState, seen: PyTree, action: Array) -> Float[Array, "1 N"]:
        """The first critic's."""
        weights = jax.tree.map(lambda x: x[0], state.weights)
        return mean_of(self._outputs(weights, seen, action), self._atoms)

    def judge(self, state: CriticState, seen: PyTree, action: Array) -> Float[Array, "1 N"]:
        """The lower of the two values, or without `pessimistic` their mean."""
        one, other = mean_of(self._both(state.weights, seen, action), self._atoms)
        return jnp.minimum(one, other) if self._pessimistic else (one + other) / 2

    def learn(
        self, state: CriticState, policy: Policy, batch: Transitions, action: Array, bonus: Any = 0
    ) -> tuple[CriticState, Metrics]:
        """A step toward `reward + discount * (target(next_observation, action) + bonus)`.

        The loss is the sum of both critics' half squared errors, or with atoms cross-entropies.
        """

        def loss(weights: PyTree, batch: Transitions, action: Array) -> Metrics:
            seen, taken = policy.encode(batch.observation), self._actor.to_unit(batch.action)
            outputs = self._both(weights, seen, taken)
            targets = self._targets(state, policy.encode(batch.next_observation), action, batch)
            measure = optax.softmax_cross_entropy if self._atoms else _half_squared_error
            one, other = map(measure, outputs, targets)
            return {"loss": one + other, "value": mean_of(outputs[0], self._atoms)}

        batch = batch._replace(reward=batch.reward + batch.discount * bonus)
        step, old = self._descent, state.weights
        gradients, metrics = step.gradients(loss, old, batch, action, valid=batch.valid)
        weights, optimizer_state = step.apply(gradients, state.optimizer_state, old)
        return CriticState(weights, state.targets, optimizer_state), metrics

    def follow(self, state: CriticState) -> CriticState:
        """Move the targets toward the critics by `tau`."""
        return state._replace(
            targets=optax.incremental_update(state.weights, state.targets, self._tau)
        )

    def _outputs(self, weights: PyTree, seen: PyTree, action: Array) -> Float[Array, "1 N K"]:
        rows = jax.tree.map(lambda x: x[0], (seen, action))
        outputs: Any = self._network.apply({"params": weights}, *rows)
        return outputs[None]

    def _both(self, weights: PyTree, seen: PyTree, action: Array) -> Float[Array, "2 1 N K"]:
        return jax.vmap(self._outputs, (0, None, None))(weights, seen, action)

    def _targets(self, state: CriticState, seen: PyTree, action: Array, batch: Transitions) -> list:
        weights = state.targets if self._has_targets else state.weights
        ahead = list(self._both(weights, seen, action))
        if self._pessimistic:
            one, other = (mean_of(x, self._atoms)[..., None] for x in ahead)
            ahead = [jnp.where(one <= other, *ahead)]
        if self._atoms:
            signals, atoms = (batch.reward, batch.discount), jnp.array(self._atoms, jnp.float32)
            targets = [categorical_targets(*signals, jax.nn.softmax(x), atoms) for x in ahead]
        else:
            targets = [batch.reward + batch.discount * x[..., 0] for x in ahead]
        return [targets[0], targets[-1]]


def _half_squared_error(outputs: Float[Array, "1 N 1"], targets: Float[Array, "1 N"]) -> Array:
    return optax.l2_loss(outputs[..., 0], targets)
