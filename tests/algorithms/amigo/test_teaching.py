import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.amigo import teaching
from jaxrl.amigo.goals import Goal, Rules
from jaxrl.amigo.policy import goal_choices, new_goal
from jaxrl.amigo.teaching import Lesson, Queue
from jaxrl.envs.grid import cells
from jaxrl.networks.building import init_weights
from jaxrl.networks.mazes import MazeTeacher
from tests.helpers import KEY, assert_close

RULES = Rules(3, 3, frame_stack=1, margin=0, modify=True)
GRID = np.uint8([[kind, 0, 0] for kind in [cells.EMPTY, cells.WALL, cells.KEY] * 3]).reshape(
    3, 3, 3
)


def lessons_of(steps, reached=True, paid=False, choice=0, log_prob=0.0):
    steps, choice, log_prob = np.int32(steps), np.int32(choice), np.float32(log_prob)
    steps, reached, paid, choice, log_prob = np.broadcast_arrays(
        steps, reached, paid, choice, log_prob
    )
    frames = np.broadcast_to(GRID, (*steps.shape, *GRID.shape))
    return jax.tree.map(jnp.asarray, Lesson(Goal(choice, log_prob, frames, steps), reached, paid))


@pytest.fixture(scope="module")
def weights():
    return jax.jit(lambda: init_weights(MazeTeacher(), RULES.teacher_spec, KEY))()


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("threshold", [-0.3, 0.7, 0.7, -0.3]),
        ("gaussian", [1 - 25 / 450, 1, 1 - 400 / 450, -1]),
        ("linear", [0, 1, 2 / np.e - 1, -1]),
    ],
)
def test_pay_for_difficulty(form, expected):
    lessons = lessons_of([5, 10, 30, 30], [True, True, True, False])
    pay, _ = teaching.Teaching(jaxrl.amigo.Config(teacher_reward=form), RULES).pay(lessons, 10)
    assert_close(pay, np.array(expected))


def test_novelty_is_added_before_clipping_and_winning_replaces_both():
    # The linear form pays 2 * steps / 40 - 1, and -1 for a goal that was missed.
    last = np.arange(5) == 4
    lessons = lessons_of([30, 30, 30, 39, 1], ~last, paid=last, choice=[0, 1, 2, 2, 0])
    for changes, expected in [
        ({}, [0.5, 0.5, 0.5, 0.95, 1]),
        ({"novelty": True, "extrinsic_reward": False}, [0.5, 0.5, 0.6, 1, -1]),
    ]:
        config = jaxrl.amigo.Config(teacher_reward="linear", **changes)
        assert_close(teaching.Teaching(config, RULES).pay(lessons, 40)[1], np.array(expected))


def test_the_queue_keeps_each_goal_once_in_order_and_counts_what_it_drops():
    queue = Queue(jax.tree.map(jnp.zeros_like, lessons_of([0] * 5)), jnp.int32(0))
    finished = np.array([[True, True], [False, False], [True, False]])
    jitted, steps = jax.jit(teaching.push, static_argnums=3), np.int32([[1, 2], [3, 4], [5, 6]])

    def push(queue, steps):
        return jitted(queue, lessons_of(steps), finished, None)

    queue, dropped = push(queue, steps)
    assert (queue.lessons.goal.steps.tolist(), queue.size, dropped) == ([1, 5, 2, 0, 0], 3, 0)
    queue, dropped = push(queue, 10 * steps)
    assert (queue.lessons.goal.steps.tolist(), queue.size, dropped) == ([1, 5, 2, 10, 50], 5, 1)
    queue, taken = teaching.pop(queue, 4)
    assert taken.goal.steps.tolist() == [1, 5, 2, 10]
    assert push(queue, steps)[0].lessons.goal.steps.tolist() == [50, 1, 5, 2, 0]


def test_the_loss_is_a_clipped_policy_gradient_with_a_baseline(weights):
    # Without weights, the nine cells are equally likely, and the baseline is its bias.
    blank = jax.tree.map(np.zeros_like, weights)
    blank["baseline"]["bias"] += 0.2
    goals = lessons_of(1, log_prob=np.log([1 / 18, 2 / 9])).goal  # ratios of 2, clipped, and 1/2
    config = jaxrl.amigo.Config(teacher_entropy_coef=0.05)
    advantages = np.array([1 * (0.7 - 0.2), 0.5 * (-0.3 - 0.2)])

    def loss(weights):
        rows = jax.tree.map(lambda x: x[None], (goals, jnp.array([0.7, -0.3])))
        return teaching.Teaching(config, RULES).loss(weights, *rows)["loss"].mean()

    value, gradient = jax.jit(jax.value_and_grad(loss))(blank)
    assert_close(value, np.mean(np.log(9) * advantages + 0.25 * advantages**2) - 0.05 * np.log(9))
    assert_close(gradient["baseline"]["bias"], -0.5 * advantages.mean(keepdims=True))


@pytest.mark.parametrize(
    ("form", "targets"), [("threshold", [7, 7, 8, 9, 9]), ("constant", [7] * 5)]
)
def test_t_star_rises_after_good_batches_in_a_row_and_the_paid_goal_gains(weights, form, targets):
    config = jaxrl.amigo.Config(
        teacher_reward=form,
        teacher_batch_size=2,
        goal_queue_size=5,
        curriculum_batches=2,
        curriculum_threshold=0.1,
        max_target_steps=9,
    )
    teacher = teaching.Teaching(config, RULES)
    learn, state, seen, now = jax.jit(teacher.learn), teacher.init(weights), [], weights
    good, bad = [50, 1], [1, 1]  # with mean pay 0.2 and -0.3
    for batches in ([good, bad], [good], [good], [good, good], [good, good]):
        steps = np.pad(np.ravel(batches), (0, 5 - 2 * len(batches)))
        lessons = lessons_of(steps, choice=4 * (steps == 50), log_prob=-np.log(9))
        queue = Queue(lessons, jnp.int32(2 * len(batches) + 1))
        now, state, sums = learn(now, state._replace(queue=queue))
        assert (sums["updates"], state.queue.size) == (len(batches), 1)
        seen.append(state.target_steps)
    assert seen == targets
    gap = jax.jit(lambda x: jnp.diff(goal_choices(RULES, x, GRID).logits[::4])[0])
    assert gap(now) > gap(weights)


def test_goals_are_drawn_with_the_teachers_probabilities(weights):
    sharp = jax.tree.map(lambda x: 3 * x, weights)
    draw = jax.vmap(lambda uniform: new_goal(RULES, sharp, GRID, uniform))
    goals = jax.jit(draw)((np.arange(1000, dtype=np.float32) + 0.5) / 1000)
    shares = np.bincount(goals.choice, minlength=9) / 1000
    assert np.ptp(shares) > 0.1
    assert_close(np.exp(goals.log_prob), shares[goals.choice], 2e-3)
