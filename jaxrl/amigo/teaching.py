"""How the teacher learns: a queue of finished goals, their pay, and the curriculum."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl import extend, ops
from jaxrl.amigo.config import Config
from jaxrl.amigo.goals import WALL, Goal, Rules
from jaxrl.amigo.policy import teacher_of
from jaxrl.extend import flattened, take_rows
from jaxrl.ops import masked, sum_devices

Metrics = dict[str, Array]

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


class Teaching:
    """Every device makes the same updates from the same queue, so nothing is summed over them."""

    def __init__(self, config: Config, rules: Rules) -> None:
        self.config, self.rules, alone = config, rules, extend.Context(rules.teacher_spec)
        # The step size falls with the run, and not with the teacher's own count of updates.
        self.descent = extend.descent(config, alone, steady_rate=config.teacher_learning_rate)

    def pay(self, lessons: Lesson, target: Array) -> tuple[Array, Array]:
        """For how long each goal took, which the curriculum watches, and then in all."""
        config, steps, reached = self.config, jnp.float32(lessons.goal.steps), lessons.reached
        if config.teacher_reward == "gaussian":
            pay = reached * (2 - jnp.square((steps - target) / config.gaussian_width) / 2) - 1
        elif config.teacher_reward == "linear":
            late = jnp.exp(jnp.minimum(target - steps, 0) / _LINEAR_DECAY_STEPS)
            pay = 2 * reached * jnp.where(steps <= target, steps / target, late) - 1
        else:
            pay = (reached & (steps >= target)) + jnp.float32(config.negative_reward)
        whole = pay
        if config.novelty:
            cells = jax.vmap(self.rules.cell_of)(lessons.goal, lessons.goal.frames)
            whole += NOVELTY_BONUS * (cells[:, 0] > WALL)
        return pay, jnp.where(lessons.paid & config.extrinsic_reward, 1.0, jnp.clip(whole, -1, 1))

    def loss(self, weights: PyTree, goals: Goal, pay: Float[Array, "1 N"]) -> Metrics:
        """V-trace's loss, for episodes of one step."""
        config, teacher = self.config, teacher_of(self.rules, weights)
        _, (choices, baseline) = teacher.apply((), goals.frames, jnp.ones_like(pay, bool))
        log_probs, entropy = choices.log_prob(goals.choice), choices.entropy()
        ratios = jnp.minimum(jnp.exp(log_probs - goals.log_prob), config.rho_clip)
        advantages = ratios * (pay - baseline)
        total = (
            ops.policy_gradient_loss(log_probs, advantages)
            + config.value_coef * ops.value_loss(baseline, baseline + advantages)
            - config.teacher_entropy_coef * entropy
        )
        return {"loss": total, "entropy": entropy, "reward": pay}

    def init(self, weights: PyTree) -> TeacherState:
        def zeros(count: int, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), tree)

        no, zero = jnp.array(False), jnp.int32(0)
        lessons = zeros(self.config.goal_queue_size, Lesson(self.rules.blank_goal(), no, no))
        return TeacherState(
            optimizer_state=self.descent.init(weights),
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
            difficulty, pay = self.pay(lessons, state.target_steps)
            rows = jax.tree.map(lambda x: x[None], (lessons.goal, pay))
            valid = jnp.ones((1, len(pay)), bool)
            gradients, terms = self.descent.gradients(self.loss, weights, *rows, valid=valid)
            scale = 1 - progress % 1 * config.anneal_learning_rate
            weights, moments = self.descent.apply(gradients, state.optimizer_state, weights, scale)
            state = state._replace(optimizer_state=moments, queue=queue)
            terms["updates"] = jnp.float32(1)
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
