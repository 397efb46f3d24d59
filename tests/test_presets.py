import dataclasses

import jax
import numpy as np
import pytest

import jaxrl
from benchmarks.scores import scores
from jaxrl.core.config_files import presets
from tests.helpers import KEY


@pytest.mark.parametrize(
    ("preset", "target"),
    [("ppo/cartpole", 495), ("a2c/cartpole", 475), ("ppo/pendulum", -200)],
)
def test_the_median_of_eight_seeds_reaches_its_target(preset, target):
    assert np.median(scores(preset, 8)) >= target


def test_salina_reaches_95():
    # Its constant learning rate lets a run fall again, so the last policy's score is partly luck.
    train = jaxrl.map_runs(jaxrl.a2c.make_train("a2c/salina"))
    curves = train(jax.vmap(jax.random.key)(np.arange(8))).metrics["episode_return"]
    assert np.median(curves.max(1)) >= 95


def test_the_cnn_learns_breakout():
    # A random policy scores about 0.5. The whole presets take minutes: see benchmarks/scores.py.
    config = jaxrl.load_config(
        "ppo/breakout_cnn", total_steps=100_000, rollout_length=16, num_epochs=2
    )
    assert jaxrl.ppo.make_train(config)(KEY).metrics["episode_return"][-1] > 2


@pytest.mark.parametrize("preset", presets())
def test_every_preset_builds_a_whole_program(preset):
    config = jaxrl.load_config(preset)
    assert config.algorithm == preset.partition("/")[0]
    result = jax.eval_shape(getattr(jaxrl, config.algorithm).make_train(preset), KEY)
    assert result.metrics["episode_return"].shape == (100,)


def test_salina_has_the_published_settings():
    config = jaxrl.load_config("a2c/salina")
    published = {
        "env_options": {"max_steps_in_episode": 100},
        "hidden_sizes": (32,),
        "activation": "relu",
        "shared_network": False,
        "num_envs": 4,
        "rollout_length": 15,
        "gamma": 0.95,
        "gae_lambda": 0,
        "entropy_coef": 0.001,
        "value_coef": 1,
        "policy_coef": 0.1,
        "optimizer": "adam",
        "learning_rate": 0.01,
        "anneal_learning_rate": False,
        "max_grad_norm": np.inf,
        "seed": 432,
    }
    assert {name: dataclasses.asdict(config)[name] for name in published} == published
    assert config.num_updates == 10_000
