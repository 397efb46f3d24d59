"""Learning from batches that are drawn from a buffer of past rollouts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl.core.config.off_policy import ReplayConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, Packed, Trajectory
from jaxrl.feeds.buffer import Buffer, Stored, Transitions
from jaxrl.feeds.feed import Learn
from jaxrl.feeds.hindsight import Hindsight
from jaxrl.feeds.rollouts import Rollouts
from jaxrl.ops.kernels.sparse import repeat_if, select


class Replay(Rollouts):
    """Each rollout goes into a `Buffer`, and `learn` then gets `num_batches` of `Transitions`.

    Each device keeps and draws from its own environments' rows. Until the buffer has
    `warm_up_steps`, nothing is learned and its metrics are NaN. With a `priority_exponent`, `learn`
    must return each transition's error as the metric "priority", an array `[1, N]`. With
    `keeps_extras`, a batch also has what `act` recorded, such as a recurrent network's memory.

    Give it the actor's `recurrent`, so that a network with memory gets sequences. The config's
    `demonstrations` and `hindsight_goals` need nothing more.
    """

    def __init__(
        self,
        config: ReplayConfig,
        context: Context,
        priority_exponent: Any = None,
        *,
        keeps_extras: bool = False,
        recurrent: bool = False,
    ) -> None:
        if not isinstance(config, ReplayConfig):
            raise ConfigError("feeds.Replay needs a Config that subclasses extend.ReplayConfig")
        super().__init__(config.rollout_length)
        self.together = max(32 // self.length, 1)
        self._count, self._size = config.num_batches, config.batch_size // config.num_devices
        self._warm_rows, stack = config.warm_up_updates * self.length, context.frame_stack
        rollouts = max(config.buffer_size / config.steps_per_update, 1 + stack / self.length)
        capacity = math.ceil(rollouts) * self.length
        self._dataset, self._demonstrations = context.dataset, config.demonstrations
        if recurrent and (context.goals or context.may_wait):
            other = (
                "hindsight_goals" if context.goals else "a VectorEnv that resets in the same step"
            )
            raise ConfigError(f"a network with memory cannot replay {other}; leave one of them out")
        self.buffer = Buffer(
            capacity,
            frame_stack=stack,
            priority_exponent=priority_exponent,
            keeps_extras=keeps_extras,
            may_wait=context.may_wait,
            hindsight=context.goals and Hindsight(context.goals, config.hindsight_goals),
            **drawing(config, recurrent),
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
            own = self.buffer.sample(now, keys[index, 0], self._size)
            batch, is_shown = self._with_demonstrations(own, keys[index, 0])
            new, metrics, errors = learn(state, batch, keys[index, 1])
            if ranks.tree is not None:
                if errors is None:
                    raise ConfigError("learn must return the metric 'priority', an array [1, N]")
                learned = own._replace(valid=own.valid & is_warm & ~is_shown)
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
        start = (state, stored._replace(rows=None, ends=None), jnp.zeros_like(like.array))  # type: ignore[arg-type]
        state, ranks, sums = repeat_if(self.is_learning(stored), self._count, step, start)
        means = Packed(sums / jnp.where(like.is_total, 1, self._count), like.names)
        return state, ranks._replace(rows=stored.rows, ends=stored.ends), means

    def _with_demonstrations(self, own: Transitions, key: PRNGKeyArray) -> tuple[Transitions, Any]:
        """A batch in which they replace some draws, evenly spread, and which those are."""

        def mixed(shown: Array, drawn: Array) -> Array:
            rows = is_shown.reshape(1, -1, *[1] * (drawn.ndim - 2))
            return jnp.where(rows, shown.astype(drawn.dtype), drawn)

        if self._dataset is None:
            return own, np.False_
        is_shown = jnp.diff(jnp.round(jnp.arange(self._size + 1) * self._demonstrations)) > 0
        shown = self._dataset.sample(self.buffer, jax.random.fold_in(key, 1), self._size)
        extras = jax.tree.map(jnp.zeros_like, own.extras)
        chance = jnp.broadcast_to(jnp.where(own.valid, own.chance, 1).min(), own.chance.shape)
        return jax.tree.map(mixed, shown._replace(extras=extras, chance=chance), own), is_shown


def drawing(config: ReplayConfig, recurrent: bool) -> dict[str, Any]:
    """The fields of a `Buffer` that say what a draw is."""
    sequences = {"sequence_length": config.sequence_length, "burn_in": config.burn_in}
    return {"gamma": config.gamma, "n_step": config.n_step} | (sequences if recurrent else {})
