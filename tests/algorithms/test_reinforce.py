import dataclasses
import itertools
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.extend import Descent
from jaxrl.ops.masking import select
from jaxrl.runs.store import checkpoints
from tests.helpers import (
    KEY,
    RAW,
    Clock,
    Constant,
    Memory,
    OnHost,
    ShortOrLong,
    assert_close,
    assert_same,
    collect,
    member,
    runner_of,
    untimed,
)
from tests.hosted import Probe
from tests.runs.folders import after_rows

pytestmark = pytest.mark.slow


def small(**changes):
    fields = {"total_episodes": 16, "rollout_length": 22, "chunk_length": 4, "hidden_sizes": (8,)}
    fields |= RAW | {"shared_network": True, "standardize_returns": True, "baseline": False}
    fields |= {"recurrent_size": 8} if "recurrent" in changes else {}
    return jaxrl.reinforce.Config(**fields | changes)._inheriting()


def gradients(runner, state, episodes):
    """Each worker's, as `learn` hands them to the optimiser."""

    def run(state, episodes):
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Descent, "apply", lambda _, *x: seen.append(x[0]) or x[2:0:-1])
            runner.algorithm.learn(state, episodes, KEY)
        return seen[0]

    return jax.jit(run)(state, episodes)


class Doors(Clock):
    """Up to three steps. Step `t` pays `t` for action 1, and action 0 pays 1/2 and ends it."""

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward, ends = jnp.where(action, state.time, 0.5), (action == 0) | (state.time == 3)
        return self.look(state, params), state, reward, ends, {}


@pytest.mark.parametrize("baseline", [False, True])
def test_the_gradient_is_the_exact_one_of_an_enumerable_task(baseline):
    changes = {"standardize_returns": False, "baseline": baseline, "value_coef": 0}
    runner = runner_of(
        small(num_envs=64, rollout_length=3, chunk_length=2, gamma=1, **changes), Doors()
    )
    state, episodes = collect(runner)

    def chances(weights):
        """Of the four episodes: leaving on step 1, 2 or 3, or never."""
        policy = runner.policy(state.params._replace(weights=weights))
        times = np.float32([0, 1, 2]).reshape(3, 1, 1)
        logits = policy.apply({"shared": ()}, times, np.zeros((3, 1), bool))[1].distribution.logits
        leave, stay = jax.nn.softmax(logits[:, 0]).T
        return jnp.append(leave, 1) * jnp.append(1, jnp.cumprod(stay))

    weights, returns = state.params.weights, np.array([0.5, 1.5, 3.5, 6])
    exact = jax.jit(jax.grad(lambda weights: -chances(weights) @ returns))(weights)
    kinds = (episodes.action * episodes.valid).sum(0)
    one_each = np.array([kinds.tolist().index(kind) for kind in range(4)])
    each, shares = member(gradients(runner, state, episodes), one_each), jax.jit(chances)(weights)
    assert_close(jax.tree.map(lambda x: np.tensordot(shares, x, 1), each), exact)
    assert abs(exact["policy_head"]["bias"]).min() > 0.5


@pytest.fixture(scope="module")
def recurrent():
    """Three workers with an LSTM, whose CartPole episodes end or reach the cap."""
    changes = {"recurrent": "lstm", "anneal_learning_rate": False, "learning_rate": 0.01}
    runner = runner_of(small(num_envs=3, normalize_returns=False, microbatch_size=8, **changes))
    state, episodes = collect(runner)
    assert len(set(episodes.valid.sum(0).tolist())) > 1
    return runner, state, episodes


def plain_gradient(runner, params, episodes, worker):
    """Of one unpadded episode, in one pass, with returns from a Python loop."""
    length = int(episodes.valid[:, worker].sum())
    seen, action, reward = member(
        (episodes.observation, episodes.action, episodes.reward), np.s_[:length, worker, None]
    )
    returns = np.array([*itertools.accumulate(reward[::-1], lambda g, r: r + 0.99 * g)][::-1])
    returns = (returns - returns.mean()) / returns.std()

    def loss(weights):
        policy = runner.policy(params._replace(weights=weights))
        memory = jax.tree.map(lambda x: x[None], policy.initial_carry())
        outputs = policy.apply(memory, seen, np.zeros((length, 1), bool))[1]
        return -(outputs.distribution.log_prob(jnp.asarray(action)) * returns).sum()

    return jax.jit(jax.grad(loss))(params.weights)


def test_chunks_give_the_whole_gradient_and_workers_sum_their_own_adam_steps(recurrent):
    runner, state, episodes = recurrent
    plain = [plain_gradient(runner, state.params, episodes, worker) for worker in range(3)]
    assert_close(gradients(runner, state, episodes), jax.tree.map(lambda *x: np.stack(x), *plain))

    # Twice from the same weights, the second time with the episodes passed to the next worker.
    adam, learn, weights = optax.adam(0.01), jax.jit(runner.algorithm.learn), state.params.weights
    states, now, update = [adam.init(weights)] * 3, state, jax.jit(adam.update)
    for order in ([0, 1, 2], [1, 2, 0]):
        steps, states = zip(*map(update, (plain[i] for i in order), states), strict=True)
        rows = member(episodes._replace(start_carry=None, chunk_carries=None), np.s_[:, order])
        passed = rows._replace(chunk_carries=member(episodes.chunk_carries, order))
        now, _ = learn(now._replace(params=state.params), passed, KEY)
        assert_close(now.params.weights, jax.tree.map(lambda *x: sum(x), weights, *steps), 2e-4)


def test_one_worker_is_plain_reinforce_with_adam():
    config = small(num_envs=1, total_episodes=1, learning_rate=0.01, baseline=False)
    state, episodes = collect(runner := runner_of(config))
    adam, weights = optax.adam(0.01), state.params.weights
    step, _ = adam.update(plain_gradient(runner, state.params, episodes, 0), adam.init(weights))
    trained = jaxrl.reinforce.make_train(config)(KEY).policy.params.weights
    assert_close(trained, optax.apply_updates(weights, step), 2e-4)


def test_padding_changes_nothing(recurrent):
    runner, state, clean = recurrent
    rows = clean._replace(valid=None, start_carry=None, chunk_carries=None)
    junk = jax.tree.map(
        lambda x: ~x if x.dtype == bool else x + (np.nan if x.dtype == "float32" else 99), rows
    )
    dirty = select(clean.valid, rows, junk)._replace(
        valid=clean.valid, start_carry=clean.start_carry, chunk_carries=clean.chunk_carries
    )
    learn = jax.jit(runner.algorithm.learn)
    assert_same(learn(state, dirty, KEY), learn(state, clean, KEY))


@pytest.mark.parametrize("options", [{"terminate_at": 1}, {"reward": 0.0}])
def test_one_step_or_no_reward_is_no_nan_and_no_change(options):
    train = jaxrl.reinforce.make_train(small(env_options=options), env=Constant())
    moved, still = (train(KEY, learning_rate=rate) for rate in (0.1, 0.0))
    assert_same(moved.policy, still.policy)
    assert np.isfinite(moved.metrics["loss"]).all()


def test_a_capped_episode_leaks_nothing_into_the_next():
    changes = {"standardize_returns": False, "baseline": True, "gamma": 0.5, "learning_rate": 0.01}
    config = small(rollout_length=3, chunk_length=2, total_episodes=4000, num_logs=4, **changes)
    result = jaxrl.reinforce.make_train(config, env=Clock())(KEY)
    values = [result.policy.value([t], result.policy.initial_carry()) for t in (0.0, 1.0, 2.0)]
    assert values == pytest.approx([1.75, 1.5, 1], abs=0.02)
    assert result.metrics["step"].tolist() == [3000, 6000, 9000, 12000]
    assert result.metrics["episode_return"].tolist() == [3] * 4


def test_step_counts_real_steps_and_nothing_compiles_per_length(tmp_path, compiles):
    config = small(num_envs=2, total_episodes=0, total_steps=300, num_logs=30, test_env="same")
    whole = jaxrl.reinforce.make_train(config, env=ShortOrLong())(KEY)
    fitted = jaxrl.fit(
        config, tmp_path, env=ShortOrLong(), checkpoint_every_episodes=10, keep_checkpoints=9
    )
    metrics = jax.device_get(fitted.metrics)
    assert_close(
        np.diff(metrics["step"], prepend=0), metrics["episodes"] * metrics["episode_length"]
    )
    assert metrics["step"][-2] < 300 <= metrics["step"][-1]
    assert len(set(metrics["episode_length"])) > 2
    assert compiles.count("jit(advance)") == 1
    assert len(checkpoints.saved_steps(tmp_path)) == -(-metrics["episodes"].sum() // 10)
    # An interval that a long episode passes over is an empty row of train's, and no row of fit's.
    is_used = whole.metrics["episodes"] > 0
    assert not is_used.all()
    assert_close((whole.policy, member(whole.metrics, is_used)), (fitted.policy, metrics))


def test_both_runners_and_two_devices_and_vmap_give_the_same_run():
    normalised = {"normalize_observations": True, "normalize_returns": True, "baseline": True}
    config = small(recurrent="gru", learning_rate=0.01, **normalised)
    keys = jax.vmap(jax.random.key)(np.arange(2))
    alone = member(jax.vmap(jaxrl.reinforce.make_train(config))(keys)._replace(state=None), 0)
    for env in (None, OnHost("CartPole-v1", {}, steps_per_episode=24)):
        split = jaxrl.reinforce.make_train(dataclasses.replace(config, num_devices=2), env=env)(KEY)
        assert_close((split.policy, untimed(split.metrics)), (alone.policy, alone.metrics), 1e-4)


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1", Probe])
def test_a_run_resumes_exactly_even_on_the_host(env, tmp_path, monkeypatch):
    config, own = (small(env=env), {}) if isinstance(env, str) else (small(), {"env": env})
    whole = jaxrl.fit(config, tmp_path / "whole", **own)
    after_rows(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(config, tmp_path / "cut", **own)
    assert checkpoints.saved_steps(tmp_path / "cut") == [whole.metrics["step"][1]]
    resumed = jaxrl.fit(config, tmp_path / "cut", **own)
    assert_same((resumed.policy, untimed(resumed.metrics)), (whole.policy, untimed(whole.metrics)))
    assert len(set(whole.metrics["episode_length"].tolist())) > 1


def test_memory_crosses_chunks():
    changes = {"standardize_returns": False, "baseline": True, "learning_rate": 0.003}
    config = small(
        recurrent="lstm",
        rollout_length=4,
        chunk_length=1,
        num_envs=8,
        total_episodes=8000,
        **changes,
    )
    policy = jaxrl.reinforce.make_train(config, env=Memory())(KEY).policy
    assert jaxrl.evaluate(policy, Memory(), KEY).returns.mean() >= 0.95


def test_a_full_size_update_of_a_capped_episode_needs_under_two_gigabytes():
    runner = runner_of(jaxrl.load_config("reinforce/seaquest", num_envs=1))
    state = jax.eval_shape(runner.init, KEY)
    episodes = runner.shapes(1).trajectory
    assert episodes.observation.shape == (10_016, 1, 3 * 210 * 160)
    program = jax.jit(runner.algorithm.learn).lower(state.learner, episodes, KEY).compile()
    usage = program.memory_analysis()
    assert usage.argument_size_in_bytes + usage.temp_size_in_bytes < 2e9


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"policy_lag": 1}, "policy_lag .* IMPALA"), ({"total_steps": 2**32}, "lower total_steps")],
)
def test_bad_settings(changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.reinforce.Config(**changes)
