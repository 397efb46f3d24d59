"""How the teacher learns: a queue of finished goals, their pay, and the curriculum."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl import ops
from jaxrl.amigo.config import Config
from jaxrl.amigo.goals import Goal, Rules
from jaxrl.amigo.policy import teacher_of
from jaxrl.core.records import Metrics
from jaxrl.core.spaces import flattened
from jaxrl.envs.grid.cells import WALL
from jaxrl.kernels.gathers import take_rows
from jaxrl.learning.optimizer import build_optimizer
from jaxrl.ops.masking import masked, sum_devices

NOVELTY_BONUS = 0.1
_LINEAR_DECAY_STEPS = 20
_SNAPSHOTS = 6


class Lesson(NamedTuple):
    """A finished goal."""

    goal: Goal
    reached: Bool[Array, ""]
    paid: Bool[Array, ""]  # by the maze, while it lasted


class Queue(NamedTuple):
    lessons: Lesson  # [capacity, ...], oldest first, and zeros after `size`
    size: Int[Array, ""]


class TeacherState(NamedTuple):
    optimizer_state: optax.OptState
    queue: Queue
    target_steps: Int[Array, ""]
    good_batches: Int[Array, ""]  # in a row
    rollouts: Int[Array, ""]  # seen so far
    snapshots: PyTree  # the weights at the start, and at the end of each equal part of the run
    snapshot_rollouts: Int[Array, "snapshots"]


def push(
    queue: Queue, lessons: Lesson, finished: Bool[Array, "T B"], axis_name: str | None
) -> tuple[Queue, Array]:
    """Add every device's finished goals, by environment and then by time. Count those lost."""
    capacity, count, width = len(queue.lessons.paid), finished.sum(), finished.shape[1]
    start = queue.size
    if axis_name is not None:
        counts = lax.all_gather(count, axis_name)
        start += masked(counts, jnp.arange(len(counts)) < lax.axis_index(axis_name)).sum()
    ranks = jnp.arange(capacity) - start
    found = jnp.searchsorted(jnp.cumsum(finished.T), ranks, "right")
    env, row = jnp.divmod(found, len(finished))
    rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2), flattened(lessons, 2))
    own = take_rows(rows, row * width + jnp.minimum(env, width - 1))
    # No two devices fill the same place, so a sum joins them.
    added, count = sum_devices((masked(own, (ranks >= 0) & (ranks < count)), count), axis_name)
    joined = jax.tree.map(lambda x, y: x + y.astype(x.dtype), flattened(queue.lessons, 1), added)
    size = jnp.minimum(queue.size + count, capacity).astype(jnp.int32)
    return Queue(_shaped(joined, queue.lessons), size), queue.size + count - size


def pop(queue: Queue, count: int) -> tuple[Queue, Lesson]:
    rest = jax.tree.map(lambda x: jnp.concatenate([x[count:], x[:count] * False]), queue.lessons)
    return Queue(rest, queue.size - count), jax.tree.map(lambda x: x[:count], queue.lessons)


def _shaped(lessons: Lesson, like: Lesson) -> Lesson:
    """The queue is stored with whole grids, and moved about `flattened`."""
    return jax.tree.map(lambda x, y: x.reshape(len(x), *y.shape[1:]), lessons, like)


def difficulty_pay(config: Config, lessons: Lesson, target: Array) -> Float[Array, "N"]:
    """The pay for how long each goal took. The curriculum watches this."""
    steps, reached = lessons.goal.steps.astype(jnp.float32), lessons.reached
    if config.teacher_reward == "gaussian":
        return reached * (2 - jnp.square((steps - target) / config.gaussian_width) / 2) - 1
    if config.teacher_reward == "linear":
        late = jnp.exp(jnp.minimum(target - steps, 0) / _LINEAR_DECAY_STEPS)
        return 2 * reached * jnp.where(steps <= target, steps / target, late) - 1
    return (reached & (steps >= target)) + jnp.float32(config.negative_reward)


def whole_pay(config: Config, rules: Rules, lessons: Lesson, pay: Array) -> Float[Array, "N"]:
    if config.novelty:
        cells = jax.vmap(rules.cell_of)(lessons.goal, lessons.goal.frames)
        pay += NOVELTY_BONUS * (cells[:, 0] > WALL)
    return jnp.where(lessons.paid & config.extrinsic_reward, 1.0, jnp.clip(pay, -1, 1))


def loss(weights: PyTree, config: Config, rules: Rules, goals: Goal, pay: Array) -> Metrics:
    """Means over a batch of V-trace's loss, for episodes of one step."""
    first = jnp.ones((1, len(pay)), bool)
    outputs = teacher_of(rules, weights)._unroll((), goals.frames[None], first)[1]
    choices, baseline = jax.tree.map(lambda x: x[0], outputs)
    log_probs, entropy = choices.log_prob(goals.choice), choices.entropy()
    advantages = jnp.minimum(jnp.exp(log_probs - goals.log_prob), config.rho_clip) * (
        pay - baseline
    )
    total = (
        ops.policy_gradient_loss(log_probs, advantages)
        + config.value_coef * ops.value_loss(baseline, baseline + advantages)
        - config.teacher_entropy_coef * entropy
    )
    return {"loss": total.mean(), "entropy": entropy.mean(), "reward": pay.mean()}


class Teaching:
    """Every device makes the same updates, from the same queue."""

    def __init__(self, config: Config, rules: Rules) -> None:
        self.config, self.rules = config, rules
        # The step size falls with the run, and not with the teacher's own count of updates.
        self.optimizer = build_optimizer(config, steady_rate=config.teacher_learning_rate)

    def init(self, weights: PyTree) -> TeacherState:
        def zeros(count: int, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), tree)

        no, zero = jnp.array(False), jnp.int32(0)
        lessons = zeros(self.config.goal_queue_size, Lesson(self.rules.blank_goal(), no, no))
        return TeacherState(
            optimizer_state=self.optimizer.init(weights),
            queue=Queue(lessons, zero),
            target_steps=jnp.int32(self.config.target_steps),
            good_batches=zero,
            rollouts=zero,
            snapshots=zeros(_SNAPSHOTS, weights),
            snapshot_rollouts=jnp.full(_SNAPSHOTS, -1, jnp.int32),
        )

    def learn(self, weights: PyTree, state: TeacherState) -> tuple[PyTree, TeacherState, Metrics]:
        """One step for each whole batch in the queue. The metrics are sums over those steps."""
        config = self.config
        progress = state.rollouts / config.num_updates
        state, stored = _snapshot(state, weights, 0, state.rollouts == 0), state.queue.lessons
        state = state._replace(queue=flattened(state.queue, 1))

        def step(loop: tuple[PyTree, TeacherState, Metrics]) -> PyTree:
            weights, state, sums = loop
            queue, lessons = pop(state.queue, config.teacher_batch_size)
            lessons = _shaped(lessons, stored)
            difficulty = difficulty_pay(config, lessons, state.target_steps)
            pay = whole_pay(config, self.rules, lessons, difficulty)

            def objective(weights: PyTree) -> tuple[Array, Metrics]:
                terms = loss(weights, config, self.rules, lessons.goal, pay)
                return terms["loss"], terms | {"updates": jnp.float32(1)}

            gradients, terms = jax.grad(objective, has_aux=True)(weights)
            changes, optimizer_state = self.optimizer.update(gradients, state.optimizer_state)
            scale = 1 - progress * config.anneal_learning_rate
            weights = jax.tree.map(lambda x, change: x + scale * change, weights, changes)
            state = state._replace(optimizer_state=optimizer_state, queue=queue)
            return weights, self._curriculum(state, difficulty), jax.tree.map(jnp.add, sums, terms)

        sums = dict.fromkeys(("loss", "entropy", "reward", "updates"), jnp.float32(0))
        weights, state, sums = lax.while_loop(
            lambda loop: loop[1].queue.size >= config.teacher_batch_size,
            step,
            (weights, state, sums),
        )
        slot = jnp.minimum(1 + (progress * (_SNAPSHOTS - 1)).astype(jnp.int32), _SNAPSHOTS - 1)
        queue = state.queue._replace(lessons=_shaped(state.queue.lessons, stored))
        state = state._replace(queue=queue, rollouts=state.rollouts + 1)
        return weights, _snapshot(state, weights, slot, jnp.array(True)), sums

    def _curriculum(self, state: TeacherState, pay: Array) -> TeacherState:
        config = self.config
        good = jnp.where(pay.mean() >= config.curriculum_threshold, state.good_batches + 1, 0)
        is_due = good >= config.curriculum_batches
        rises = is_due & (state.target_steps < config.max_target_steps)
        return state._replace(
            target_steps=state.target_steps + (rises & (config.teacher_reward != "constant")),
            good_batches=jnp.where(is_due, 0, good),
        )


def _snapshot(state: TeacherState, weights: PyTree, slot: Array | int, when: Array) -> TeacherState:
    snapshots, rollouts = jax.tree.map(
        lambda old, x: old.at[slot].set(jnp.where(when, x, old[slot])),
        (state.snapshots, state.snapshot_rollouts),
        (weights, state.rollouts),
    )
    return state._replace(snapshots=snapshots, snapshot_rollouts=rollouts)
