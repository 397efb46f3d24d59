import json
import runpy
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jaxrl
from jaxrl import extend
from jaxrl.cli import main
from jaxrl.core.config.files import refuse_imports
from jaxrl.envs.making import make_env
from tests.agents import games
from tests.helpers import KEY, ROOT, python

TINY = {"num_envs": 4, "rollout_length": 8, "total_steps": 128, "hidden_sizes": (8,), "num_logs": 2}
FLAGS = "--num-envs 4 --rollout-length 8 --total-steps 128 --hidden-sizes 8 --num-logs 2".split()  # noqa: SIM905
SPREAD = "pettingzoo:mpe2.simple_spread_v4"
TicTacToe = runpy.run_path(str(ROOT / "examples/tic_tac_toe.py"))["TicTacToe"]


@pytest.mark.parametrize(
    ("algorithm", "settings", "game", "message"),
    [
        ("dqn", {}, games.Matrix, "dqn can serve only one"),
        ("sac", {}, games.Matrix, "sac can serve only one"),
        ("reinforce", {}, games.Matrix, "reinforce can serve only one"),
        ("amigo", {}, games.Matrix, "amigo can serve only one"),
        ("pqn", {"central_critic": True}, games.Matrix, "sum_values in pqn"),
        ("ppo", {"central_critic": True, "shared_network": True}, games.Matrix, "shared_network"),
        ("ppo", {"opponent_pool": 2}, games.Signal, "one policy that plays both sides"),
        ("ppo", {"opponent_pool": 2}, games.Lives, "needs two sides"),
        ("ppo", {"opponent_share": 0.2}, games.Matrix, "no effect, since opponent_pool = 0"),
        ("pqn", {"sum_values": True, "share_policy": False}, games.Matrix, "share_policy = false"),
        ("ppo", {"central_critic": True}, None, "no effect, since env has one agent"),
        ("pqn", {"sum_values": True}, None, "no effect, since env has one agent"),
    ],
)
def test_what_cannot_serve_is_refused(algorithm, settings, game, message):
    module = getattr(jaxrl, algorithm)
    with pytest.raises(jaxrl.ConfigError, match=message):
        module.make_train(module.Config(**settings), env=game and games.compiled(game))


def test_an_environment_of_turns_is_converted_or_refused():
    from mpe2 import simple_spread_v4

    assert len(make_env(simple_spread_v4.env, {}).spec.agents) == 3
    with pytest.raises(jaxrl.ConfigError, match="tictactoe_v3 is turn-based"):
        make_env("pettingzoo:pettingzoo.classic.tictactoe_v3", {})
    with pytest.raises(jaxrl.ConfigError, match="names the module 'mpe2.nothing'"):  # noqa: RUF043
        make_env("pettingzoo:mpe2.nothing", {})
    with pytest.raises(jaxrl.ConfigError, match="pass a function"):
        make_env(games.Hosted(games.Matrix()), {})


def test_a_runs_files_choose_no_module_outside_the_zoo():
    refuse_imports("run", [SPREAD], "")
    with pytest.raises(jaxrl.ConfigError, match="may not choose a module"):
        refuse_imports("run", ["pettingzoo:mine"], "")


def test_a_mask_in_the_info_is_obeyed():
    class Masked(games.Hosted):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {x: {"action_mask": [0, 1, 0]} for x in self.agents}

    config, env = jaxrl.a2c.Config(**TINY, log_info=["cue"]), lambda: Masked(games.Matrix())
    metrics = jaxrl.a2c.make_train(config, env=env)(KEY).metrics
    assert metrics["episode_return"].tolist() == [3, 3]
    assert 0 < metrics["info/cue"].mean() < 1


@pytest.mark.slow
def test_seeds_are_mapped_and_devices_share_the_work():
    def weights(train):
        return jax.tree.leaves(train.policy.params)

    settings = TINY | {"share_policy": False, "recurrent": "lstm", "recurrent_size": 4}
    one, two = (
        jaxrl.a2c.make_train(
            jaxrl.a2c.Config(**settings, num_devices=n), env=games.compiled(games.Lives)
        )
        for n in (1, 2)
    )
    many = jax.vmap(one)(jnp.stack([KEY, jax.random.key(1)]))
    assert list(many.policy.agents) == ["short", "long", "late"]
    for mapped, spread in zip(weights(many), weights(two(KEY)), strict=True):
        np.testing.assert_allclose(mapped[0], spread, atol=1e-4)


@pytest.mark.slow
def test_a_run_resumes_and_is_scored_exported_and_recorded(tmp_path, capsys):
    run, env = str(tmp_path / "run"), "jaxmarl:MPE_simple_tag_v3"
    assert main(["train", "a2c", "--env", env, *FLAGS, "--central-critic", "--run-dir", run]) == 0
    assert main(["train", run, "--total-steps", "256"]) == 0
    assert main(["eval", run, "--episodes", "2"]) == 0
    assert "return of adversary_2" in capsys.readouterr().out
    assert main(["eval", run, "--against", run, "--episodes", "2"]) == 0
    assert "draws" in capsys.readouterr().out
    assert main(["export", run]) == 0
    about = json.loads(zipfile.ZipFile(f"{run}/policy.adversary.zip").read("policy.json"))
    assert about["agents"] == ["adversary_0", "adversary_1", "adversary_2"]
    policy = jaxrl.load_policy(run)
    files = jaxrl.export(policy, tmp_path / "p.onnx", greedy=True)
    assert [x.name for x in files] == ["p.adversary.onnx", "p.agent_0.onnx"]
    seen = np.random.default_rng(0).normal(size=(6, 16)).astype(np.float32)
    given = {"observation": seen, "agent_id": np.full(6, 2, np.int32)}
    wanted = [
        policy.act({"adversary_2": x}, policy.initial_carry(), KEY, greedy=True)[0] for x in seen
    ]
    (actions,) = onnxruntime.InferenceSession(files[0]).run(None, given)
    assert actions.tolist() == [x["adversary_2"] for x in wanted]
    frames = jaxrl.record(policy, env, KEY, max_steps=3).frames
    assert len(frames) == 4 and (frames[0] != frames[-1]).any()
    config = jaxrl.a2c.Config(**TINY, env=env, central_critic=True, freeze=["torso"])
    later = jaxrl.a2c.make_train(config, init_from=run)(KEY).policy.params.policies
    for name, x in policy.params.policies.items():
        jax.tree.map(
            np.testing.assert_array_equal, *(y.weights["torsos_actor"] for y in (x, later[name]))
        )


@pytest.mark.slow
def test_pettingzoo_in_workers_with_its_own_state(tmp_path):
    config = jaxrl.ppo.Config(**TINY, env=SPREAD, central_critic=True, num_env_workers=2)
    policy = jaxrl.fit(config, tmp_path).policy
    assert policy.policies["agent"].spec.observation["global_state"].shape == (54,)
    with pytest.warns(UserWarning, match="were cut"):
        scores = jaxrl.evaluate(
            jaxrl.load_policy(tmp_path), SPREAD, KEY, num_episodes=2, max_steps=5
        )
    np.testing.assert_allclose(np.mean([*scores.agent_returns.values()], 0), scores.returns, 1e-5)
    assert len(jaxrl.record(policy, SPREAD, KEY, max_steps=1).frames) == 2


@pytest.mark.slow
def test_sweeps_searches_and_tables(tmp_path):
    config, env = jaxrl.a2c.Config(**TINY), games.compiled(games.Matrix)
    found = jaxrl.sweep(
        config, tmp_path / "a", seeds=[0, 1], vary={"learning_rate": [0.0, 0.3]}, env=env
    )
    assert len({x.score for x in found.members}) > 1
    assert "a2c" in str(jaxrl.table(tmp_path / "a", env=env))
    search = jaxrl.tune(
        config, tmp_path / "b", {"learning_rate": "log(1e-3, 1)"}, trials=2, env=env
    )
    assert search.config.learning_rate != config.learning_rate


def test_an_opponent_from_the_pool_plays_one_seat_and_teaches_nothing():
    class Config(jaxrl.a2c.Config):
        algorithm = "counts_its_rows"

    def build(config, context):
        def learn(state, rollout, key):
            params = state.params._replace(
                weights=jax.tree.map(lambda x: x + 1, state.params.weights)
            )
            seats = rollout.valid.reshape(-1, 2).sum(0) / (rollout.valid.size / 4)
            return state._replace(params=params), {
                "loss": 0.0,
                "first": seats[0],
                "second": seats[1],
            }

        return jaxrl.a2c.build(config, context)._replace(learn=learn)

    settings = TINY | {"num_envs": 64, "total_steps": 64 * 8 * 6, "opponent_pool": 3}
    train = extend.register_algorithm(Config, build)(
        Config(**settings, opponent_share=0.8), env=games.compiled(games.Matrix)
    )
    result = train(KEY)
    np.testing.assert_allclose(
        [result.metrics[x].mean() for x in ("first", "second")], 0.6, atol=0.05
    )
    kept = result.state.learner.pool.kept.weights["policy_head"]["bias"][:, 0]
    assert kept.tolist() == [1, 3, 5]
    assert result.state.learner.params.opponent.weights["policy_head"]["bias"][0] in (1, 3, 5)


def test_a_match_counts_each_seat():
    def playing(cells):
        bias = jnp.zeros(10).at[jnp.array(cells)].set(100.0 * np.arange(len(cells), 0, -1))
        params = policy.params.policies["player"]
        head = params.weights["policy_head"] | {"bias": bias}
        params = params._replace(weights=params.weights | {"policy_head": head})
        return policy.replace(params=policy.params._replace(policies={"player": params}))

    policy = jaxrl.a2c.make_train(jaxrl.a2c.Config(**TINY), env=TicTacToe())(KEY).policy
    top, middle, aimless = playing([0, 1, 2]), playing([3, 4, 5]), playing([3, 7, 5, 8])
    match = jaxrl.compete(top, middle, TicTacToe(), KEY, num_episodes=5)
    assert np.array(match).tolist() == [[5, 0], [0, 0], [0, 5]]
    assert match.interval("wins") == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert jaxrl.compete(top, aimless, TicTacToe(), KEY, num_episodes=5).wins.tolist() == [5, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        ("MPE_simple_spread_v3", {}, 26),
        ("overcooked", {"layout": "cramped_room", "max_steps": 9}, 9),
    ],
)
def test_jaxmarls_clocks_truncate(name, options, length):
    env, keys = make_env(f"jaxmarl:{name}", options), KEY[None]
    (state, now), step = env.reset(keys), jax.jit(env.step)
    action = jax.tree.map(lambda x: np.zeros((1, *x.shape), x.dtype), env.spec.action_parts)
    for _ in range(length):
        assert not now.last
        state, now = step(state, now.last, action, keys)
    assert now.truncated and (now.observation["signals"][0, :, 1:] == np.array([0, 1])).all()
    assert env.render(jax.tree.map(lambda x: x[0], state)).shape[2] == 3


@pytest.mark.slow
def test_smax_has_masks_deaths_and_a_state():
    options = {"scenario": "3m"}
    config = jaxrl.a2c.Config(
        **TINY | {"total_steps": 512},
        env="jaxmarl:HeuristicEnemySMAX",
        env_options=options,
        central_critic=True,
    )
    result = jaxrl.a2c.make_train(config)(KEY)
    spec = result.policy.policies["ally"].spec
    assert spec.has_action_mask and spec.observation["global_state"].shape == (72,)
    assert result.metrics["episode_length"][-1] < 100 and result.metrics["info/won"][-1] == 0


@pytest.mark.slow
def test_importing_jaxmarl_prints_nothing_and_keeps_a_notebooks_streams():
    code = """
import io, sys
streams = sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
import jaxrl.suites.jaxmarl
assert (sys.stdout, sys.stderr) == streams
"""
    done = python("-c", code)
    assert (done.returncode, done.stdout) == (0, "")
