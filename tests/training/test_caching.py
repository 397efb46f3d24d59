import pytest

import jaxrl
from tests.helpers import python, small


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
