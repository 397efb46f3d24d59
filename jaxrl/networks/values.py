"""The heads and the critics of the algorithms that learn Q-values."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Window
from jaxrl.networks import modes
from jaxrl.networks.actor_critic import Core, blank_memory, over_frames
from jaxrl.networks.interface import Inputs, Outputs
from jaxrl.networks.layers import GAIN, Linear
from jaxrl.networks.policy import Policy
from jaxrl.ops import EpsilonGreedy, SquashedGaussian


class NoisyLinear(nn.Module):
    """A dense layer with learned, factorised noise on its weights (Fortunato et al., 2018).

    Each row draws its own noise if the policy is given a key, and there is none otherwise.
    """

    size: int
    gain: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y, width = Linear(self.size, self.gain, name="mean")(x), x.shape[-1]
        start = nn.initializers.constant(0.5 / math.sqrt(width))
        scales = self.param("scales", start, (self.size, width + 1), jnp.float32)
        if not self.has_rng("noise"):
            return y
        noise = jax.random.normal(self.make_rng("noise"), (*x.shape[:-1], width + self.size))
        inputs, outputs = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [width], -1)
        return y + outputs * ((x * inputs) @ scales[:, :-1].T + scales[:, -1])


class QHead(nn.Module):
    """A value for each action, as an `ops.EpsilonGreedy` that never explores.

    With `atoms`, each value is the mean of a distribution over those returns. `dueling` adds a
    stream for the state's own value (Wang et al., 2016). Each stream has `hidden_sizes`.
    """

    num_actions: int
    hidden_sizes: tuple[int, ...] = ()
    dueling: bool = False
    noisy: bool = False
    atoms: tuple[float, ...] = ()

    @nn.compact
    def __call__(self, features: Float[Array, "T B F"]) -> Outputs:
        def stream(name: str, count: int) -> Array:
            x, layer = features, NoisyLinear if self.noisy else Linear
            for index, size in enumerate(self.hidden_sizes):
                x = nn.relu(layer(size, GAIN, name=f"{name}_{index}")(x))
            x = layer(count * max(len(self.atoms), 1), 1.0, name=name)(x)
            return x.reshape(*x.shape[:2], count, -1)

        outputs = stream("actions", self.num_actions)
        if self.dueling:
            outputs += stream("state", 1) - outputs.mean(-2, keepdims=True)
        values = mean_of(outputs, self.atoms)
        best, logits = values.max(-1), outputs if self.atoms else None
        return Outputs(EpsilonGreedy(values, jnp.zeros_like(best), logits), best)  # type: ignore[arg-type]


class BoundedHead(nn.Module):
    """An `ops.SquashedGaussian`, which without `log_std_range` is deterministic. Its value is 0."""

    centre: tuple[float, ...]
    half_range: tuple[float, ...]
    log_std_range: tuple[float, float] | None

    @nn.compact
    def __call__(self, features: Float[Array, "T B F"]) -> Outputs:
        size, log_std = len(self.centre), -jnp.inf
        outputs = Linear(size * (2 if self.log_std_range else 1), 0.01, name="actions")(features)
        if self.log_std_range:
            low, high = self.log_std_range
            log_std = low + (high - low) * jax.nn.sigmoid(2 * outputs[..., size:])  # type: ignore[assignment]
        fields: Any = (outputs[..., :size], log_std, *np.float32([self.centre, self.half_range]))  # type: ignore[arg-type, misc]
        distribution = SquashedGaussian(*jnp.broadcast_arrays(*fields))
        return Outputs(distribution, jnp.zeros(features.shape[:2], jnp.float32))  # type: ignore[arg-type]


class Critic(nn.Module):
    """`mlp` on an action, joined with the observation or with what `torso` makes of it."""

    torso: nn.Module | None
    mlp: nn.Module
    size: int

    @nn.compact
    def __call__(self, observations: PyTree, actions: Float[Array, "N A"]) -> Float[Array, "N K"]:
        seen = observations if self.torso is None else self.torso(observations)
        return Linear(self.size, 1.0, name="value")(self.mlp((seen, actions)).astype(jnp.float32))


class OwnCritic(nn.Module):
    """A user's module of observations and actions."""

    module: nn.Module
    size: int

    @nn.compact
    def __call__(self, observations: PyTree, actions: Float[Array, "N A"]) -> Float[Array, "N K"]:
        values, count = self.module(observations, actions), len(actions)
        if jnp.shape(values) not in ((count, self.size), (count,) * (self.size == 1)):
            raise ConfigError(
                f"it gives {jax.tree.map(jnp.shape, values)} for N = {count} observations and "
                f"actions, but must give [N, num_atoms] = {(count, self.size)}, or [N] for one"
            )
        return values.reshape(count, self.size).astype(jnp.float32)


class RecurrentCritic(nn.Module):
    """`critic` on the features of `torso`, and on what a core of its own remembers of them."""

    torso: nn.Module
    kind: str
    size: int
    critic: Critic

    @nn.compact
    def __call__(self, window: Window, actions: Float[Array, "T N A"]) -> Float[Array, "T N K"]:
        def run(memory: PyTree, rows: Window) -> PyTree:
            x = over_frames(self.torso, Inputs(rows.observation, rows.first)).astype(jnp.float32)
            memory, recalled = core(memory, x, rows.first)
            return memory, (x, recalled)

        core, start = (
            Core(self.kind, self.size),
            blank_memory(self.kind, actions.shape[1], self.size),
        )
        rows = Inputs((window.unrolled(run, start), actions), window.rows)
        return over_frames(lambda pair: self.critic(*pair), rows)


@struct.dataclass
class JudgedPolicy(Policy):
    """A policy for continuous actions, whose value is a critic's for its likeliest action."""

    critic: nn.Module = struct.field(pytree_node=False)
    atoms: tuple[float, ...] = struct.field(pytree_node=False)

    def value(self, observation: PyTree, carry: PyTree, *, reward: ArrayLike = 0.0) -> Array:
        if self.params.critic is None:
            raise ConfigError(
                "this policy has no critic; pass your own to load_policy as critic=, or have its "
                "algorithm keep one with Critics.attached"
            )
        if isinstance(self.critic, RecurrentCritic):
            raise ConfigError(
                "this policy's critic has a memory of its own, which acting does not keep; read "
                "the metric `value`"
            )
        rows = jax.tree.map(lambda x: x[None, None], self.checked(observation))
        distribution: Any = self.look(rows).distribution
        inputs = jax.tree.map(lambda x: x[0], (self.encode(rows), jnp.tanh(distribution.mean)))
        outputs: Any = modes.apply(self.critic, self.params.critic, *inputs, now=None)
        return self.params.in_task_units(mean_of(outputs[0], self.atoms))


def mean_of(outputs: Float[Array, "*rows K"], atoms: tuple[float, ...]) -> Float[Array, "*rows"]:
    """The value that logits over `atoms` stand for. Without atoms, `K` is 1."""
    if not atoms:
        return outputs[..., 0]
    return (jax.nn.softmax(outputs) * np.array(atoms, np.float32)).sum(-1)
