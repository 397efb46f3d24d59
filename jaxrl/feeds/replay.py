"""Learning from batches that are drawn from a buffer of past rollouts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxrl.core.config.off_policy import ReplayConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, Packed, Trajectory
from jaxrl.feeds.buffer import Buffer, Stored
from jaxrl.feeds.feed import Learn
from jaxrl.feeds.rollouts import Rollouts
from jaxrl.ops.kernels.sparse import repeat_if, select


class Replay(Rollouts):
    """Each rollout goes into a `Buffer`, and `learn` then gets `num_batches` of `Transitions`.

    Each device keeps and draws from its own environments' rows. Until the buffer has
    `warm_up_steps`, nothing is learned and its metrics are NaN. With a `priority_exponent`, `learn`
    must return each transition's error as the metric "priority", an array `[1, N]`. With
    `keeps_extras`, a batch also has what `act` recorded, such as a recurrent network's memory.
    """

    def __init__(
        self,
        config: ReplayConfig,
        context: Context,
        priority_exponent: Any = None,
        *,
        keeps_extras: bool = False,
    ) -> None:
        if not isinstance(config, ReplayConfig):
            raise ConfigError("feeds.Replay needs a Config that subclasses extend.ReplayConfig")
        super().__init__(config.rollout_length)
        self.together = max(32 // self.length, 1)
        self._count, self._size = config.num_batches, config.batch_size // config.num_devices
        self._warm_rows, stack = config.warm_up_updates * self.length, context.frame_stack
        rollouts = max(config.buffer_size / config.steps_per_update, 1 + stack / self.length)
        capacity = math.ceil(rollouts) * self.length
        self.buffer = Buffer(
            capacity, config.gamma, config.n_step, stack, priority_exponent, keeps_extras
        )

    def init(self, like: Trajectory) -> Stored:
        return self.buffer.init(like)

    def is_learning(self, stored: Stored) -> Array:
        return stored.size[0] >= self._warm_rows

    def serve(
        self, learn: Learn, state: Any, stored: Stored, rollout: Trajectory, key: PRNGKeyArray
    ) -> tuple[Any, Stored, Packed]:
        def step(index: Array, loop: tuple[Any, Stored, Array], is_warm: Array) -> Any:
            state, ranks, sums = loop
            now = stored._replace(tree=ranks.tree, highest=ranks.highest)
            batch = self.buffer.sample(now, keys[index, 0], self._size)
            new, metrics, errors = learn(state, batch, keys[index, 1])
            if ranks.tree is not None:
                if errors is None:
                    raise ConfigError("learn must return the metric 'priority', an array [1, N]")
                learned = batch._replace(valid=batch.valid & is_warm)
                ranks = self.buffer.prioritize(ranks, learned, errors)
            state, sums = select(is_warm, (new, sums + metrics.array), (state, sums))
            return state, ranks, sums

        stored = self.buffer.add(stored, rollout)
        # Given keys for one batch only, XLA draws it before the loop, from a copy of the buffer.
        shape = (max(self._count, 2), 2, *jax.random.key_data(key).shape)
        bits = jax.random.bits(key, shape, jnp.uint32)
        keys = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))
        batch = jax.eval_shape(lambda: self.buffer.sample(stored, key, self._size))
        like = jax.eval_shape(learn, state, batch, key)[1]
        # The rows stay out of the loop's state, so that nothing is tempted to copy them.
        start = (state, stored._replace(rows=None), jnp.zeros_like(like.array))  # type: ignore[arg-type]
        state, ranks, sums = repeat_if(self.is_learning(stored), self._count, step, start)
        means = Packed(sums / jnp.where(like.is_total, 1, self._count), like.names)
        return state, ranks._replace(rows=stored.rows), means
