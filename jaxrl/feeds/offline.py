"""Learning from a dataset alone."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.off_policy import OfflineConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, Packed
from jaxrl.feeds.buffer import Buffer
from jaxrl.feeds.feed import Collected, EpisodeTotals, Feed, Learn, Player
from jaxrl.feeds.replay import drawing
from jaxrl.ops.kernels.threefry import sibling_key


class Offline(Feed):
    """Each update gives `learn` one batch of `Transitions` from the dataset, and plays nothing.

    Give it the actor's `recurrent`, so that a network with memory gets sequences.
    """

    together = 32

    def __init__(self, config: OfflineConfig, context: Context, *, recurrent: bool = False) -> None:
        if not isinstance(config, OfflineConfig):
            raise ConfigError("feeds.Offline needs a Config that subclasses extend.OfflineConfig")
        super().__init__(1)
        self._dataset, self._devices = context.dataset, config.num_devices
        self._size = config.batch_size // config.num_devices
        self.buffer = Buffer(0, **drawing(config, recurrent))

    def collect(self, player: Player, actors: Any, update: Any, spare: Any) -> Collected:
        zero = jnp.zeros(1, jnp.float32)
        return Collected(actors, None, EpisodeTotals(zero + 1 / self._devices, *[zero] * 4))

    def serve(
        self, learn: Learn, state: Any, stored: None, rollout: Any, key: PRNGKeyArray
    ) -> tuple[Any, None, Packed]:
        batch = self._dataset.sample(self.buffer, sibling_key(key), self._size)
        return super().serve(learn, state, stored, batch, key)
