"""Two critics of continuous actions with slow targets, as SAC and TD3 both have them."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl.core.config.off_policy import CriticConfig
from jaxrl.core.errors import ConfigError, blaming
from jaxrl.core.records import Context, Metrics, Window
from jaxrl.core.spaces import Spec
from jaxrl.feeds import Transitions
from jaxrl.networks import modes
from jaxrl.networks.actor_critic import ActorCritic
from jaxrl.networks.building import as_linen
from jaxrl.networks.policy import Params, Policy, encode
from jaxrl.networks.torsos import MLP, activation_named
from jaxrl.networks.values import Critic, OwnCritic, RecurrentCritic, mean_of
from jaxrl.ops import categorical_targets
from jaxrl.training.learning.descent import descent


class CriticState(NamedTuple):
    """The weights of both critics, and those of their targets.

    Each array has a first axis of 2, so that an accelerator launches one kernel for both.
    """

    weights: PyTree
    targets: PyTree
    optimizer_state: optax.OptState


class Critics:
    """Two networks of an observation, as `policy.encode` gives it, and an action within ±1.

    `actor` is a `BoundedActor` or an `Imitator`. Unless its torso is the plain `mlp`, each critic
    has its own copy of that before its layers, and its own core if the actor has one.
    Unless it `has_targets`, they bootstrap from themselves, and `follow` does nothing. A
    step's two observations then pass as one batch, so that any BatchNorm treats them alike.
    """

    def __init__(
        self,
        config: CriticConfig,
        context: Context,
        actor: Any,
        *,
        has_targets: bool = True,
    ) -> None:
        self._has_targets = has_targets
        self._network, self._actor = actor.critic, actor
        self._descent = descent(
            config, context, actor, weight_decay=config.weight_decay, part="critic"
        )
        self._atoms, self._tau, self._pessimistic = config.atoms, config.tau, config.pessimistic

    def init(self, key: PRNGKeyArray, params: Params) -> CriticState:
        inputs = _blank_inputs(self._network, self._actor.policy(params).spec)
        both = lax.map(
            lambda key: modes.init(self._network, key, *inputs)[1], jax.random.split(key)
        )
        return CriticState(both, both if self._has_targets else None, self._descent.init(both))

    def attached(self, params: Params, state: CriticState) -> Params:
        """`params` with the first critic's weights, which `policy.value` needs."""
        return params._replace(critic=jax.tree.map(lambda x: x[0], state.weights))

    def value(self, state: CriticState, seen: PyTree, action: Array) -> Float[Array, "T N"]:
        """The first critic's."""
        weights = jax.tree.map(lambda x: x[0], state.weights)
        return mean_of(self._outputs(weights, seen, action, None), self._atoms)

    def judge(self, state: CriticState, seen: PyTree, action: Array) -> Float[Array, "T N"]:
        """The lower of the two values, or without `pessimistic` their mean."""
        one, other = mean_of(self._both(state.weights, seen, action), self._atoms)
        return jnp.minimum(one, other) if self._pessimistic else (one + other) / 2

    def learn(
        self,
        state: CriticState,
        policy: Policy,
        batch: Transitions,
        action: Array | None,
        bonus: Any = 0,
    ) -> tuple[CriticState, Metrics]:
        """A step toward `reward + discount * (target(next_observation, action) + bonus)`.

        The loss is the sum of both critics' half squared errors, or with atoms cross-entropies.
        Without an `action`, the bonus is all of the next observation's value.
        """

        def loss(weights: PyTree, batch: Transitions, action: Array | None) -> Metrics:
            now = policy.encode(batch.observation), self._actor.to_unit(batch.action)
            after: Any = policy.encode(batch.next_observation), action
            if action is None:
                outputs = self._both(weights, *now)
                ahead = jnp.zeros_like(outputs)
            elif self._has_targets:
                outputs, ahead = self._both(weights, *now), self._both(state.targets, *after)
            else:
                joined = jax.tree.map(lambda *x: jnp.concatenate(x, 1), now, after)
                with modes.learning(valid=jnp.concatenate([batch.valid, batch.discount > 0], 1)):
                    outputs, ahead = jnp.split(self._both(weights, *joined), 2, 2)
            targets = self._targets(list(lax.stop_gradient(ahead)), batch)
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
        if not self._has_targets:
            return state
        return state._replace(
            targets=optax.incremental_update(state.weights, state.targets, jnp.float32(self._tau))
        )

    def _outputs(
        self, weights: PyTree, seen: PyTree, action: Array, now: modes.Learning | None
    ) -> Float[Array, "T N K"]:
        if isinstance(seen, Window):
            return modes.apply(self._network, weights, seen, action, now=now)
        rows = jax.tree.map(lambda x: x[0], (seen, action))
        return modes.apply(self._network, weights, *rows, now=now)[None]

    def _both(self, weights: PyTree, seen: PyTree, action: Array) -> Float[Array, "2 T N K"]:
        def one(weights: PyTree, salt: Any) -> Array:
            return self._outputs(weights, seen, action, now and now._replace(salt=salt))

        now = modes.mode_of(weights)
        return jax.vmap(one)(weights, np.arange(1, 3))

    def _targets(self, ahead: list[Array], batch: Transitions) -> list[Array]:
        if self._pessimistic:
            one, other = (mean_of(x, self._atoms)[..., None] for x in ahead)
            ahead = [jnp.where(one <= other, ahead[0], ahead[1])]
        if self._atoms:
            signals, atoms = (batch.reward, batch.discount), jnp.array(self._atoms, jnp.float32)
            targets = [categorical_targets(*signals, jax.nn.softmax(x), atoms) for x in ahead]
        else:
            targets = [batch.reward + batch.discount * x[..., 0] for x in ahead]
        return [targets[0], targets[-1]]


def critic_network(config: CriticConfig, context: Context, network: Any) -> nn.Module:
    """For the actor's `network`. It maps observations and actions `[N, A]` to `[N, num_atoms]`."""
    has_memory = config.recurrent != "none"
    if not isinstance(network, ActorCritic) or (has_memory and context.critic is not None):
        raise ConfigError(
            f"{config.algorithm} gives a critic memory only if it builds that from the actor's "
            "torso; use a network that returns features, and either recurrent or your own critic"
        )
    if context.critic is not None:
        own = OwnCritic(as_linen(context.critic, "critic"), config.num_atoms)
        with blaming("critic"):
            key = jax.eval_shape(jax.random.key, 0)
            jax.eval_shape(lambda key: modes.init(own, key, *_blank_inputs(own, context.spec)), key)
        return own
    torso = next(iter(network.torsos.values()))
    mlp = MLP(config.critic_sizes, activation_named(config.activation), dtype=config.compute_dtype)
    if has_memory:
        critic = Critic(None, mlp, config.num_atoms)
        return RecurrentCritic(torso, config.recurrent, config.recurrent_size, critic)
    is_plain = config.network == "mlp" and context.network is None
    return Critic(None if is_plain else torso, mlp, config.num_atoms)


def _blank_inputs(network: nn.Module, spec: Spec) -> tuple[PyTree, Array]:
    seen = encode(spec, spec.blank_observation(2))
    action = jnp.zeros((2, spec.action.size), jnp.float32)
    if not isinstance(network, RecurrentCritic):
        return seen, action
    seen, rows = jax.tree.map(lambda x: x[None], seen), jnp.zeros((1, 2), jnp.int32)
    return Window(seen, rows == 0, rows, rows, rows, 0), action[None]


def _half_squared_error(outputs: Float[Array, "T N 1"], targets: Float[Array, "T N"]) -> Array:
    return optax.l2_loss(outputs[..., 0], targets)
