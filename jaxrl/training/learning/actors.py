"""Acting: the interface that runners call, and the actor that has a network and normalisers."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxrl.core.config.off_policy import AtomsConfig
from jaxrl.core.config.parts import ActorCriticConfig, RewardConfig, TorsoConfig
from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.records import Context, TimeStep, Trajectory
from jaxrl.core.spaces import ACHIEVED, DESIRED, Box
from jaxrl.feeds.buffer import Transitions
from jaxrl.networks.actor_critic import ActorCritic
from jaxrl.networks.attention import Attention
from jaxrl.networks.building import activation_bytes, build_network, init_weights
from jaxrl.networks.interface import Network
from jaxrl.networks.policy import Params, Policy, feedback_of
from jaxrl.ops.kernels.sizes import microbatch_size
from jaxrl.ops.kernels.threefry import sibling_key
from jaxrl.ops.statistics import RunningStatistics
from jaxrl.training.learning import units

Explore = Callable[[Any, Array], Any]


class Actor(abc.ABC):
    """How an algorithm acts. It holds no arrays, and its methods are pure.

    `actor` and `actor_critic` make one. Subclass it where acting is more than a network.
    """

    # From one environment's carry and its next timestep: whether to end the episode there.
    interrupts: Callable[[Any, TimeStep], Array] | None = None
    microbatch_size = MAX_INT32  # the most rows to put through the network at once
    bytes_per_row = 0  # that a gradient step holds, roughly
    recurrent = False  # whether a row depends on those before it

    def init_carry(self) -> PyTree:
        """What one environment's actor remembers between steps, at the start of the run."""
        return ()

    @abc.abstractmethod
    def act(
        self, params: Any, carry: Any, timestep: TimeStep, key: PRNGKeyArray, step: Array
    ) -> tuple[Array, Any, Any]:
        """One step of one environment: the action, the next carry, and extras for `learn`.

        `step` is the number of environment steps before this rollout, as a float.
        """

    def observe(self, params: Any, trajectory: Trajectory) -> Any:
        """Update any normaliser. It comes after `learn`, which so sees what acting saw."""
        return params

    @abc.abstractmethod
    def policy(self, params: Any) -> Policy:
        """The policy that the user gets, and that is evaluated and exported."""


class Carry(NamedTuple):
    memory: PyTree  # the network's
    discounted_return: Float[Array, ""]  # of the episode so far, for return normalisation
    action: Array | None = None  # the latest, for a network that takes feedback


class Extras(NamedTuple):
    log_prob: Float[Array, ""]
    value: Float[Array, "..."]
    discounted_return: Float[Array, ""]
    feedback: Array | None = None


class NetworkActor(Actor):
    """Samples a network's distribution. A trajectory's `extras` get its `log_prob` and `value`."""

    def __init__(
        self, config: TorsoConfig, context: Context, network: Network, explore: Explore | None
    ) -> None:
        self.network, self._spec, self._axis_name = network, context.spec, context.axis_name
        self.bytes_per_row = activation_bytes(network, context.spec)
        self.microbatch_size = config.microbatch_size or microbatch_size(
            config.network,
            config.compute_dtype,
            self.bytes_per_row,
            getattr(config, "attention_width", 1),
        )
        self.recurrent = bool(jax.tree.leaves(jax.eval_shape(network.initial_carry)))
        self._explore, self._config = explore, config
        self._dataset, self._has_hindsight = context.dataset, context.goals is not None
        self._scales_returns, self._gamma = False, 1.0
        if isinstance(config, RewardConfig):
            self._scales_returns, self._gamma = config.normalize_returns, config.gamma
            self._return_gamma = config.return_gamma + (config.return_gamma == 0) * config.gamma
            self._clips_rewards = config.clip_rewards
        self._unit_of: Callable[[Transitions, str | None], Array] | None = None
        if isinstance(config, AtomsConfig) and config.normalize_rewards:
            self._unit_of = units.of_atoms if config.atoms else units.of_rewards
            if config.atoms and config.value_range:  # which is in the task's units
                self._unit_of = None

    def init(self, key: PRNGKeyArray) -> tuple[Params, RunningStatistics | None]:
        """The first parameters, and the first `return_statistics`."""

        def init_statistics(space: Any, known: Any = None) -> RunningStatistics | None:
            has_scale = isinstance(space, Box) and space.holds != "bits"
            is_wanted = has_scale and (self._config.normalize_pixels or not space.has_unit_scale)
            return (known or RunningStatistics.init(space.shape)) if is_wanted else None

        spaces = self._spec.observation if self._config.normalize_observations else None
        weights = init_weights(self.network, self._spec, key)
        unit = jnp.float32(0) if self._scales_returns or self._unit_of else None
        known = [self._dataset.statistics] if self._dataset and spaces else []
        params = Params(weights, jax.tree.map(init_statistics, spaces, *known), unit)
        return params, RunningStatistics.init() if self._scales_returns else None

    def init_carry(self) -> Carry:
        action = self.policy(Params(None))._blank_action()
        return Carry(self.network.initial_carry(), jnp.float32(0), action)

    def policy(self, params: Params) -> Policy:
        return Policy(params=params, network=self.network, spec=self._spec)

    def act(
        self, params: Params, carry: Carry, timestep: TimeStep, key: PRNGKeyArray, step: Array
    ) -> tuple[Array, Carry, Extras]:
        noise_key = self._explore and sibling_key(key)
        memory, (distribution, value), feedback = self._look(params, carry, timestep, noise_key)
        if self._explore is not None:
            distribution = self._explore(distribution, step)
        action, so_far = distribution.sample(key), carry.discounted_return
        if self._scales_returns:
            so_far = jnp.where(timestep.first, 0, self._return_gamma * so_far + timestep.reward)
        extras = Extras(distribution.log_prob(action), value, so_far, feedback)
        return action, Carry(memory, so_far, self.policy(params)._kept_action(action)), extras

    def values(self, params: Params, rollout: Trajectory) -> Float[Array, "T+1 B ..."]:
        """The values that acting recorded, and then that of the rollout's last observation."""
        look = jax.vmap(self._look, (None, 0, 0))
        _, last, _ = look(params, rollout.next_carry, rollout.next_timestep)
        return jnp.concatenate([rollout.extras.value, last.value[None]])

    def revalued(self, params: Params, rollout: Trajectory) -> Trajectory:
        """The same rollout, up to rounding. `params` must be those that `learn` was given.

        A critic that is an MLP of its own takes all rows at once here, so that XLA can drop it
        from every step of acting.
        """
        is_apart = getattr(self.network, "_has_plain_critic", False)
        if not is_apart or self._config.policy_lag or rollout.valid.size > self.microbatch_size:
            return rollout
        rows = (rollout.start_carry.memory, rollout.observation, rollout.first)
        value = self.policy(params).apply(*rows)[1].value
        return rollout._replace(extras=rollout.extras._replace(value=value))

    def rewards(
        self, state: Any, rollout: Trajectory, gain: Any = 1.0
    ) -> tuple[Any, Float[Array, "T B"], Float[Array, "T B"]]:
        """`state`, the rewards to learn from, and discounts that are 0 on a termination.

        With `normalize_returns`, it updates `state.return_statistics` and the parameters'
        `reward_unit`, and then scales by that. `gain` is a further factor on the rewards. Without a
        `RewardConfig`, gamma is 1.
        """
        rewards, unit = rollout.reward, jnp.float32(1)
        if self._scales_returns:
            returns = self._return_gamma * rollout.extras.discounted_return + rewards
            statistics = state.return_statistics.update(
                returns, rollout.valid, axis_name=self._axis_name
            )
            state, unit = state._replace(return_statistics=statistics), statistics.std
            if self._clips_rewards:
                rewards = jnp.clip(rewards, -units.REWARD_LIMIT * unit, units.REWARD_LIMIT * unit)
            else:
                least = units.least_for(rewards, rollout.valid, self._axis_name)
                unit = jnp.maximum(jnp.maximum(unit, least), gain * state.params.reward_unit)
        if getattr(state.params, "reward_unit", None) is not None:
            state = state._replace(params=state.params._replace(reward_unit=unit / gain))
        return state, gain * rewards / unit, jnp.where(rollout.terminated, 0.0, self._gamma)

    def scaled(self, state: Any, batch: Transitions) -> tuple[Any, Transitions]:
        """`state` and a buffer's `batch`, whose rewards are those to learn from.

        With `normalize_rewards`, it updates the parameters' `reward_unit` and then scales by that.
        """
        if self._unit_of is None:
            return state, batch
        unit = jnp.maximum(state.params.reward_unit, self._unit_of(batch, self._axis_name))
        state = state._replace(params=state.params._replace(reward_unit=unit))
        return state, batch._replace(reward=units.divided(batch.reward, unit))

    def observe(self, params: Params, trajectory: Trajectory) -> Params:
        def update(x: Array, running: RunningStatistics | None) -> Any:
            return running and running.update(x, trajectory.valid, axis_name=self._axis_name)

        if params.observation_statistics is None:
            return params
        seen = self._spec.shaped(trajectory.observation, trajectory.valid.shape)
        statistics = jax.tree.map(update, seen, params.observation_statistics)
        if self._has_hindsight:  # Achieved goals will stand in for desired ones, at their scale.
            both = update(seen[DESIRED], statistics[ACHIEVED])
            statistics |= {ACHIEVED: both, DESIRED: both} if both and statistics[DESIRED] else {}
        return params._replace(observation_statistics=statistics)

    def _look(
        self, params: Params, carry: Carry, now: TimeStep, key: Any = None
    ) -> tuple[Any, ...]:
        policy, feedback = self.policy(params), feedback_of(carry.action, now.reward, now.first)
        return *policy._step(carry.memory, now.observation, now.first, feedback, key), feedback


def actor(
    config: TorsoConfig,
    context: Context,
    head: nn.Module | None = None,
    explore: Explore | None = None,
) -> NetworkActor:
    """An actor with the config's torso and core, or the user's, and one `head` after them.

    `head` maps features `[T, B, F]` to `networks.Outputs`. Without one, the network has a policy
    and a value head. Training samples `explore(distribution, step)`, and evaluation does not.
    """
    network = build_network(config, context.spec, context.network, shared=True, head=head)
    return NetworkActor(config, context, network, explore)


def actor_critic(
    config: ActorCriticConfig, context: Context, critic_head: nn.Module | None = None
) -> NetworkActor:
    """An actor with a policy head for the environment's actions, and a value head.

    `critic_head` replaces the value head. `nn.Dense(2)` gives two values for each observation.
    """
    network = build_network(
        config, context.spec, context.network, shared=config.shared_network, critic_head=critic_head
    )
    if config.squash_actions and isinstance(network, ActorCritic | Attention):
        network = network.clone(squashes=True, has_std_head=config.state_dependent_std)
    return NetworkActor(config, context, network, None)
