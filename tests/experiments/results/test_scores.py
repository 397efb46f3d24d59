"""The scores of runs that have really trained."""

import functools
import json
import re
import shutil

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.loading import to_toml
from jaxrl.core.fingerprints import fingerprint
from jaxrl.training.evaluation import scoring_key
from tests.experiments.plots.test_plot import STORED
from tests.helpers import Constant, Params, Poisoned, python, small

TINY = small(jaxrl.a2c, 4, num_logs=4)
fit = functools.partial(jaxrl.fit, progress=False)


class Paying(Constant):
    def __init__(self, reward):
        self.reward = reward

    @property
    def default_params(self):
        return Params(terminate_at=3, reward=self.reward)


class Spoiling(Poisoned):
    @property
    def default_params(self):
        return Params(terminate_at=40)

    def ends(self, state, params):
        return False


def score(runs, **options):
    results = jaxrl.load_results(runs, **options)
    ((found,),) = results.scores(*results.labels)
    return found


def evaluated(folder, **options):
    config, policy = jaxrl.load_config(folder / "config.toml"), jaxrl.load_policy(folder, **options)
    key = scoring_key(config.seed)
    return jaxrl.evaluate(policy, config.env, key, env_options=config.env_options).returns.mean()


@pytest.fixture
def member(tmp_path):
    (folder,) = (STORED / "format_1_sweep").glob("*seed=*")
    return shutil.copytree(folder, tmp_path / "member")


def test_an_old_run_is_played_once_and_scores_as_its_sweep_did(member, capsys):
    stored = json.loads((member / "score.json").read_text())["score"]
    assert score(member) == stored != score(member, metric="episode_return")
    assert not capsys.readouterr().err
    (member / "score.json").unlink()
    assert score(member) == pytest.approx(stored)
    assert "scoring" in capsys.readouterr().err
    shutil.rmtree(member / "checkpoints")
    assert score(member) == score(member, metric="eval/episode_length") == pytest.approx(stored)


def test_a_score_that_is_of_something_else_is_not_taken(member):
    stored = json.loads((member / "score.json").read_text())
    for changes in ({"rank_by": "min:loss"}, {"total_steps": 300}, {"step": 300}):
        (member / "score.json").write_text(json.dumps(stored | changes | {"score": -1}))
        assert score(member) == pytest.approx(stored["score"])


def test_a_table_imports_no_module_that_a_run_names(member):
    (member / "score.json").unlink()
    text = (member / "config.toml").read_text()
    (member / "config.toml").write_text(text.replace('env = "', 'env = "gymnasium:named_by_run:'))
    with pytest.raises(jaxrl.ConfigError, match="may not choose a module"):
        jaxrl.table(member)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_train_sweep_and_table_have_one_score_for_an_algorithm_that_explores(tmp_path, capsys):
    config = jaxrl.dqn.Config(
        total_steps=400, hidden_sizes=(8,), buffer_size=400, warm_up_steps=200
    )
    (tmp_path / "dqn.toml").write_text(to_toml(config))
    assert main(["train", str(tmp_path / "dqn.toml"), "--run-dir", str(tmp_path / "run")]) == 0
    printed = re.match(r"return (\S+)", capsys.readouterr().out)[1]
    (member,) = jaxrl.sweep(config, tmp_path / "sweep", progress=False).members
    assert score(tmp_path / "run") == score(tmp_path / "sweep") == member.score
    assert f"{member.score:.2f}" == printed and not capsys.readouterr().err


@pytest.mark.slow
def test_the_score_follows_a_run_that_is_stopped_and_goes_on(tmp_path):
    fit(TINY, tmp_path, callback=lambda row, run: row["step"] == 128 and run.stop())
    early = score(tmp_path)
    assert early == evaluated(tmp_path)
    fit(TINY, tmp_path)
    assert score(tmp_path) == evaluated(tmp_path) != early
    assert score(tmp_path, until_step=128) == early


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        small(jaxrl.a2c, 100, stop_at_return=3.0),
        jaxrl.reinforce.Config(total_episodes=7, num_envs=2, rollout_length=15, hidden_sizes=(8,)),
    ],
)
def test_a_run_that_ends_by_its_own_rule_has_finished(config, tmp_path):
    assert fit(config, tmp_path).metrics["step"][-1] < config.total_steps / 2
    assert score(tmp_path) == evaluated(tmp_path)


@pytest.mark.slow
def test_a_fit_that_diverged_has_no_score(tmp_path):
    with pytest.raises(FloatingPointError):
        fit(TINY, tmp_path, env=Spoiling())
    with pytest.raises(jaxrl.ConfigError, match="diverged at step 192"):
        jaxrl.table(tmp_path)
    (tmp_path / "score.json").unlink()  # as in an earlier release
    with pytest.raises(jaxrl.ConfigError, match=r"of its 256 steps.*has diverged"):
        jaxrl.table(tmp_path)


@pytest.mark.slow
def test_your_own_environments_are_told_apart_and_scored_once(tmp_path):
    for seed, reward in enumerate([1.0, 1.0, -5.0]):
        config = jaxrl.load_config(TINY, seed=seed)
        fit(config, tmp_path / str(reward) / str(seed), env=Paying(reward))
    for runs, options in [(tmp_path / "1.0", {}), (tmp_path, {"env": Paying(1.0)})]:
        with pytest.raises(jaxrl.ConfigError, match=r"score it once with jaxrl.table\(.*env="):
            jaxrl.table(runs, **options)
    for reward in (1.0, -5.0):
        assert "| your env " in jaxrl.table(tmp_path / str(reward), env=Paying(reward))
    results = jaxrl.load_results(tmp_path)
    assert [x.tolist() for x in results.scores("a2c")] == [[-15], [3, 3]]
    assert all(env.startswith("your env Paying-") for env in results.envs)


def objects(x):
    def build():
        return gymnasium.make("Pendulum-v1", g=x)

    class Edited(Constant):
        reward = x

    return [
        Edited(),
        Paying(x),
        Paying(jnp.full(3, x)),
        Paying(jax.random.key(int(x))),
        build,
        functools.partial(gymnasium.make, "Pendulum-v1", g=x),
        nn.Sequential([nn.Dense(int(x)), nn.relu]),
        optax.chain(optax.clip_by_global_norm(1), optax.adam(optax.linear_schedule(x, 0, 9))),
    ]


def prints(x):
    return [fingerprint(one) for one in objects(x)]


def test_a_fingerprint_follows_an_objects_values():
    assert prints(1.0) == prints(1.0)
    assert len({*prints(1.0), *prints(2.0)}) == 2 * len(objects(1.0))


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process():
    code = "from tests.experiments.results.test_scores import prints; print(*prints(1.0))"
    assert python("-c", code, cwd=STORED.parents[2]).stdout.split() == prints(1.0)
