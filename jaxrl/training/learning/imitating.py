"""The actor of the algorithms that learn to repeat the actions in a dataset."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.core.config.off_policy import CriticConfig
from jaxrl.core.config.parts import TorsoConfig
from jaxrl.core.records import Context
from jaxrl.networks.building import build_network
from jaxrl.networks.heads import as_features, can_squash, frame_of
from jaxrl.ops import DiagonalGaussian, SquashedGaussian
from jaxrl.training.learning.actors import NetworkActor
from jaxrl.training.learning.critics import critic_network


class Imitator(NetworkActor):
    """An actor for any actions. With `squashes`, those with bounds are a `SquashedGaussian`.

    With a `CriticConfig`, its value has a torso of its own, and it can be given to `Critics`.
    """

    def __init__(self, config: TorsoConfig, context: Context, *, squashes: bool = True) -> None:
        has_critics, space = isinstance(config, CriticConfig), context.spec.action
        network = build_network(config, context.spec, context.network, shared=not has_critics)
        self._frame = frame_of(space, "", "") if can_squash(space) else None
        if squashes and self._frame and not network._has_own_heads:
            network = network.clone(squashes=True)
        super().__init__(config, context, network, None)
        if isinstance(config, CriticConfig):
            self.critic = critic_network(config, context, network)

    def surprise(self, distribution: Any, action: Array) -> Float[Array, "T B"]:
        """`-log_prob(action)`. A squashed Gaussian counts as a plain one around its mode.

        Its own density would make far too much of actions on a bound, where controllers often are.
        """
        if isinstance(distribution, SquashedGaussian):
            around = DiagonalGaussian(jnp.tanh(distribution.mean), distribution.log_std)
            return -around.log_prob(self.to_unit(action))
        return -distribution.log_prob(action)

    def to_unit(self, action: Array) -> Float[Array, "T B A"]:
        """Actions that were taken, with any bounds at ±1 and any choices one-hot."""
        if self._frame is None:
            return jax.vmap(jax.vmap(lambda x: as_features(x, self._spec.action)))(action)
        centre, half_range = self._frame
        return (action - centre) / np.where(half_range > 0, half_range, 1)
