import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.envs.making import make_env
from jaxrl.feeds import Buffer, Trajectory, priorities
from tests.helpers import KEY, assert_close, assert_same, member, runner_of

GAMMA = 0.5
EVENTS = st.sampled_from(["step"] * 3 + ["termination", "time limit", "lost life"])


def play(events, env, stack):
    """An environment's rows. Each frame, action and reward is a number that no other has."""
    rows, frames, first, is_over = [], [], True, False
    for time, event in enumerate(events):
        number = 100.0 * env + time + 1
        frames = [number] * stack if first else [*frames[1:], number]
        terminated = not is_over and event in ("termination", "lost life")
        reward = np.nan if is_over else number
        rows.append(Trajectory(frames, first, -number, (), reward, terminated, not is_over))
        first, is_over = is_over, not is_over and event in ("termination", "time limit")
    return rows


def stacked(envs):
    def field(name, dtype):
        return np.array([[getattr(x, name) for x in rows] for rows in envs], dtype).swapaxes(0, 1)

    numbers = {name: field(name, np.float32) for name in ("observation", "action", "reward")}
    flags = {name: field(name, bool) for name in ("first", "terminated", "valid")}
    return Trajectory(extras=(), **numbers, **flags)


def transitions(rows, buffer):
    """All that a buffer of these rows may give, worked out on the list."""
    oldest = max(len(rows) - buffer.capacity, 0) + buffer.frame_stack - 1
    for start in (x for x in range(oldest, len(rows) - 1) if rows[x].valid):
        reward, discount, end = 0, 1, start
        while discount and end < min(start + buffer.n_step, len(rows) - 1) and rows[end].valid:
            reward += discount * rows[end].reward
            discount *= 0 if rows[end].terminated else GAMMA
            end += 1
        after = [x * (discount > 0) for x in rows[end].observation]
        yield (*rows[start].observation, rows[start].action, reward, discount, *after)


@functools.cache
def compiled(buffer):
    return jax.jit(buffer.add), jax.jit(functools.partial(buffer.sample, count=1024))


@pytest.mark.slow
@pytest.mark.parametrize("exponent", [None, 0.5], ids=["even", "prioritized"])
@pytest.mark.parametrize(("length", "n_step", "stack"), [(1, 1, 1), (4, 3, 1), (2, 5, 3)])
@given(events=st.lists(st.tuples(EVENTS, EVENTS), min_size=28, max_size=28))
def test_it_gives_what_a_list_does_after_every_rollout(length, n_step, stack, exponent, events):
    buffer = Buffer(8, GAMMA, n_step, stack, exponent)
    envs = [play(own, env, stack) for env, own in enumerate(zip(*events, strict=True))]
    (add, sample), whole = compiled(buffer), stacked(envs)
    stored = buffer.init(member(whole, slice(length)))
    for end in range(length, len(events) + 1, length):
        stored = add(stored, member(whole, slice(end - length, end)))
        drawn = member(sample(stored, KEY), 0)
        rows = np.column_stack(drawn[:5])
        expected = {x for env in envs for x in transitions(env[:end], buffer)}
        assert set(map(tuple, rows[drawn.valid].tolist())) == expected
        assert not rows[~drawn.valid].any()


def filled(buffer, events, num_envs=2):
    rollout = stacked([play(events, env, 1) for env in range(num_envs)])
    return buffer.add(buffer.init(member(rollout, slice(1))), rollout)


def shares(buffer, stored, count=100_000):
    drawn = member(jax.jit(buffer.sample, static_argnums=2)(stored, KEY, count), 0)
    found = np.zeros((len(stored.size), buffer.capacity))
    np.add.at(found, (drawn.env, drawn.row), drawn.valid)
    return found / found.sum(), drawn


def test_even_draws_are_even():
    buffer = Buffer(6)
    found, drawn = shares(buffer, filled(buffer, ["step", "time limit", *["step"] * 4]))
    np.testing.assert_allclose(found, [[1 / 8, 1 / 8, 0, 1 / 8, 1 / 8, 0]] * 2, atol=0.004)
    assert drawn.valid.mean() == pytest.approx(1 - (1 / 5) ** 4, abs=0.001)


@pytest.mark.slow
def test_draws_are_in_proportion_to_priorities_and_new_steps_get_the_highest():
    buffer = Buffer(70, priority_exponent=0.5)  # which takes two levels of sums
    stored = filled(buffer, ["step"] * 66)
    _, drawn = shares(buffer, stored, 130)
    errors = np.random.default_rng(0).normal(0, 9, (2, 70)).astype(np.float32)
    batch = jax.tree.map(lambda x: x[None], drawn)
    stored = buffer.prioritize(stored, batch, errors[batch.env, batch.row])
    stored = buffer.add(stored, member(stacked([play(["step"] * 2, 0, 1)] * 2), slice(1, 2)))

    expected = np.sqrt(np.abs(errors)) * (np.arange(70) < 65)
    expected[:, 65] = expected.max()
    expected /= expected.sum()
    found, drawn = shares(buffer, stored)
    np.testing.assert_allclose(found, expected, atol=3e-5)
    np.testing.assert_allclose(drawn.chance, expected[drawn.env, drawn.row], 1e-4)


def test_rounding_never_draws_a_row_without_priority():
    rng, tree = np.random.default_rng(0), priorities.empty(3, 1100)
    env, row = (x.ravel() for x in np.indices((3, 1100), np.int32))
    write, draw = jax.jit(priorities.write), jax.jit(priorities.draw)
    for _ in range(30):
        values = np.float32(10 ** rng.uniform(-6, 6, len(env)) * (rng.random(len(env)) < 0.01))
        values[env == rng.integers(4)] = 0
        tree = write(tree, env, row, values)
        edges = np.float32(np.cumsum(values, dtype=float) / values.sum(dtype=float))
        for at in (edges, np.nextafter(edges, 0)):
            assert (draw(tree, np.minimum(at, 1 - 2**-24))[2] > 0).all()


@pytest.mark.slow
def test_an_error_that_is_not_a_number_leaves_the_priority():
    buffer = Buffer(4, priority_exponent=1.0)
    stored = filled(buffer, ["step"] * 4)
    after = buffer.prioritize(stored, buffer.sample(stored, KEY, 2), jnp.array([[np.nan, np.inf]]))
    assert_same(after.tree, stored.tree)


@pytest.mark.parametrize("exponent", [None, 0.5])
def test_no_step_copies_the_buffer(exponent):
    buffer, rollout = Buffer(10**6, 0.9, 3, 1, exponent), stacked([play(["step"] * 4, 0, 1)] * 2)

    def step(stored):
        stored = buffer.add(stored, rollout)
        batch = buffer.sample(stored, KEY, 32)
        return buffer.prioritize(stored, batch, batch.reward), batch

    like = jax.eval_shape(buffer.init, rollout)
    program = jax.jit(step, donate_argnums=0).lower(like).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**5
    assert not re.search(r"\[2,(1000000|31250)[\],].* copy\(", program.as_text())


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"prioritized": True}])
def test_no_update_copies_the_buffer(changes):
    config = jaxrl.dqn.Config(num_envs=1, buffer_size=10**6, **changes)
    update, arguments, _ = runner_of(config).programs()["update"]
    text = update.lower(*arguments).compile().as_text()
    assert "[1,1000000]" in text
    assert not re.search(r"\[1,(1000000|31250)[\],].* copy\(", text)


def test_a_capacity_that_rollouts_do_not_fill_evenly_is_refused():
    with pytest.raises(ValueError, match="multiple of the rollout's 3 steps"):
        Buffer(10).init(stacked([play(["step"] * 3, 0, 1)]))


@pytest.mark.slow
def test_stacks_rebuilt_from_single_frames_are_envpools_own():
    env, rng = make_env("envpool:Breakout-v5", {"episodic_life": True}), np.random.default_rng(0)
    with contextlib.closing(env.open([0, 1])) as pool:
        steps = [pool.reset(), *(pool.step(rng.integers(4, size=2)) for _ in range(320))]
    steps = jax.tree.map(lambda *x: np.stack(x), *steps)
    seen, ends = steps.observation.reshape(321, 2, -1), steps.terminated | steps.life_lost
    assert steps.first[1:].any()
    assert (steps.life_lost & ~steps.terminated).any()

    zeros = np.zeros((320, 2), np.float32)
    rollout = Trajectory(seen[:-1], steps.first[:-1], zeros, (), zeros, ends[1:], ~steps.last[:-1])
    buffer = Buffer(640, frame_stack=env.frame_stack)
    stored = buffer.add(buffer.init(rollout), rollout)
    assert stored.rows.observation.nbytes == 2 * 640 * 84 * 84
    drawn = member(buffer.sample(stored, KEY, 4000), 0)
    assert (drawn.observation == seen[drawn.row, drawn.env]).all()
    goes_on = ~ends[drawn.row + 1, drawn.env]
    assert (drawn.next_observation == seen[drawn.row + 1, drawn.env])[goes_on].all()
    assert_close(drawn.discount, 0.99 * goes_on)
