"""Goals from later in an episode, and sequences for a memory, against a walk along the ring."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from examples.reach_a_goal import Bits
from jaxrl.core.records import Goals
from jaxrl.envs.goals import goals_of
from jaxrl.envs.making import make_env
from jaxrl.feeds import Buffer, Trajectory
from jaxrl.feeds.hindsight import Hindsight
from tests.algorithms.off_policy.variants import tiny
from tests.helpers import KEY, assert_same

ROWS, CAPACITY, LENGTH = 24, 16, 4
EPISODES = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=12, max_size=12)


def played(episodes):
    """Each row's achieved goal is its own number, and an episode's desired goal is its last.

    One that `wins` terminates there. Any other has a goal that it never reaches, and half fall.
    """
    rows = []
    for steps, wins in episodes:
        goal = len(rows) + steps if wins else -1
        for t in range(steps + 1):
            ends = t == steps - 1 and (wins or steps % 2 == 0)
            rows.append((len(rows), goal, t == 0, float(wins and ends), ends, t < steps))
    return [np.array(x)[:ROWS, None] for x in zip(*rows, strict=True)]


def filled(buffer, number, goal, first, reward, terminated, valid):
    seen = {"achieved_goal": number[..., None], "desired_goal": goal[..., None]}
    rollouts = Trajectory(seen, first, number, (), reward, terminated, valid)
    rollouts = jax.tree.map(lambda x: x.reshape(-1, LENGTH, *x.shape[1:]), rollouts)
    start = buffer.init(jax.tree.map(lambda x: x[0], rollouts))
    stored = jax.lax.scan(lambda x, rows: (buffer.add(x, rows), None), start, rollouts)[0]
    return buffer.sample(stored, KEY, 4096)


filled = jax.jit(filled, static_argnums=0)


def exactly(achieved, desired, needed):
    """It is not symmetric, so that swapping the two would show."""
    return jnp.where(achieved > desired, -5.0, achieved == desired)[:, 0], None


@settings(max_examples=12)
@given(episodes=EPISODES)
@pytest.mark.parametrize("n_step", [1, 2])
def test_a_new_goal_is_from_later_in_the_same_episode_and_changes_reward_and_end(n_step, episodes):
    _, goal, first, reward, terminated, valid = (x[:, 0] for x in played(episodes))
    buffer = Buffer(CAPACITY, 0.5, n_step, hindsight=Hindsight(Goals(exactly, 1.0), 4))
    batch = jax.device_get(filled(buffer, *played(episodes)))
    now, after = batch.observation, batch.next_observation
    columns = (now["achieved_goal"], now["desired_goal"], batch.reward, batch.discount)
    found = np.stack([x[batch.valid].ravel() for x in columns], 1)
    goes_on = batch.discount > 0
    assert_same(after["desired_goal"][goes_on], now["desired_goal"][goes_on])

    wanted = set()
    for row in (x for x in range(ROWS - CAPACITY, ROWS - 1) if valid[x]):
        last = next((x - 1 for x in range(row + 1, ROWS) if first[x]), ROWS - 1)
        for new in (goal[row], *range(row + 1, last + 1)):
            total, discount = 0.0, 1.0
            for t in range(row, min(row + n_step, last)):
                falls = terminated[t] and not reward[t]
                total += discount * (t + 1 == new)
                discount *= 0.5 * (t + 1 != new and not falls)
            wanted.add((row, new, total, discount))
    assert set(map(tuple, found.tolist())) == wanted
    if (lost := goal[found[:, 0].astype(int)] == -1).sum() > 1000:
        assert (found[lost, 1] == -1).mean() == pytest.approx(0.2, abs=0.05)


@settings(max_examples=12)
@given(episodes=EPISODES)
def test_a_sequence_has_the_rows_around_it_and_forgets_at_the_oldest(episodes):
    _, _, first, reward, terminated, valid = (x[:, 0] for x in played(episodes))
    buffer = Buffer(CAPACITY, 0.5, sequence_length=3, burn_in=2)
    batch = jax.device_get(filled(buffer, *played(episodes)))
    window, drawn, oldest = batch.observation, batch.valid[0], ROWS - CAPACITY
    rows = batch.action[0, drawn] + np.arange(-2, 4)[:, None]
    is_stored, at = (rows >= oldest) & (rows < ROWS), rows.clip(0, ROWS - 1)
    assert_same(window.observation["achieved_goal"][:, drawn, 0], rows * is_stored)
    opens = first[at] | (rows == oldest)
    assert_same(window.first[1:, drawn][is_stored[1:]], opens[1:][is_stored[1:]])
    is_step = valid[at[2:5]] & (rows[2:5] < ROWS - 1)
    assert_same(batch.valid[:, drawn], is_step)
    assert_same(batch.reward[:, drawn], reward[at[2:5]] * is_step)
    assert_same(batch.discount[:, drawn], 0.5 * (is_step & ~terminated[at[2:5]]))
    assert_same(batch.next_observation.rows[:, drawn], np.arange(3)[:, None] + is_step)


class Line(gymnasium.Env):
    """As in gymnasium-robotics' mazes, `compute_terminated` takes a batch for one long goal."""

    observation_space = spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 99, (1,)))
    )
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"achieved_goal": np.float32([0]), "desired_goal": np.float32([50])}, {}

    def step(self, action):
        self.time += 1
        seen = {"achieved_goal": np.float32([self.time]), "desired_goal": np.float32([50])}
        return seen, 0.0, False, self.time == 3, {}

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (np.linalg.norm(achieved - desired, axis=-1) < 0.5)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


def test_a_hosts_method_for_one_pair_is_not_given_a_batch():
    judge = jax.jit(jax.vmap(goals_of(make_env(Line, {})).judge, (0, None, None)))
    achieved = np.float32([[[1], [2], [2]], [[2], [7], [2]]])
    paid, ends = judge(achieved, np.full((3, 1), 2, np.float32), np.array([True, True, False]))
    assert paid.tolist() == ends.tolist() == [[0, 1, 0], [1, 0, 0]]


@pytest.mark.slow
def test_values_on_the_host_are_those_of_the_goals_that_were_reached():
    changes = {"gamma": 0.5, "learning_rate": 0.01, "tau": 0.1, "num_batches": 4}
    config = tiny(
        "td3", 200, hindsight_goals=4, num_devices=2, **changes | {"critic_sizes": (32, 32)}
    )
    policy = jaxrl.td3.make_train(config, env=Line)(KEY).policy
    for goal, value in ((1, 1), (2, 0.5), (3, 0.25), (50, 0)):
        seen = {"achieved_goal": np.float32([0]), "desired_goal": np.float32([goal])}
        assert policy.value(seen, policy.initial_carry()) == pytest.approx(value, abs=0.15)


@pytest.mark.slow
@pytest.mark.optimized
def test_hindsight_flips_the_bits_that_dqn_alone_does_not():
    def success(goals):
        config = jaxrl.dqn.Config(
            total_steps=6_000, hindsight_goals=goals, n_step=1, gamma=0.9, num_envs=2
        )
        policy = jaxrl.dqn.make_train(config, env=Bits(8))(KEY).policy
        return jaxrl.evaluate(policy, Bits(8), KEY, log_info=["success"]).info["success"].mean()

    assert success(4) >= 0.9 and success(0) < 0.2


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({}, None, "needs a dict observation with achieved_goal and desired_goal"),
        (
            {},
            type(
                "Mute",
                (Bits,),
                {
                    "compute_reward": None,
                    "step": lambda _, x, *__: (x, jaxrl.extend.TimeStep(x[0])),
                },
            )(),
            "needs env's compute_reward",
        ),
        ({"recurrent": "gru"}, Bits(), "memory cannot replay hindsight_goals"),
    ],
)
def test_an_env_without_goals_is_refused(changes, env, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.dqn.make_train({"hindsight_goals": 4} | changes, env=env)
