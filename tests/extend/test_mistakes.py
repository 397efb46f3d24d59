"""A broken plug-in gets one line that names it, as does a setting with no effect."""

import dataclasses
import itertools
import re

import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest

import jaxrl
from jaxrl import extend, feeds
from jaxrl.cli import main
from jaxrl.core.config.files import presets
from jaxrl.core.config.loading import to_toml
from jaxrl.training.inert import refuse_inert
from tests.extend import lab
from tests.helpers import KEY, runner_of

NUMBERS = itertools.count()


def refused(call, compiles):
    with pytest.raises(jaxrl.ConfigError) as caught:
        call()
    assert "jit(run)" not in compiles
    (line,) = str(caught.value).splitlines()
    return line


def learning(change):
    return lambda built: built._replace(learn=lambda *x: change(*built.learn(*x)))


def acting(change):
    def broken(built):
        act = built.actor.act
        built.actor.act = lambda *x: change(*act(*x))
        return built

    return broken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: None, "the build of .* returned a NoneType; return an extend.Algorithm"),
        (
            lambda x: extend.Algorithm(*x[:3]),
            r"build of .*test_mistakes.py:\d+: .*missing .*'learn'",
        ),
        (lambda x: x._replace(learn=None), "its learn is None"),
        (lambda x: x._replace(feed=feeds.Rollouts(3)), "give that config.rollout_length"),
        (lambda x: x._replace(feed=feeds.Episodes(16)), "subclasses extend.EpisodeConfig"),
        (lambda x: x._replace(init=lambda key: {}), "the init of .* NamedTuple with `params`"),
        (learning(lambda state, metrics: state), "the learn of .* the state and a dict"),
        (learning(lambda state, metrics: (state, {})), "need a mean named 'loss'"),
        (learning(lambda state, x: (state, x | {"episode_return": 0})), "none named .*_return"),
        (learning(lambda state, x: (state, x | {"q": jnp.ones(3)})), r"metric 'q' is \(3,\)"),
        (learning(lambda state, x: (state._replace(return_statistics=None), x)), "becomes None"),
        (learning(lambda state, x: jnp.ones(2) + jnp.ones(3)), r"mistakes.py:\d+: .*incompatible"),
        (acting(lambda action, *others: (action[None], *others)), "the act of .* shapes"),
        (acting(lambda action, carry, extras: (action, (), extras)), "carry.* was float32"),
    ],
)
def test_a_broken_algorithm(change, message, compiles):
    name = f"broken_{next(NUMBERS)}"
    broken = type("Broken", (jaxrl.a2c.Config,), {"algorithm": name})
    make_train = extend.register_algorithm(broken, lambda *x: change(jaxrl.a2c.build(*x)))
    line = refused(lambda: make_train({"rollout_length": 16, "hidden_sizes": ()})(KEY), compiles)
    assert re.search(message, line)
    assert f"algorithm {name!r}" in line


class Wrong(lab.Corridor):
    def reset(self, key):
        return (0, 0), extend.TimeStep(jnp.zeros(2))

    def step(self, state, action, key):
        return state, extend.TimeStep(jnp.zeros(2))


extend.register_network("nothing", lambda spec: None)
extend.register_suite("wrong", lambda name: Wrong(3) if name == "Shape" else lab.Coin())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"network": "nothing"}, "in network 'nothing': .* must be an instance"),
        ({"network": "wide", "network_options": {"with": 1}}, "in network 'wide': .*'with'"),
        ({"network": "wid"}, "did you mean 'wide'.*--import"),
        ({"env": "lab:Hall"}, r"in env 'lab:Hall', at .*lab.py:\d+: KeyError"),
        ({"env": "labs:Hall"}, "unknown env prefix 'labs'; did you mean 'lab'"),
        ({"env": "wrong:Shape"}, r"have shapes \[2\], but their space \[1\]"),
        ({"env": "wrong:Kind"}, "register its suite with on_host=True"),
    ],
)
def test_a_broken_network_or_suite(fields, message, compiles):
    assert re.search(message, refused(lambda: jaxrl.a2c.make_train(fields), compiles))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: extend.register_network("mlp", abs), "network 'mlp' is built in"),
        (lambda: extend.register_network("wide", abs), "'wide' is taken by tests.extend.lab"),
        (lambda: extend.register_network("dense", nn.Dense(3)), "needs a function"),
        (lambda: extend.register_suite("a:b", abs), "must be one word"),
        (lambda: extend.register_algorithm(jaxrl.ppo.Config, abs), "'ppo' is built in"),
        (lambda: extend.register_algorithm(extend.RunConfig, abs), "RunConfig needs a name"),
        (
            lambda: extend.register_algorithm(lab.Config, None),
            "'elite' is registered with a NoneType",
        ),
    ],
)
def test_a_bad_registration(call, message, compiles):
    assert message in refused(call, compiles)


def test_a_notebook_may_run_a_cell_again():
    cell, notebook = "extend.register_network('again', abs)", {"__name__": "__main__"}
    for _ in range(2):
        exec(cell, notebook | {"extend": extend})
    assert jaxrl.a2c.Config(network="again").network == "again"


TWICE = "from jaxrl import extend\n" + "extend.register_network('twice', abs)\n" * 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fails.py", "\nimport no_such_thing", r"fails.py:2: ModuleNotFoundError"),
        ("exits.py", "raise SystemExit(0)", "exits.py:1: SystemExit"),
        ("unfinished.py", "def f(", r"SyntaxError: .*unfinished.py, line 1"),
        ("twice.py", TWICE, "twice.py:3: network 'twice' is taken by twice"),
        ("random.py", "", "the name random.py is taken by"),
        ("absent.py", None, "No such file"),
    ],
)
def test_a_failing_import(name, text, message, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "only to restore the path")
    if text is not None:
        (tmp_path / name).write_text(text)
    assert main(["train", "a2c", "--import", str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"in --import .*{name}.*", line)
    assert re.search(message, line)


@pytest.mark.parametrize(
    ("config", "own", "message"),
    [
        (jaxrl.a2c.Config(recurrent_size=9), {}, "recurrent_size .* since recurrent = none"),
        (jaxrl.a2c.Config(attention_heads=9), {}, "attention_heads .* since network = mlp"),
        (jaxrl.a2c.Config(learning_rate=9), {"optimizer": optax.sgd(1)}, "your own optimizer"),
        (
            jaxrl.reinforce.Config(value_coef=9, baseline=False),
            {},
            "coef .* baseline = false",
        ),
        (jaxrl.a2c.Config(stop_at_return=9), {}, "stop_at_return acts only under fit"),
        (jaxrl.reinforce.Config(timeout_is_terminal=True), {}, "since algorithm = reinforce"),
    ],
)
def test_a_typed_setting_with_no_effect_is_refused(config, own, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        extend.make_train(config, **own)


def test_a_preset_or_a_stored_run_may_have_a_setting_with_no_effect(tmp_path):
    own = {"optimizer": optax.sgd(0.1)}
    preset = dataclasses.replace(jaxrl.load_config("ppo/breakout"), env="CartPole-v1")
    jaxrl.ppo.make_train(preset, **own)
    (path := tmp_path / "stored.toml").write_text(to_toml(jaxrl.ppo.Config(recurrent_size=3)))
    jaxrl.ppo.make_train(path)
    with pytest.raises(jaxrl.ConfigError, match="learning_rate has no effect"):
        jaxrl.ppo.make_train(dataclasses.replace(preset, learning_rate=0.123), **own)


def test_sac_still_uses_the_settings_of_its_critics_and_its_temperature():
    config = jaxrl.sac.Config(env="Pendulum-v1", activation="elu", learning_rate=0.01)
    own = {"optimizer": optax.sgd(0.1), "network": jaxrl.networks.MLP((4,))}
    jaxrl.sac.make_train(config, **own)
    for name, changes in {
        "learning_rate": {"tune_temperature": False},
        "weight_decay": {"weight_decay": 0.1},
    }.items():
        with pytest.raises(jaxrl.ConfigError, match=f"{name} has no effect"):
            jaxrl.sac.make_train(dataclasses.replace(config, **changes), **own)


def test_an_algorithm_has_only_the_settings_of_its_parts():
    names = {field.name for field in dataclasses.fields(lab.Config)}
    assert not names & {"gamma", "entropy_coef", "shared_network", "num_minibatches"}
    with pytest.raises(jaxrl.ConfigError, match="unknown elite setting 'gamma'"):
        lab.Config(gamma=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("preset", presets())
def test_no_preset_has_a_setting_with_no_effect(preset):
    config = jaxrl.load_config(preset)
    if preset == "ppo/playground_go1":  # whose robot would have to be downloaded
        config = dataclasses.replace(config, env="playground:CartpoleBalance", env_options={})
    runner = runner_of(config._inheriting(()))
    refuse_inert(runner.config, runner.algorithm.actor, ())
