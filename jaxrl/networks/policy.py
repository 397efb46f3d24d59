"""A network with its weights and its normaliser: everything needed to act."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import ACTION_MASK, Codes, Discrete, Space, Spec
from jaxrl.networks.actions import with_mask
from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.ops.statistics import RunningStatistics

OBSERVATION_LIMIT = 10.0


class Params(NamedTuple):
    weights: PyTree
    observation_statistics: PyTree  # one RunningStatistics per observation array, or None


@struct.dataclass
class Policy:
    """A trained policy. It is a pytree, so it passes through `jit` and `vmap`."""

    params: Params
    network: Network = struct.field(pytree_node=False)
    spec: Spec = struct.field(pytree_node=False)

    def initial_carry(self) -> PyTree:
        """The memory to start each episode with."""
        return self.network.initial_carry()

    def act(
        self, observation: PyTree, carry: PyTree, key: PRNGKeyArray, *, greedy: bool = False
    ) -> tuple[Array, PyTree]:
        """The action for one observation, within the action space's bounds, and the next carry."""
        carry, outputs = self._step(carry, self._checked(observation), jnp.array(False))
        action = outputs.distribution.mode() if greedy else outputs.distribution.sample(key)
        return self.spec.env_action(action), carry

    def value(self, observation: PyTree, carry: PyTree) -> Array:
        """The critic's estimate for one observation, in normalised units if it trained on them."""
        return self._step(carry, self._checked(observation), jnp.array(False))[1].value

    @property
    def _actor(self) -> "Policy":
        """The part that picks the actions, where a subclass has several."""
        return self

    def _unroll(self, carry: PyTree, observation: PyTree, first: Array) -> tuple[PyTree, Outputs]:
        """Run over raw observations `[T, B, ...]`."""
        statistics = self.params.observation_statistics
        inputs = Inputs(encode(self.spec, observation, statistics, self.network), first)
        applied: PyTree = self.network.apply({"params": self.params.weights}, carry, inputs)
        carry, (distribution, value) = applied
        if self.spec.has_action_mask:
            distribution = with_mask(distribution, observation[ACTION_MASK], self.spec.action)
        return carry, Outputs(distribution, value)

    def _step(self, carry: PyTree, observation: PyTree, first: Array) -> tuple[PyTree, Outputs]:
        """Run on one raw observation of one environment."""
        carry = jax.tree.map(lambda x: x[None], carry)
        observation, first = jax.tree.map(lambda x: x[None, None], (observation, first))
        carry, outputs = self._unroll(carry, observation, first)
        return jax.tree.map(lambda x: x[0], carry), jax.tree.map(lambda x: x[0, 0], outputs)

    def _checked(self, observation: PyTree) -> PyTree:
        def check(space: Space, x: Array) -> Array:
            x = jnp.asarray(x)
            if x.shape != space.shape:
                raise ConfigError(
                    f"observation has shape {x.shape}, but the policy takes one of shape "
                    f"{space.shape}; for a batch, use jax.vmap(policy.act)"
                )
            return x

        return jax.tree.map(check, self.spec.observation, observation)


def encode(spec: Spec, observation: PyTree, statistics: PyTree = None, network: Network | None = None) -> PyTree:
    """What a network sees: discrete entries one-hot, and arrays normalised if asked."""

    def encode_array(
        space: Space | Codes, x: Array, running: RunningStatistics | None = None
    ) -> Array:
        if isinstance(space, Discrete):
            return jax.nn.one_hot(x, space.size, dtype=jnp.float32)
        if isinstance(space, Codes) and not getattr(network, "_takes_codes", False):
            parts = [x[..., i, None] == np.arange(size) for i, size in enumerate(space.sizes)]
            return jnp.concatenate(parts, -1, jnp.float32)
        if running is None:
            return x.astype(space.dtype)
        return running.normalize(x.astype(jnp.float32), limit=OBSERVATION_LIMIT)

    trees = (observation,) if statistics is None else (observation, statistics)
    return jax.tree.map(encode_array, spec.observation, *trees)
