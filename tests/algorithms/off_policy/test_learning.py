import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import extend
from tests.algorithms.off_policy.variants import Choice, Dial, is_continuous, make_train, tiny
from tests.helpers import KEY, Constant, Memory, assert_close, runner_of

pytestmark = pytest.mark.slow

ENDS = {
    # The best return from each of three steps, with gamma = 0.5.
    "time limit": ({"max_steps_in_episode": 3}, [2]),
    "termination": ({"terminate_at": 3}, [1.75, 1.5, 1]),
}


@pytest.mark.parametrize(
    ("variant", "end"),
    [
        *((name, end) for name in ("pqn", "dqn", "sac", "td3") for end in ENDS),
        *(("rainbow", "termination"), ("fast-sac", "time limit"), ("fast-td3", "termination")),
    ],
)
def test_known_q_values_are_found(variant, end):
    options, best = ENDS[end]
    changes = {"gamma": 0.5, "learning_rate": 0.01, "anneal_learning_rate": True}
    changes |= {"env_options": options, "hidden_sizes": (16,)}
    if is_continuous(variant):
        changes |= {"critic_sizes": (32, 32), "tau": 0.1, "batch_size": 64, "buffer_size": 4000}
        changes |= {"warm_up_steps": 512, "rollout_length": 1, "normalize_observations": False}
        # With no noise in the targets and no bonus for entropy, Q is the best policy's.
        sac = {"temperature": 1e-4, "tune_temperature": False}
        changes |= sac if "sac" in variant else {"target_noise": 0.0}
    elif variant == "pqn":
        changes |= {"q_lambda": 0.0, "final_epsilon": 0.5, "num_epochs": 1, "num_minibatches": 1}
    else:  # A random action within a longer window would lower the target.
        changes |= {"n_step": 1, "target_period": 20, "final_epsilon": 0.5}
    config, env = tiny(variant, 1000, **changes), Dial() if is_continuous(variant) else Choice()
    result = make_train(config, env=env)(KEY)

    seen, best = jnp.eye(4)[None, : len(best)], np.array([best])
    distribution = result.policy.look(seen).distribution
    if not is_continuous(variant):
        values = result.policy.params.in_task_units(distribution.values)
        np.testing.assert_allclose(values, best[..., None] + [-1, 0], atol=0.05)
        return
    np.testing.assert_allclose(distribution.mode(), 8, atol=0.8)
    runner = runner_of(config, env)
    critics = extend.Critics(config, runner.context, runner.algorithm.actor)
    for unit, cost in [(0.5, 0), (-0.5, 1)]:  # the actions 8 and 4
        found = critics.judge(result.state.learner.critics, seen, jnp.full((*best.shape, 1), unit))
        np.testing.assert_allclose(found, best - cost, atol=0.1)


@pytest.mark.parametrize(
    ("variant", "changes"), [("pqn", {"q_lambda": 0.8}), ("dqn", {"n_step": 4})]
)
def test_a_target_of_several_steps_bootstraps_at_a_time_limit(variant, changes):
    options = {"env_options": {"max_steps_in_episode": 3}, "gamma": 0.8, "learning_rate": 0.03}
    changes = changes | ({"target_period": 10} if variant == "dqn" else {})
    policy = make_train(tiny(variant, 600, **options, **changes), env=Constant())(KEY).policy
    assert policy.value(jnp.ones(1), policy.initial_carry()) == pytest.approx(5, abs=0.05)


def test_sac_tunes_its_entropy_to_the_target():
    config = tiny("sac", 1500, learning_rate=0.01, target_entropy=-0.5, gamma=0.0, num_logs=5)
    metrics = make_train(config, env=Dial())(KEY).metrics
    assert metrics["entropy"][-1] == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize(("recurrent", "low", "high"), [("none", 0.44, 0.56), ("lstm", 0.95, 1)])
def test_only_a_recurrent_pqn_remembers(recurrent, low, high):
    config = tiny("pqn", 300, num_envs=16, recurrent=recurrent, learning_rate=0.01)
    policy = make_train(config, env=Memory())(KEY).policy
    assert low <= jaxrl.evaluate(policy, Memory(), KEY, num_episodes=1000).returns.mean() <= high


class Gates(Constant):
    """Action 2 pays most, but the cue masks it, and then it is NaN. Action 1 pays 1."""

    def look(self, state, params):
        return {"cue": state.cue, "action_mask": jnp.array([1, 1, state.cue]) * (state.time < 2)}

    def pay(self, key, state, action, params):
        return jnp.where((action == 2) & (state.cue == 0), jnp.nan, action)

    def ends(self, state, params):
        return state.time >= 2

    def action_space(self, params):
        return type(super().action_space(params))(3)


@pytest.mark.parametrize("variant", ["pqn", "dqn", "rainbow"])
def test_a_masked_action_is_neither_taken_nor_bootstrapped_from(variant):
    changes = {} if variant == "pqn" else {"target_period": 20}
    config = tiny(variant, 600, gamma=0.5, learning_rate=0.02, final_epsilon=0.02, **changes)
    result = make_train(config, env=Gates())(KEY)
    assert np.isfinite(result.metrics["loss"]).all()
    returns = jaxrl.evaluate(result.policy, Gates(), KEY).returns
    assert np.unique(returns).tolist() == [2, 4]
    # It cannot tell the two steps apart, so Q = 1 + Q / 4 where action 2 is masked.
    value = result.policy.value({"cue": 0, "action_mask": np.array([1, 1, 0])}, ())
    assert_close(value, 4 / 3, 0.1)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("preset", "steps", "target"),
    [
        ("dqn/cartpole", 50_000, 100),
        ("pqn/cartpole", 150_000, 100),
        ("sac/pendulum", 8000, -500),
        ("td3/pendulum", 10_000, -500),
    ],
)
def test_a_preset_learns(preset, steps, target):
    """A random policy scores 22 and -1,200. `docs/results.md` has the whole runs' scores."""
    config = jaxrl.load_config(preset, total_steps=steps, num_logs=10)
    assert np.nanmax(make_train(config)(KEY).metrics["episode_return"]) >= target


def test_exploration_follows_its_settings():
    def actions(variant, env, **changes):
        config = tiny(variant, 2, num_envs=512, buffer_size=4096, learning_rate=0, **changes)
        return jax.device_get(make_train(config, env=env)(KEY).state.stored.rows.action)

    taken = actions("dqn", Choice(), final_epsilon=0.2, exploration_share=0.5)
    shares = taken.reshape(512, 2, 4).mean((0, 2))
    assert np.minimum(shares, 1 - shares).tolist() == pytest.approx([0.5, 0.1], abs=0.03)

    taken = actions("td3", Dial(), warm_up_steps=2048, exploration_noise=0.05)
    warm_up, noisy = taken[:, :4], taken[:, 4:]
    assert 2 <= warm_up.min() < 2.1 < 9.9 < warm_up.max() <= 10
    assert [warm_up.std(), noisy.std()] == pytest.approx([8 / 12**0.5, 0.05 * 4], rel=0.05)
