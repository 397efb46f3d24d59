"""Networks put together from a torso, an optional core and two heads."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxrl.core.spaces import Space
from jaxrl.networks.heads import distribution_of, outputs_of
from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.networks.mazes import MazeCNN
from jaxrl.networks.surroundings import MazeMLP
from jaxrl.networks.torsos import MLP
from jaxrl.ops import masked
from jaxrl.ops.distributions import DiagonalGaussian, Distribution, Hybrid


class ActorCritic(Network):
    """Torso, core and head, once for both outputs or once for each."""

    torsos: dict[str, nn.Module]  # "shared", or "actor" and "critic"
    action_space: Space
    recurrent: str
    recurrent_size: int
    head: nn.Module | None = None
    critic_head: nn.Module | None = None
    squashes: bool = False
    has_std_head: bool = False
    _has_own_heads = False

    @property
    def _takes_codes(self) -> bool:
        """Whether a maze's cells should come as integers, and not one-hot."""
        return all(isinstance(torso, MazeCNN | MazeMLP) for torso in self.torsos.values())

    @property
    def _takes_bits(self) -> bool:
        """Whether numbers that are stored as booleans should come as such, and not as floats."""
        return all(type(torso) is MLP for torso in self.torsos.values())

    @property
    def _has_plain_critic(self) -> bool:
        """Whether values come from an MLP of their own, with no memory."""
        return type(self.torsos.get("critic")) is MLP and self.recurrent == "none"

    @nn.nowrap
    def initial_carry(self) -> PyTree:
        return dict.fromkeys(self.torsos, blank_memory(self.recurrent, self.recurrent_size))

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, Outputs]:
        features, carry = {}, dict(carry)
        for name, torso in self.torsos.items():
            is_privileged = name == "critic" and inputs.privileged is not None
            seen = inputs.privileged if is_privileged else inputs.observation
            x = over_frames(torso, inputs._replace(observation=seen)).astype(jnp.float32)
            if self.recurrent != "none":
                core = Core(self.recurrent, self.recurrent_size, name=f"core_{name}")
                carry[name], x = core(carry[name], x, inputs.first)
            features[name] = x
        return carry, outputs_of(self, *(features.get(name, x) for name in ("actor", "critic")))


class FeedForward(Network):
    """A user's module that returns `(logits, mean or distribution, value)` by itself."""

    module: nn.Module
    action_space: Space

    @nn.compact
    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, Outputs]:
        def forward(observations: PyTree) -> Outputs:
            policy, value = self.module(observations)
            if not isinstance(policy, Distribution):
                policy = distribution_of(self, policy, self.action_space)
            # A shared `log_std` needs a row per frame before the frames are unfolded.
            if isinstance(policy, DiagonalGaussian | Hybrid):
                policy = policy._replace(
                    log_std=jnp.broadcast_to(policy.log_std, policy.mean.shape)
                )
            return Outputs(policy, value[:, 0] if value.shape[1:] == (1,) else value)

        return carry, over_frames(forward, inputs)


def over_frames(function: Any, inputs: Inputs) -> Any:
    """Apply `function` to all `T * B` frames as one batch."""
    rows = inputs.first
    frames = jax.tree.map(lambda x: x.reshape(rows.size, *x.shape[2:]), inputs.observation)
    return jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), function(frames))


def blank_memory(kind: str, *shape: int) -> PyTree:
    zeros = jnp.zeros(shape, jnp.float32)
    return {"none": (), "gru": zeros, "lstm": (zeros, zeros)}[kind]


class Core(nn.Module):
    """An LSTM or GRU that forgets at each episode's start. Only it is scanned over time."""

    kind: str
    size: int

    @nn.compact
    def __call__(
        self, memory: PyTree, features: Float[Array, "T B F"], first: Bool[Array, "T B"]
    ) -> tuple[PyTree, Float[Array, "T B H"]]:
        def step(cell: nn.Module, memory: PyTree, row: tuple[Array, Array]) -> PyTree:
            features_t, first_t = row
            return cell(masked(memory, ~first_t), features_t)

        cell = (nn.GRUCell if self.kind == "gru" else nn.OptimizedLSTMCell)(self.size, name="cell")
        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(cell, memory, (features, first))
