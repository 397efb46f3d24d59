"""Gradient steps: over valid rows, in microbatches, summed over devices, clipped and applied."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from jaxrl.core.config.parts import OptimizerConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import BY_ROW, Context, Metrics, Packed, Trajectory
from jaxrl.networks import modes
from jaxrl.ops.kernels import optimizers
from jaxrl.ops.masking import masked, sum_devices
from jaxrl.training.learning.actors import Actor
from jaxrl.training.learning.minibatches import Minibatches
from jaxrl.training.learning.parts import freezing
from jaxrl.training.learning.unrolling import backpropagate

Loss = Callable[..., Metrics]


@dataclasses.dataclass(frozen=True)
class Descent:
    """An Optax `optimizer` that is right on any number of devices. Give it `context.axis_name`.

    A loss returns a dict of arrays `[T, B]`. The one named "loss" is lowered, and the mean of each
    over the valid rows of all devices comes back. A loss may be given a few environments at a
    time, so it must take no statistics over them.
    """

    optimizer: optax.GradientTransformation
    axis_name: str | None
    actor: Actor | None = None  # whose policy `step` and `scan` train
    together: int = 1  # So many neighbouring columns always reach a loss side by side.

    def init(self, weights: PyTree) -> optax.OptState:
        """The optimiser's first state."""
        return self.optimizer.init(weights)

    def gradients(
        self, loss: Loss, weights: PyTree, *rows: PyTree, valid: Bool[Array, "T B"]
    ) -> tuple[PyTree, Metrics]:
        """The gradient of `loss(weights, *rows)`, for any weights, and the means of its terms."""
        gradients, means, _ = self._gradients(loss, weights, rows, self._row_weights(valid))
        return gradients, means.unpack()

    def apply(
        self, gradients: PyTree, optimizer_state: optax.OptState, weights: PyTree, scale: Any = 1
    ) -> tuple[PyTree, optax.OptState]:
        """The weights after the optimiser's step, times `scale`, and the optimiser's next state."""

        def step(gradients: PyTree) -> tuple[PyTree, optax.OptState]:
            changes, state = self.optimizer.update(gradients, optimizer_state, weights)
            return optax.apply_updates(weights, optax.tree.scale(scale, changes)), state

        return modes.stepped(step, weights, gradients)

    def step(
        self, loss: Loss, state: Any, batch: Any, *rows: PyTree, by_row: str | None = None
    ) -> tuple[Any, Metrics]:
        """One step of `state.params` and `state.optimizer_state` on `loss(policy, batch, *rows)`.

        Where `batch` is not valid, its actions and your `rows` `[T, B, ...]` reach the loss as 0.
        The term named `by_row` comes back whole, and not as a mean.
        """
        weight = self._row_weights(batch.valid)
        state, (means, kept) = self._step(loss, state, _cleaned(batch, rows), weight, by_row)
        return state, means.unpack() | kept

    def scan(
        self, loss: Loss, state: Any, batches: Minibatches, *rows: PyTree
    ) -> tuple[Any, Metrics]:
        """A `step` on each minibatch in turn."""

        def filled(policy: Any, batch: Trajectory, chosen: Array, *rows: PyTree) -> Metrics:
            with modes.learning(salt=chosen[0, 0]):
                return loss(policy, batches._filled(batch, chosen[0]), *rows)

        def step(state: Any, inputs: Any) -> tuple[Any, Any]:
            return self._step(filled, state, *inputs)

        chex.assert_tree_shape_prefix(rows, batches.valid.shape)
        counts = sum_devices(batches.valid.sum((1, 2), dtype=jnp.float32), self.axis_name)
        weights = batches.valid / jnp.maximum(counts, 1)[:, None, None]
        inputs = ((batches.rows, batches.chosen[:, None], *rows), weights)
        state, (means, _) = lax.scan(step, state, inputs)
        weigh = partial(jnp.dot, counts / jnp.maximum(counts.sum(), 1), precision="highest")
        return state, jax.tree.map(weigh, means).unpack()

    def gradients_by_episode(
        self, loss: Loss, params: Any, episodes: Trajectory, *rows: PyTree
    ) -> tuple[PyTree, Metrics]:
        """For `feeds.Episodes`: each episode's gradient of the sum of its loss, and the means.

        `loss(outputs, chunk, *rows)` gets the network's `Outputs` for a chunk of one episode. The
        gradients of all devices are stacked. Memory does not grow with an episode's length.
        """

        def measure(outputs: Any, chunk: Trajectory, *rows: PyTree) -> tuple[Array, Packed]:
            terms = _checked(loss(outputs, *_cleaned(chunk, rows)), chunk.valid)
            return terms["loss"].sum(), jax.tree.map(lambda x: x.sum((1, 2)), Packed.of(terms))

        actor, valid = self._actor, episodes.valid
        length = len(valid) // episodes.chunk_carries.discounted_return.shape[1]
        at_once = min(actor.microbatch_size // length, valid.shape[1])
        gradients, sums = lax.map(
            partial(backpropagate, measure, actor.policy(params), episodes, rows, length),
            jnp.arange(valid.shape[1]),
            batch_size=at_once if at_once > 1 else None,
        )
        if self.axis_name is not None:
            gradients = lax.all_gather(gradients, self.axis_name, tiled=True)
        total, count = sum_devices((sums.array.sum(0), valid.sum()), self.axis_name)
        return gradients, Packed(total / jnp.maximum(count, 1), sums.names).unpack()

    @property
    def _actor(self) -> Actor:
        if self.actor is None:
            raise ConfigError("this Descent has no actor; give it one, or use gradients and apply")
        return self.actor

    def _step(
        self, loss: Loss, state: Any, rows: PyTree, weight: Array, by_row: str | None = None
    ) -> tuple[Any, tuple[Packed, Metrics]]:
        def of_weights(weights: PyTree, *rows: PyTree) -> Metrics:
            return loss(self._actor.policy(state.params._replace(weights=weights)), *rows)

        weights = state.params.weights
        gradients, means, kept = self._gradients(of_weights, weights, rows, weight, by_row)
        weights, optimizer_state = self.apply(gradients, state.optimizer_state, weights)
        params = state.params._replace(weights=weights)
        return state._replace(params=params, optimizer_state=optimizer_state), (means, kept)

    def _gradients(
        self, loss: Loss, weights: PyTree, rows: PyTree, weight: Array, by_row: str | None = None
    ) -> tuple[PyTree, Packed, Metrics]:
        def objective(weights: PyTree, rows: PyTree, weight: Array) -> tuple[Array, PyTree]:
            with modes.learning(
                weights=weights, valid=(valid := weight > 0), axis_name=self.axis_name
            ):
                terms = _checked(loss(weights, *rows), valid)
            kept = {} if by_row is None else {by_row: terms.pop(by_row)}
            return (terms["loss"] * weight).sum(), (Packed.of(terms), kept)

        @partial(jax.jit, inline=True)  # traced once, for its shapes and for the loop
        def measure(start: Array | None) -> tuple[PyTree, Metrics]:
            some = (rows, weight) if start is None else _microbatch((rows, weight), start, width)
            gradients, (terms, kept) = jax.grad(objective, has_aux=True)(weights, *some)
            total = partial(jnp.tensordot, b=some[1], precision="highest")
            return (gradients, jax.tree.map(total, terms)), kept

        def add(totals: PyTree, start: Array) -> tuple[PyTree, Metrics]:
            new, kept = measure(start)
            return jax.tree.map(jnp.add, totals, new), kept

        (length, count), size = weight.shape, self.together
        width = size * width_of(length * size, count // size, (self.actor or Actor).microbatch_size)
        if width == count:
            totals, kept = measure(None)
        else:
            starts = jnp.arange(0, count, width, jnp.int32)
            like, _ = jax.eval_shape(measure, starts[0])
            totals, kept = lax.scan(add, jax.tree.map(jnp.zeros_like, like), starts)
            kept = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(length, count), kept)
        if self.axis_name is not None:
            # As one vector, because between CPU processes each array is an exchange of its own.
            flat, unravel = ravel_pytree(totals)
            totals = unravel(sum_devices(flat, self.axis_name))
        return totals[0], totals[1], kept

    def _row_weights(self, valid: Bool[Array, "T B"]) -> Float[Array, "T B"]:
        """Weights that make a sum over rows and devices into the mean of the valid rows."""
        return valid / jnp.maximum(sum_devices(valid.sum(dtype=jnp.float32), self.axis_name), 1)


def descent(
    config: OptimizerConfig,
    context: Context,
    actor: Actor | None = None,
    *,
    steady_rate: float | None = None,
    every: int = 1,
    weight_decay: float | None = None,
    part: str = "",
    together: int = 1,
) -> Descent:
    """Gradient clipping, followed by the optimiser that the user passed or else the config's.

    The step size falls over `config.num_gradient_steps`, unless you give a `steady_rate`. Give
    `every` if it takes only one in so many of those steps. `weight_decay` is decoupled, as AdamW's.
    If its weights are not the policy's, `part` is the name that `freeze` knows them by.
    """
    own, eps, max_norm = context.optimizer, config.optimizer_eps, config.max_grad_norm
    if own is not None:
        if not isinstance(own, optax.GradientTransformation):
            raise ConfigError(
                f"optimizer is {own!r}, but must be an Optax transformation, such as "
                "optax.adam(1e-3); built-in optimisers are named in the config"
            )
        optimizer = freezing(optimizers.clipped(own, max_norm), config.freeze, part)
        return Descent(optimizer, context.axis_name, actor, together)

    def rate(count: int) -> float:
        if steady_rate is not None:
            return steady_rate
        total = config.num_gradient_steps  # A run that goes on past its end anneals again.
        progress = count * every % total / total if config.anneal_learning_rate else 0
        return config.learning_rate * (1 - progress)

    beta1: Any = np.float32(1) * config.adam_beta1  # so that 1 - beta1 rounds as a traced one does
    if config.optimizer == "adam":
        optimizer = optimizers.adam(rate, beta1, eps, max_norm, weight_decay)
    elif config.optimizer == "radam":
        optimizer = optimizers.radam(rate, beta1, eps, max_norm)
    else:
        is_old = config.rmsprop_form == "tensorflow"
        optimizer = optimizers.rmsprop(rate, eps, max_norm, as_tensorflow=is_old)
    return Descent(freezing(optimizer, config.freeze, part), context.axis_name, actor, together)


def width_of(length: int, count: int, most_rows: int) -> int:
    """The sequences in each of some equal microbatches. A sequence is never cut."""
    most = min(count, max(1, most_rows // length))
    return next(n for n in range(most, 0, -1) if count % n == 0)


def _microbatch(tree: PyTree, start: Array, width: int, axis: int = 1) -> PyTree:
    def cut(x: Any) -> Any:
        if not isinstance(x, Trajectory):
            return lax.dynamic_slice_in_dim(x, start, width, axis)
        rows = _microbatch(x[:BY_ROW], start, width)
        return Trajectory(*rows, *_microbatch(x[BY_ROW:], start, width, 0))

    return jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, Trajectory))


def _cleaned(batch: Any, rows: PyTree) -> tuple[Any, ...]:
    chex.assert_tree_shape_prefix(rows, batch.valid.shape)
    action, rows = masked((batch.action, rows), batch.valid)
    return batch._replace(action=action), *rows


def _checked(terms: Any, valid: Bool[Array, "T B"]) -> Metrics:
    shapes = jax.tree.map(jnp.shape, terms)
    if not (isinstance(terms, dict) and "loss" in terms) or {*shapes.values()} != {valid.shape}:
        raise ConfigError(
            f"loss returned {shapes}, but must return a dict of arrays [T, B] = {valid.shape}, "
            "with one named 'loss'; do not take means"
        )
    return {name: masked(x, valid) for name, x in terms.items()}
