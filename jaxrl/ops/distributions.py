"""Action distributions. Each is a pytree, with any number of leading batch axes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.ops.kernels.choices import log_softmax, sum_choices

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_NEARLY_1 = 1 - 2**-24
_NODES, _WEIGHTS = np.array(np.polynomial.hermite_e.hermegauss(12), np.float32)


class Categorical(NamedTuple):
    """A choice among `A` actions. A logit of `-inf` is an action that is never taken."""

    logits: Float[Array, "*batch A"]

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*batch"]:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Int[Array, "*batch"]:
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        # A masked sum fuses with its neighbours. Indexing would put a scatter in the gradient.
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return sum_choices(jnp.where(chosen, log_softmax(self.logits), 0))

    def entropy(self) -> Float[Array, "*batch"]:
        log_p = log_softmax(self.logits)
        return -_expectation(log_p, log_p)

    def kl_divergence(self, other: "Categorical") -> Float[Array, "*batch"]:
        """KL(self || other)."""
        log_p = log_softmax(self.logits)
        return _expectation(log_p, log_p - log_softmax(other.logits))


class EpsilonGreedy(NamedTuple):
    """The action of the greatest value, or with chance `epsilon` any whose value is not `-inf`."""

    values: Float[Array, "*batch A"]
    epsilon: Float[Array, "*#batch"]
    logits: Float[Array, "*batch A K"] | None = None  # if values are means over `K` returns

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*batch"]:
        return self._categorical.sample(key)

    def mode(self) -> Int[Array, "*batch"]:
        return jnp.argmax(self.values, axis=-1)

    def log_prob(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        return self._categorical.log_prob(action)

    def value_of(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
        chosen = action[..., None] == jnp.arange(self.values.shape[-1])
        return sum_choices(jnp.where(chosen, self.values, 0))

    def logits_of(self, action: Int[Array, "*batch"]) -> Float[Array, "*batch K"]:
        chosen = action[..., None] == jnp.arange(self.values.shape[-1])
        return jnp.where(chosen[..., None], self.logits, 0).sum(-2)  # type: ignore[arg-type]

    @property
    def _categorical(self) -> Categorical:
        allowed, epsilon = self.values != -jnp.inf, self.epsilon[..., None]
        is_best = self.mode()[..., None] == jnp.arange(self.values.shape[-1])
        chances = epsilon * allowed / allowed.sum(-1, keepdims=True) + (1 - epsilon) * is_best
        return Categorical(jnp.log(chances))


class MultiCategorical(NamedTuple):
    """`K` independent choices. Those with fewer than `A` options end in logits of `-inf`."""

    logits: Float[Array, "*batch K A"]

    def sample(self, key: PRNGKeyArray) -> Int[Array, "*batch K"]:
        return Categorical(self.logits).sample(key)

    def mode(self) -> Int[Array, "*batch K"]:
        return Categorical(self.logits).mode()

    def log_prob(self, action: Int[Array, "*batch K"]) -> Float[Array, "*batch"]:
        return Categorical(self.logits).log_prob(action).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return Categorical(self.logits).entropy().sum(-1)

    def kl_divergence(self, other: "MultiCategorical") -> Float[Array, "*batch"]:
        """KL(self || other)."""
        return Categorical(self.logits).kl_divergence(Categorical(other.logits)).sum(-1)


class DiagonalGaussian(NamedTuple):
    """`A` independent normal variables. `log_std` broadcasts against `mean`."""

    mean: Float[Array, "*batch A"]
    log_std: Float[Array, "*#batch A"]

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*batch A"]:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Float[Array, "*batch A"]:
        return self.mean

    def log_prob(self, action: Float[Array, "*batch A"]) -> Float[Array, "*batch"]:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -(0.5 * jnp.square(z) + self.log_std + _HALF_LOG_TWO_PI).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return jnp.broadcast_to(self.log_std + _HALF_LOG_TWO_PI + 0.5, self.mean.shape).sum(-1)

    def kl_divergence(self, other: "DiagonalGaussian") -> Float[Array, "*batch"]:
        """KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.square(z) + jnp.expm1(2 * log_ratio)) - log_ratio).sum(-1)


class SquashedGaussian(NamedTuple):
    """The tanh of a `DiagonalGaussian`, stretched from ±1 to `centre ± half_range`.

    With a `log_std` of `-inf` it is deterministic.
    """

    mean: Float[Array, "*batch A"]
    log_std: Float[Array, "*#batch A"]
    centre: Float[Array, "*#batch A"]
    half_range: Float[Array, "*#batch A"]

    def squash(
        self, noise: Float[Array, "*batch A"]
    ) -> tuple[Float[Array, "*batch A"], Float[Array, "*batch"]]:
        """The action within ±1 that standard normal `noise` gives, and its log-density there."""
        u = self.mean + jnp.exp(self.log_std) * noise
        log_density = -(0.5 * jnp.square(noise) + self.log_std + _HALF_LOG_TWO_PI) - _log_slope(u)
        return jnp.tanh(u), log_density.sum(-1)

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*batch A"]:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.centre + self.half_range * self.squash(noise)[0]

    def mode(self) -> Float[Array, "*batch A"]:
        """The squashed mean."""
        return self.centre + self.half_range * jnp.tanh(self.mean)

    def log_prob(self, action: Float[Array, "*batch A"]) -> Float[Array, "*batch"]:
        """In the action's own units. One on a bound counts as the nearest float32 inside it."""
        u = jnp.arctanh(jnp.clip((action - self.centre) / self._width, -_NEARLY_1, _NEARLY_1))
        log_density = self.squash((u - self.mean) * jnp.exp(-self.log_std))[1]
        return log_density - jnp.log(self._width).sum(-1)

    def entropy(self) -> Float[Array, "*batch"]:
        """By Gauss-Hermite quadrature, which is within 0.01 for deviations up to 2."""
        u = self.mean[..., None] + jnp.exp(self.log_std)[..., None] * _NODES
        stretch = (_log_slope(u) * _WEIGHTS).sum(-1) / _WEIGHTS.sum() + jnp.log(self._width)
        return DiagonalGaussian(*self[:2]).entropy() + stretch.sum(-1)

    def kl_divergence(self, other: "SquashedGaussian") -> Float[Array, "*batch"]:
        """KL(self || other), between the same bounds."""
        return DiagonalGaussian(*self[:2]).kl_divergence(DiagonalGaussian(*other[:2]))

    @property
    def _width(self) -> Array:
        """A number whose bounds are equal counts as one that was not stretched."""
        return jnp.where(self.half_range > 0, self.half_range, 1)


class Hybrid(NamedTuple):
    """`K` choices beside `N` normal variables. An action is one float vector, choices first."""

    logits: Float[Array, "*batch K A"]
    mean: Float[Array, "*batch N"]
    log_std: Float[Array, "*#batch N"]

    def sample(self, key: PRNGKeyArray) -> Float[Array, "*batch M"]:
        (choices, numbers), keys = self._parts, jax.random.split(key)
        samples = [choices.sample(keys[0]), numbers.sample(keys[1])]
        return jnp.concatenate(samples, -1, self.mean.dtype)

    def mode(self) -> Float[Array, "*batch M"]:
        return jnp.concatenate([part.mode() for part in self._parts], -1, self.mean.dtype)

    def log_prob(self, action: Float[Array, "*batch M"]) -> Float[Array, "*batch"]:
        (choices, numbers), count = self._parts, self.logits.shape[-2]
        chosen = action[..., :count].astype(jnp.int32)
        return choices.log_prob(chosen) + numbers.log_prob(action[..., count:])

    def entropy(self) -> Float[Array, "*batch"]:
        return self._parts[0].entropy() + self._parts[1].entropy()

    def kl_divergence(self, other: "Hybrid") -> Float[Array, "*batch"]:
        """KL(self || other)."""
        (choices, numbers), others = self._parts, other._parts
        return choices.kl_divergence(others[0]) + numbers.kl_divergence(others[1])

    @property
    def _parts(self) -> tuple[MultiCategorical, DiagonalGaussian]:
        return MultiCategorical(self.logits), DiagonalGaussian(self.mean, self.log_std)


Distribution = Categorical | MultiCategorical | DiagonalGaussian | Hybrid


def _log_slope(u: Array) -> Array:
    """log(1 - tanh(u)²), in a form that stays exact at the bounds."""
    return 2 * (math.log(2) - abs(u) - jnp.log(1 + jnp.exp(-2 * abs(u))))


def _expectation(log_p: Array, x: Array) -> Array:
    # An impossible action adds 0, not 0 * inf.
    return sum_choices(jnp.exp(log_p) * jnp.where(log_p == -jnp.inf, 0, x))
