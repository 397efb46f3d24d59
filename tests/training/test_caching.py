import dataclasses

import jax
import pytest

import jaxrl
from jaxrl.core.config.tracing import free_floats
from jaxrl.training import caching
from tests.algorithms.golden.runs import RUNS
from tests.algorithms.off_policy.variants import tiny
from tests.helpers import KEY, assert_close, python, runner_of, small


def test_a_cell_that_is_run_again_gets_the_same_function_unless_anything_has_changed():
    def made(**changes):
        return jaxrl.a2c.make_train(small(jaxrl.a2c, **changes))

    first = made()
    assert made() is first is made(seed=3)
    assert made(gamma=0.5) is not first
    assert made(env_options={"gravity": 5.0}) is not made(env_options={"gravity": 6.0})
    assert made(env="gymnasium:CartPole-v1") is not made(env="gymnasium:CartPole-v1")

    jaxrl.extend.register_network("kept", lambda spec: jaxrl.networks.MLP((4,)))
    assert made(network="kept") is not made(network="kept")


@pytest.mark.parametrize("name", ["ppo-compiled", pytest.param("td3", marks=pytest.mark.slow)])
def test_other_floats_compile_nothing_and_train_as_constants_do(name, compiles):
    config = jaxrl.load_config(RUNS[name]) if name in RUNS else tiny(name)
    make_train = getattr(jaxrl, config.algorithm).make_train
    changes = {name: 0.937 * float(x) for name, x in free_floats(config).items()}
    other = dataclasses.replace(config, **changes)._inheriting()
    make_train(config._inheriting())(KEY)
    compiles.clear()
    found = make_train(other)(KEY).state.learner
    assert compiles == []

    caching._kept.clear()
    assert_close(found, jax.jit(make_train(other))(KEY).state.learner, 1e-4)


def test_fit_has_one_program_for_other_floats_unless_they_turn_something_off():
    def program(**changes):
        update = runner_of(small(jaxrl.a2c, **changes)).programs()["update"]
        return update.function.lower(*update.arguments).as_text()

    first = program(learning_rate=0.1, entropy_coef=0.1)
    assert first == program(learning_rate=0.2, entropy_coef=0.3) != program(entropy_coef=0.0)


def test_a_float_with_no_effect_is_refused_though_its_program_is_there():
    fields = {"optimizer": "rmsprop", "total_steps": 1024}
    jaxrl.a2c.make_train(fields)
    with pytest.raises(jaxrl.ConfigError, match="adam_beta1 has no effect"):
        jaxrl.a2c.make_train(fields | {"adam_beta1": 0.8})


def test_a_host_environment_trains_with_the_floats_of_its_own_config():
    def weights(rate):
        config = small(jaxrl.a2c, 1, env="envpool:CartPole-v1", learning_rate=rate)
        return jax.tree.leaves(jaxrl.a2c.make_train(config)(KEY).policy.params.weights)[0]

    assert (weights(0.1) != weights(0.2)).any()


@pytest.mark.slow
def test_a_new_process_finds_train_on_the_disk_and_leaves_jaxs_cache_off(tmp_path, monkeypatch):
    code = """
import jax, jaxrl
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
jaxrl.a2c.make_train({"total_steps": 128, "hidden_sizes": []})(jax.random.key(0))
print(any(hits), jax.config.jax_compilation_cache_dir)
"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [python("-c", code).stdout for _ in range(2)] == ["False None\n", "True None\n"]
