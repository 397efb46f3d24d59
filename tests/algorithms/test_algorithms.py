"""What every algorithm must get right."""

import dataclasses

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.ops.kernels.sparse import select
from tests.helpers import (
    KEY,
    Clock,
    Constant,
    Memory,
    Structured,
    Target,
    assert_close,
    assert_same,
    collect,
    floats_of,
    member,
    only,
    paired,
    runner_of,
    small,
    trained,
)

pytestmark = pytest.mark.slow

NORMALISED = {"normalize_observations": True, "normalize_returns": True}


@pytest.fixture(autouse=True)
def _forms(request, force):
    """The algorithms share their kernels, so one of them tests the accelerators' forms."""
    is_ppo = (
        "algorithm" in request.fixturenames and request.getfixturevalue("algorithm") is jaxrl.ppo
    )
    force("accelerator" if is_ppo else "auto")


@pytest.mark.parametrize(
    ("options", "timeout_is_terminal", "expected"),
    [
        ({"max_steps_in_episode": 3}, False, 1 / (1 - 0.8)),
        ({"terminate_at": 3}, False, None),
        ({"terminate_at": 3, "max_steps_in_episode": 3}, False, None),
        ({"max_steps_in_episode": 3}, True, None),
    ],
    ids=["time limit", "termination", "both", "timeout_is_terminal"],
)
def test_value_of_a_constant_reward(algorithm, options, timeout_is_terminal, expected):
    config = small(
        algorithm,
        600,
        env_options=options,
        timeout_is_terminal=timeout_is_terminal,
        gamma=0.8,
        learning_rate=0.03,
    )
    result = algorithm.make_train(config, env=Constant() if expected else Clock())(KEY)
    if expected:
        assert result.metrics["value"][-1] == pytest.approx(expected, abs=0.05)
    else:
        values = [result.policy.value([t], result.policy.initial_carry()) for t in (0.0, 1.0, 2.0)]
        assert values == pytest.approx([1 + 0.8 + 0.64, 1 + 0.8, 1], abs=0.05)
    assert (result.metrics["episode_return"] == 3).all()
    assert (result.metrics["episode_length"] == 3).all()
    assert result.metrics["episodes"].sum() == config.total_steps // 4


@paired(
    "changes",
    plain=["ppo", {}],
    recurrent=["a2c", "ppo", "impala", {"recurrent": "lstm", **NORMALISED}],
    continuous=["impala", {"env": "Pendulum-v1", **NORMALISED}],
)
def test_garbage_on_invalid_rows_changes_nothing(algorithm, changes):
    options = {"max_steps_in_episode": 14}
    runner = runner_of(small(algorithm, rollout_length=48, env_options=options, **changes))
    state, clean = collect(runner)
    # A time limit bootstraps from the final observation and its value, so those are not garbage.
    after_termination = jnp.pad(clean.terminated[:-1], ((1, 0), (0, 0)))
    assert (~clean.valid & ~after_termination).any()
    assert after_termination.any() or "env" in changes

    def spoil(tree, where):
        junk = jax.tree.map(lambda x: x + (jnp.nan if x.dtype == "float32" else 999), tree)
        return select(where, junk, tree)

    value = spoil(clean.extras.value, after_termination)
    dirty = clean._replace(
        observation=spoil(clean.observation, after_termination),
        action=spoil(clean.action, ~clean.valid),
        reward=spoil(clean.reward, ~clean.valid),
        extras=spoil(clean.extras, ~clean.valid)._replace(value=value),
        terminated=clean.terminated | ~clean.valid,
    )
    learn = jax.jit(runner.algorithm.learn)
    expected = learn(state, clean, KEY)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    assert_same(learn(state, dirty, KEY), expected)


@paired(
    "changes",
    continuous=["ppo", {"env": "Pendulum-v1"}],
    lstm=["impala", {"recurrent": "lstm"}],
    gru=["a2c", "ppo", {"recurrent": "gru", "shared_network": True}],
)
def test_replayed_log_probabilities_equal_the_stored_ones(algorithm, changes):
    options = {"max_steps_in_episode": 11}
    changes = changes | NORMALISED | {"policy_lag": 0}
    config = small(algorithm, 9, env_options=options, learning_rate=0.05, **changes)
    runner = runner_of(config)
    state, trajectory = collect(runner, warm_up=2)
    assert trajectory.first[1:].any()
    assert not trajectory.first[0].all()

    _, (distribution, values) = jax.jit(runner.policy(state.params).apply)(
        trajectory.start_carry.memory, trajectory.observation, trajectory.first
    )
    assert_close(distribution.log_prob(trajectory.action), trajectory.extras.log_prob)
    assert_close(values, trajectory.extras.value)

    # The learner's own replay too: with a step size of 0, it must find what the actors found.
    frozen = runner_of(dataclasses.replace(config, learning_rate=0)).algorithm
    after, metrics = jax.jit(frozen.learn)(state, trajectory, KEY)
    assert_close(metrics["entropy"], distribution.entropy()[trajectory.valid].mean())
    assert_close(metrics["value"], after.params.in_task_units(values[trajectory.valid].mean()))
    assert abs(metrics.get("kl", 0)) < 1e-6


@paired("recurrent", none=["a2c", "none"], gru=["a2c", "gru"], lstm=["ppo", "impala", "lstm"])
def test_only_a_recurrent_policy_remembers(algorithm, recurrent):
    low, high = (0.44, 0.56) if recurrent == "none" else (0.95, 1)
    config = small(algorithm, 300, num_envs=16, recurrent=recurrent, learning_rate=0.01)
    policy = algorithm.make_train(config, env=Memory())(KEY).policy
    assert low <= jaxrl.evaluate(policy, Memory(), KEY, num_episodes=1000).returns.mean() <= high


def test_continuous_actions_find_their_target(algorithm):
    config = small(
        algorithm, 400, num_envs=16, learning_rate=0.005 if algorithm is jaxrl.ppo else 0.02
    )
    policy = algorithm.make_train(config, env=Target())(KEY).policy
    action, _ = policy.act(jnp.ones(1), policy.initial_carry(), KEY, greedy=True)
    assert_close(action, np.array([[0.5, -0.5]]), 0.05)


@only("impala")
def test_structured_observations_are_learned_from(algorithm):
    config = small(algorithm, 200, learning_rate=0.02, normalize_observations=True)
    policy = algorithm.make_train(config, env=Structured())(KEY).policy
    assert jaxrl.evaluate(policy, Structured(), KEY, greedy=True).returns.mean() == 1


def test_normalisers_see_valid_rows_and_reported_returns_stay_raw(algorithm):
    options = {"terminate_at": 3, "reward": 100.0}
    config = small(algorithm, 4, rollout_length=6, gamma=0.5, env_options=options, **NORMALISED)
    result = algorithm.make_train(config, env=Clock())(KEY)
    assert_close(
        tuple(result.policy.params.observation_statistics),
        (72, np.ones(1), np.var([[0], [1], [2]], 0)),
    )
    returns = np.array([100, 150, 175])
    assert_close(tuple(result.state.learner.return_statistics), (72, returns.mean(), returns.var()))
    assert (result.metrics["episode_return"] == 300).all()

    runner = runner_of(config, Clock())
    _, rewards, _ = runner.algorithm.actor.rewards(*collect(runner))
    assert_close(rewards[0], np.full(4, 100 / np.std([100, 150, 175, 100, 150])))


@only("impala")
def test_vmap_matches_separate_runs_and_each_compiles_once(algorithm, compiles):
    train = algorithm.make_train(small(algorithm, recurrent="gru", **NORMALISED))
    keys, rates = jax.random.split(KEY, 3), np.float32([0.0, 1e-3, 1e-2])
    singles = list(keys)
    compiles.clear()
    sweep = jax.vmap(train)(keys, learning_rate=rates)
    runs = [train(key, learning_rate=rate) for key, rate in zip(singles, rates, strict=True)]
    assert compiles.count("jit(run)") == 2
    for index, run in enumerate(runs):
        assert_close(member((sweep.policy, sweep.metrics), index), (run.policy, run.metrics), 1e-4)
    assert len({float(run.metrics["loss"][0]) for run in runs}) == 3


@paired("recurrent", none=["ppo", "impala", "none"], gru=["a2c", "gru"])
def test_microbatches_change_only_rounding(algorithm, recurrent):
    config = small(algorithm, num_envs=8, rollout_length=8, recurrent=recurrent, **NORMALISED)
    whole, parts = (
        algorithm.make_train(dataclasses.replace(config, microbatch_size=size))(KEY)
        for size in (0, 3)
    )
    assert_close((parts.policy, parts.metrics), (whole.policy, whole.metrics), 1e-4)


def test_large_observations_take_two_passes_to_the_same_update(monkeypatch):
    train = lambda: jaxrl.a2c.make_train(small(jaxrl.a2c, recurrent="gru"))(KEY)  # noqa: E731
    joined = train()
    monkeypatch.setattr("jaxrl.training.learning.unrolling._LARGE_OBSERVATION", 0)
    apart = train()
    assert_close((apart.policy, apart.metrics), (joined.policy, joined.metrics), 1e-4)


def test_every_float_setting_can_be_traced(algorithm):
    clipped = {"value_clip_range": 0.2} if algorithm is jaxrl.ppo else {}
    config = small(algorithm, **NORMALISED | clipped)
    floats = floats_of(config)
    changes = {name: getattr(config, name) / 100 or 0.5 for name in floats}
    train = jax.jit(algorithm.make_train(config))
    before = {name: getattr(config, name) for name in floats}

    constants = runner_of(dataclasses.replace(config, **changes))
    expected = jax.jit(lambda key: constants.train(constants.init(key), None, is_new=True))(KEY)
    assert_close(train(KEY, **changes).policy.params, expected.policy.params)
    baseline = train(KEY, **before).metrics["loss"]
    for name, value in changes.items():
        assert (train(KEY, **before | {name: value}).metrics["loss"] != baseline).any(), name


@only("a2c")
def test_memory_does_not_grow_with_total_steps(algorithm):
    def footprint(updates):
        train = algorithm.make_train(small(algorithm, updates))
        usage = jax.jit(train).lower(KEY).compile().memory_analysis()
        return usage.temp_size_in_bytes + usage.output_size_in_bytes

    assert footprint(10**7) <= footprint(300) + 256


@pytest.mark.parametrize("last_step", [2**31 + 2**20, 2**32 + 2**20, 2**40])
@only("a2c")
def test_step_is_right_past_two_to_the_31(algorithm, last_step):
    config = small(algorithm, num_envs=64, rollout_length=256, total_steps=last_step)
    runner = runner_of(config, Constant())

    @jax.jit
    def finish(key):
        state = runner.init(key)._replace(updates=jnp.int32(config.num_updates - 2))
        state = runner.advance(state, 2, jnp.array(True))
        return runner.step(state), state.diverged_at

    step, diverged_at = finish(KEY)
    assert (int(step), int(diverged_at)) == (last_step, 0)
    assert jax.eval_shape(lambda: trained(runner)).metrics["step"].dtype == step.dtype


def test_64_bit_mode_counts_in_int64_and_learns_in_float32(algorithm):
    with jax.enable_x64(True):
        config = small(
            algorithm,
            total_steps=2**32,
            num_envs=8,
            env="Pendulum-v1",
            recurrent="lstm",
            **NORMALISED,
        )
        train = algorithm.make_train(config, env=gymnax.make(config.env))
        result = jax.eval_shape(train, KEY)
    assert result.metrics["step"].dtype == np.int64
    assert {x.dtype.name for x in jax.tree.leaves(result.policy)} == {"float32"}


def test_metrics_have_one_truthful_row_per_interval(algorithm):
    config = small(algorithm, total_steps=7 * 64 + 63, num_logs=3, env_options={"terminate_at": 40})
    metrics = algorithm.make_train(config, env=Constant())(jax.random.PRNGKey(0)).metrics
    assert metrics["step"].tolist() == [2 * 64, 4 * 64, 7 * 64]
    assert metrics["episodes"].tolist() == [0, 4, 4]
    assert_same(metrics["episode_return"], np.array([np.nan, 40, 40]))
    assert {x.shape for x in metrics.values()} == {(3,)}
    assert {"value", "loss", "policy_loss", "value_loss", "entropy"} < metrics.keys()
