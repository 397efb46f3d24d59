"""Scripted episodes in a 5x5 maze, with every goal and reward worked on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.amigo import actor
from jaxrl.amigo.goals import Goal
from jaxrl.core.records import Context, TimeStep, Trajectory
from jaxrl.envs.grid import cells
from tests.helpers import KEY, assert_close, assert_same

CORNER, KEY_CELL = 6, 13  # (1, 1) and (2, 3)


def see(agent, *, key=True, reward=0.0, first=False, ends=False):
    grid = np.tile(np.uint8([cells.EMPTY, 0, 0]), (25, 1))
    grid[KEY_CELL, 0] = cells.KEY if key else cells.EMPTY
    grid[agent, 0] = cells.AGENT
    observation = {"grid": grid.reshape(5, 5, 3), "carried": np.uint8([cells.EMPTY, 0])}
    flags = np.array([first, ends and reward > 0, ends and reward == 0])
    return TimeStep(observation, np.float32(reward), *flags)


@pytest.fixture
def play(monkeypatch):
    """The student's rewards and the teacher's lessons, with a teacher that always picks `cell`."""

    def play(script, cell, length=None, **changes):
        def new_goal(rules, weights, frames, uniform):
            return Goal(jnp.int32(cell), jnp.float32(0), frames, jnp.int32(0))

        monkeypatch.setattr(actor, "new_goal", new_goal)
        config = jaxrl.amigo.Config(network="mlp", hidden_sizes=(), **changes)
        built = jaxrl.amigo.build(config, Context(cells.maze_spec(5, 5), time_limit=10))
        amigo, like = built.actor, jax.eval_shape(built.init, KEY).params
        params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)

        @jax.jit
        def rollout(carry, seen):
            def step(carry, now):
                action, carry, extras = amigo.act(params, carry, now, KEY, 0.0)
                return carry, (action, extras)

            now, then, last = (jax.tree.map(lambda x, s=s: x[s], seen) for s in np.s_[:-1, 1:, -1])
            after, (action, extras) = jax.lax.scan(step, carry, now)
            rows = (None, now.first, action, extras, then.reward, then.last, ~then.first)
            rows = jax.tree.map(lambda x: x[:, None], rows)
            ends = jax.tree.map(lambda x: x[None], (carry, after, last))
            return after, amigo.for_student(params, Trajectory(*rows, *ends))

        carry, parts, length = amigo.init_carry(), [], length or len(script) - 1
        for start in range(0, len(script) - 1, length):
            seen = jax.tree.map(lambda *x: np.stack(x), *script[start : start + length + 1])
            carry, (student, outcomes) = rollout(carry, seen)
            parts.append((student.reward, student.observation, outcomes))
        rewards, views, outcomes = jax.tree.map(lambda *x: np.concatenate(x)[:, 0], *parts)
        if outcomes is None:
            return rewards, views, None
        (goal, *flags), rows = outcomes.lesson, np.flatnonzero(outcomes.finished)
        return rewards, views, [(t, *(int(x[t]) for x in (goal.steps, *flags))) for t in rows]

    return play


# Two episodes and the start of a third. The first is won, and the second runs out of time.
WALK = [
    *(see(8, first=True), see(7), see(CORNER), see(7), see(8, reward=0.5, ends=True)),
    *(see(7, first=True), see(CORNER), see(7), see(8), see(7), see(CORNER, ends=True)),
    *(see(8, first=True), see(7)),
]


@pytest.mark.parametrize("length", [1, 2, 5, 12])
def test_standing_on_goals_across_rollouts_and_episodes(play, length):
    rewards, _, lessons = play(WALK, CORNER, length, modify=False)
    assert_close(rewards, np.array([0, 0.82, 0, 0.5 + 1, 0, 0.91, 0, 0, 0, 0.64, 0, 0]))
    # (row, steps, reached, paid). The goal set on the last final observation was never tried.
    assert lessons == [(1, 2, 1, 0), (4, 2, 0, 1), (5, 1, 1, 0), (9, 4, 1, 0)]


def test_a_goals_pay_stops_falling_at_its_horizon(play):
    rewards, _, _ = play(WALK, CORNER, modify=False, goal_horizon=2)
    assert_close(rewards[np.array([1, 5, 9])], np.array([0.1, 0.55, 0.1]))


@pytest.mark.slow
def test_rewards_add_up_to_one_and_winning_adds_another(play):
    script = [see(7, first=True), see(CORNER, reward=0.5, ends=True), see(7, first=True)]
    rewards, _, lessons = play(script, CORNER, modify=False)
    assert (rewards.tolist(), lessons) == ([2, 0], [(0, 1, 1, 1)])
    assert_close(play(script, CORNER, modify=False, extrinsic_reward=False)[0][0], 0.91)
    assert_close(play(script, CORNER, extrinsic_reward=False, goal_horizon=3)[0][0], 0.7)
    rewards, views, _ = play(script, CORNER, teacher=False)
    assert (rewards.tolist(), set(views)) == ([1.5, 0], {"grid", "carried"})


@pytest.mark.parametrize(
    ("changes", "paid_for", "expected"),
    [
        ({}, 0.82, [(1, 2, 1, 0), (3, 1, 1, 0), (5, 1, 0, 0)]),
        ({"boundary_awareness": False}, 0.82, [(1, 2, 1, 0), (3, 1, 0, 0), (5, 1, 0, 0)]),
        ({"modify": False}, 0, [(3, 3, 0, 0), (5, 1, 0, 0)]),
    ],
)
def test_a_key_that_is_taken_and_is_back_in_the_next_maze(play, changes, paid_for, expected):
    taken = [see(8, first=True), see(8), see(8, key=False), see(8, key=False, ends=True)]
    script = [*taken, see(8, first=True), see(8, ends=True), see(8, first=True)]
    rewards, _, lessons = play(script, KEY_CELL, 3, **changes)
    assert_close(rewards, np.array([0, paid_for, 0, 0, 0, 0]))
    assert lessons == expected


def test_stacked_frames_and_inner_goals_in_the_students_view(play):
    # The sixth inner cell is (2, 3), and only the newest frame can show it reached.
    script = [
        see(8, first=True),
        see(7),
        see(KEY_CELL),
        see(7, ends=True),
        see(8, first=True),
        see(7),
    ]
    _, views, lessons = play(script, 5, modify=False, frame_stack=2, inner_goals=True)
    agents = np.argmax(views["grid"].reshape(5, 25, 2, 3)[..., 0] == cells.AGENT, 1)
    assert agents.tolist() == [[8, 8], [8, 7], [7, KEY_CELL], [KEY_CELL, 7], [8, 8]]
    assert_same(views["goal"].reshape(5, 25), np.tile(np.arange(25) == KEY_CELL, (5, 1)))
    assert lessons == [(1, 2, 1, 0), (3, 1, 0, 0)]
