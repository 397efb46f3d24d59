"""A network with its weights and its normaliser: everything needed to act."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Window
from jaxrl.core.spaces import ACTION_MASK, Box, Codes, Discrete, MultiDiscrete, Spec, arranged
from jaxrl.networks import modes
from jaxrl.networks.attention import Attention
from jaxrl.networks.heads import as_features, in_bounds, with_mask
from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.ops import EpsilonGreedy, RunningStatistics, masked

OBSERVATION_LIMIT = 10.0


class Params(NamedTuple):
    """All that a policy has learned."""

    weights: PyTree
    observation_statistics: PyTree = None  # one RunningStatistics per observation array, or None
    # The reward that counts as 1 in the networks' values, if rewards are scaled. It starts at 0.
    reward_unit: Any = None
    critic: PyTree = None  # the weights that `value` needs, if they are not among `weights`

    def in_task_units(self, value: Array) -> Array:
        """From the units that the networks learn in, to those of the environment's rewards."""
        return value if self.reward_unit is None else value * self.reward_unit


@dataclasses.dataclass(frozen=True)
class Home:
    """The `options` that a policy's environment had in training. A user's own has no `name`."""

    name: str | None
    text: str  # of the options, which may be arrays
    options: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)


@struct.dataclass
class Policy:
    """A trained policy. It is a pytree, so it passes through `jit` and `vmap`."""

    params: Params
    network: Network = struct.field(pytree_node=False)
    spec: Spec = struct.field(pytree_node=False)
    home: Home | None = struct.field(pytree_node=False, default=None, kw_only=True)
    # Those options that were given other values than the config's, by `train` or a callback.
    moved: dict[str, Array] | None = struct.field(default=None, kw_only=True)

    def initial_carry(self) -> PyTree:
        """The memory to start each episode with."""
        memory, action = self.network.initial_carry(), self._blank_action()
        return memory if action is None else (memory, action)

    def act(
        self,
        observation: PyTree,
        carry: PyTree,
        key: PRNGKeyArray,
        *,
        greedy: bool = False,
        reward: ArrayLike = 0.0,
    ) -> tuple[Any, PyTree]:
        """The action for one observation, in the environment's own space, and the next carry.

        `reward` came with the observation. Of the built-in networks, only `attention` reads it.
        The observation's privileged entries may be left out.
        """
        if self.spec.privileged and isinstance(observation, Mapping):
            blank = self.spec.blank_observation()
            observation = {name: blank[name] for name in self.spec.privileged} | dict(observation)
        memory, outputs = self._play(observation, carry, reward)
        action = outputs.distribution.mode() if greedy else outputs.distribution.sample(key)
        kept = self._kept_action(action)
        return self.spec.env_action(action), memory if kept is None else (memory, kept)

    def value(self, observation: PyTree, carry: PyTree, *, reward: ArrayLike = 0.0) -> Array:
        """The critic's estimate of the discounted return, in the units of the task's rewards."""
        return self.params.in_task_units(self._play(observation, carry, reward)[1].value)

    def attention(self, carry: PyTree) -> Array:
        """The maps `[heads, height, width]` behind the action that `act` gave with this carry."""
        if not isinstance(self.network, Attention):
            raise ConfigError("this policy has no attention maps; train with network = 'attention'")
        return carry[0].maps

    @property
    def acting(self) -> "Policy":
        """The part that picks the actions, where a subclass has several."""
        return self

    def encode(self, observation: PyTree) -> PyTree:
        """A trajectory's raw observations `[T, B, F]`, shaped and scaled as the network's input."""
        if isinstance(observation, Window):
            return dataclasses.replace(
                observation, observation=self.encode(observation.observation)
            )
        shaped = self.spec.shaped(observation, jax.tree.leaves(observation)[0].shape[:2])
        return encode(self.spec, shaped, self.params.observation_statistics, self.network)

    def look(self, observation: PyTree, key: PRNGKeyArray | None = None) -> Outputs:
        """`apply` for a network with no memory, or on the sequences that a buffer draws."""

        def run(memory: PyTree, rows: Window) -> tuple[PyTree, Outputs]:
            kept = jax.vmap(jax.vmap(self._kept_action))(rows.action)
            feedback = feedback_of(kept, rows.reward, rows.first)
            return self.apply(memory, rows.observation, rows.first, feedback, key)

        if isinstance(observation, Window):
            start = jax.vmap(self.network.initial_carry, axis_size=observation.first.shape[1])
            return observation.unrolled(run, start())
        first = jnp.ones(jax.tree.leaves(observation)[0].shape[:2], bool)
        return self.apply(self.network.initial_carry(), observation, first, key=key)[1]

    def apply(
        self,
        memory: PyTree,
        observation: PyTree,
        first: Array,
        feedback: Array | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[PyTree, Outputs]:
        """Run the network from `memory` over raw observations `[T, B, ...]`, and mask actions.

        Noisy layers draw from `key`, as Flax's "noise" stream.
        """
        seen = self.encode(observation)
        is_bits = (
            isinstance(self.spec.observation, Box) and jnp.result_type(observation) == jnp.bool
        )
        is_raw = self.params.observation_statistics is None
        if is_bits and is_raw and getattr(self.network, "_takes_bits", False):
            seen = jnp.reshape(observation, seen.shape)
        inputs = inputs_of(self.spec, seen, first, feedback)
        weights, now = self.params.weights, modes.mode_of(self.params.weights)
        applied = modes.apply(self.network, weights, memory, inputs, now=now, noise=key)
        memory, (distribution, value) = applied
        if self.network._has_own_heads and self.spec.scales_own_heads:
            distribution = in_bounds(distribution, self.spec.action)
        if self.spec.has_action_mask:
            distribution = with_mask(distribution, observation[ACTION_MASK], self.spec.action)
            if isinstance(distribution, EpsilonGreedy):  # whose value is the best allowed action's
                value = distribution.values.max(-1)
        return memory, Outputs(distribution, value)

    def checked(self, observation: PyTree) -> PyTree:
        """One observation as arrays, if it has the shapes that the policy trained on."""

        def check(space: Any, x: Any) -> Array:
            # JAX would wrap a NumPy int64 around to 32 bits on its way to a float.
            is_numpy = isinstance(x, np.ndarray | np.generic)
            x = jnp.asarray(x.astype(space.dtype) if is_numpy else x)
            if x.shape != space.shape:
                raise ConfigError(
                    f"observation has shape {x.shape}, but the policy takes one of shape "
                    f"{space.shape}; for a batch, use jax.vmap(policy.act)"
                )
            return x

        spaces = self.spec.observation
        return jax.tree.map(check, spaces, arranged(spaces, observation))

    def _respond(
        self, observation: PyTree, carry: PyTree, key: PRNGKeyArray, greedy: bool, reward: Any
    ) -> tuple[Any, PyTree]:
        """`act`, on what an adapted environment gives."""
        return self.act(observation, carry, key, greedy=greedy, reward=reward)

    def _blank_action(self) -> Array | None:
        size = self.spec.action.size
        return jnp.zeros(size, jnp.float32) if self.network.takes_feedback else None

    def _kept_action(self, action: Array) -> Array | None:
        """What the next step's feedback needs of `action`."""
        return as_features(action, self.spec.action) if self.network.takes_feedback else None

    def _play(
        self, observation: PyTree, carry: PyTree, reward: ArrayLike
    ) -> tuple[PyTree, Outputs]:
        memory, action = carry if self.network.takes_feedback else (carry, None)
        first = jnp.array(False)
        return self._step(
            memory, self.checked(observation), first, feedback_of(action, reward, first)
        )

    def _step(
        self,
        carry: PyTree,
        observation: PyTree,
        first: Array,
        feedback: Any = None,
        key: Any = None,
    ) -> tuple[PyTree, Outputs]:
        """Run on one raw observation of one environment."""
        carry = jax.tree.map(lambda x: x[None], carry)
        inputs = jax.tree.map(lambda x: x[None, None], (observation, first, feedback))
        carry, outputs = self.apply(carry, *inputs, key=key)  # type: ignore[misc]
        return jax.tree.map(lambda x: x[0], carry), jax.tree.map(lambda x: x[0, 0], outputs)


def at_home(policy: Policy, env: str | None, options: Mapping[str, Any], moved: Any) -> Policy:
    home = Home(env, repr(sorted(options.items())), options)
    is_plain = not (options or moved)
    return policy if is_plain else dataclasses.replace(policy, home=home, moved=moved or None)


def inputs_of(spec: Spec, encoded: PyTree, first: Array, feedback: Array | None) -> Inputs:
    """Privileged vectors are emptied and not dropped, so that one torso fits actor and critic."""
    if not spec.privileged:
        return Inputs(encoded, first, feedback)
    emptied = {name: encoded[name][..., :0] for name in spec.privileged}
    return Inputs(encoded | emptied, first, feedback, encoded)


def feedback_of(action: Array | None, reward: ArrayLike, first: Array) -> Array | None:
    """`Inputs.feedback`, from a kept action. An episode's first observation has none."""
    if action is None:
        return None
    return masked(jnp.concatenate([action, jnp.float32(reward)[..., None]], -1), ~first)


def encode(
    spec: Spec, observation: PyTree, statistics: PyTree = None, network: Network | None = None
) -> PyTree:
    """What a network sees: discrete entries one-hot, and arrays normalised if asked."""

    def encode_array(space: Any, x: Array, running: RunningStatistics | None = None) -> Array:
        if isinstance(space, Discrete):
            return jax.nn.one_hot(x.astype(jnp.int32) - space.start, space.size, dtype=jnp.float32)
        if isinstance(space, MultiDiscrete):
            return _one_hot(space, x.astype(jnp.int32))
        if isinstance(space, Codes) and not getattr(network, "_takes_codes", False):
            parts = [x[..., i, None] == np.arange(size) for i, size in enumerate(space.sizes)]
            return jnp.concatenate(parts, -1, jnp.float32)
        if running is not None:
            return running.normalize(x.astype(jnp.float32), limit=OBSERVATION_LIMIT)
        # Every torso takes uint8 with several axes for pixels.
        return x.astype(
            jnp.int32 if isinstance(space, Box) and space.holds == "counts" else space.dtype
        )

    trees = (observation,) if statistics is None else (observation, statistics)
    return jax.tree.map(encode_array, spec.observation, *trees)


def _one_hot(space: MultiDiscrete, x: Array) -> Array:
    """A board of like cells gets a channel per option. Otherwise, all options are in one row."""
    x = x - np.reshape(space.starts, space.shape) if space.starts else x
    if len(space.shape) > 1 and len(set(space.sizes)) == 1:
        return jax.nn.one_hot(x, space.sizes[0], dtype=jnp.float32)
    flat = x.reshape(*x.shape[: x.ndim - len(space.shape)], len(space.sizes))
    starts = jnp.repeat(np.cumsum(space.sizes) - space.sizes, np.array(space.sizes))
    spread = jnp.repeat(flat, np.array(space.sizes), -1)
    return (spread + starts == jnp.arange(space.size)).astype(jnp.float32)
