"""A broken plug-in gets one line that names it, and a setting with no effect a warning."""

import dataclasses
import itertools
import re
import warnings

import flax.linen as nn
import jax.numpy as jnp
import optax
import pytest

import jaxrl
from jaxrl import extend, feeds
from jaxrl.cli import main
from jaxrl.core.config_files import presets
from jaxrl.core.records import UserObjects
from jaxrl.runners.inert import warn_of_inert
from tests.extend import lab
from tests.helpers import KEY, runner_of, small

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
        (small(jaxrl.a2c, recurrent_size=9), {}, "recurrent_size .* since recurrent = none"),
        (small(jaxrl.a2c, attention_heads=9), {}, "attention_heads .* since network = mlp"),
        (small(jaxrl.a2c, learning_rate=9), {"optimizer": optax.sgd(1)}, "your own optimizer"),
        (
            jaxrl.reinforce.Config(value_coef=9, baseline=False),
            {},
            "coef .* baseline = false",
        ),
        (jaxrl.reinforce.Config(timeout_is_terminal=True), {}, "since algorithm = reinforce"),
    ],
)
def test_a_setting_with_no_effect_warns(config, own, message):
    with pytest.warns(UserWarning, match=message) as caught:
        extend.make_train(config, **own)
    assert len(caught) == 1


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
    runner = runner_of(config)
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_inert(runner, UserObjects())
    assert not [str(x.message) for x in caught]
