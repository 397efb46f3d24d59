import dataclasses

import jax
import numpy as np
import pytest

import jaxrl
from benchmarks import catch
from benchmarks.scores import scores
from jaxrl.core.config.files import presets
from jaxrl.core.registry import LIBRARIES
from tests.helpers import KEY, paired, runner_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "seeds", "target"),
    [
        ("ppo/cartpole", 1, 495),
        ("impala/cartpole", 8, 475),
        ("reinforce/cartpole", 3, 475),
        ("ppo/pendulum", 2, -200),
    ],
)
@pytest.mark.optimized
def test_the_median_seed_reaches_its_target(preset, seeds, target):
    """A few do where all eight in `docs/results.md` reach it. `test_cli.py` trains A2C's."""
    assert np.median(scores(preset, seeds)) >= target


@pytest.mark.slow
@pytest.mark.optimized
def test_salina_reaches_95_and_stays_solved():
    train = jaxrl.map_runs(jaxrl.a2c.make_train("a2c/salina"))
    curves = train(jax.vmap(jax.random.key)(np.arange(8))).metrics["episode_return"]
    assert np.median(curves.max(1)) >= 95 and curves[:, -5:].mean(1).min() >= 90


@pytest.mark.slow
@pytest.mark.optimized
def test_the_cnn_learns_breakout():
    # A random policy scores about 0.5. The whole presets take minutes: see benchmarks/scores.py.
    config = jaxrl.load_config(
        "ppo/breakout_cnn", total_steps=100_000, rollout_length=16, num_epochs=2
    )
    assert jaxrl.ppo.make_train(config)(KEY).metrics["episode_return"][-1] > 2


@pytest.mark.slow
@pytest.mark.optimized
def test_a_small_attention_agent_learns_catch_by_looking():
    figures = catch.measure(jaxrl.ppo.make_train("ppo/catch_attention")(KEY).policy)
    assert figures["caught"] >= 0.9
    assert figures["near"] > 1.5 * figures["uniform"]


# Only traced, to save time: each trains in another test, or has a twin that trains here.
ONLY_TRACED = {
    *(name for name in presets() if name.startswith("amigo/")),
    *(f"{name}/cartpole" for name in ("a2c", "ppo", "impala", "reinforce")),
    *("a2c/salina", "a2c/salina_workers"),
    *("ppo/pendulum", "ppo/breakout_cnn", "ppo/catch_attention"),
    *("ppo/breakout_attention", "ppo/minatar_attention", "reinforce/breakout_attention"),
    *("ppo/acrobot", "ppo/mountaincar", "ppo/asterix", "ppo/freeway", "ppo/space_invaders"),
    *("ppo/seaquest", "ppo/cartpole_accelerator", "ppo/breakout_accelerator"),
    *("ppo/procgen_easy", "ppo/procgen_hard", "ppo/procgen_hard_generalization"),
    *("ppo/procgen_easy_generalization", "impala/seaquest_attention", "ppo/seaquest_attention"),
    *(name for name in presets() if name[:3] in ("pqn", "dqn", "sac", "td3", "iql")),
    *("ppo/simple_spread", "ppo/overcooked", "ppo/smax", "crossq/mujoco"),
} - {"amigo/keycorridor_s3r3", "dqn/rainbow_atari", "pqn/minatar", "sac/mujoco_accelerator"}
# Only loaded. `tests/suites` trains on each suite, and the robot would have to be downloaded.
OF_SUITES = {"ppo/playground_go1", "ppo/craftax"}
ONLY_TRACED |= {x for x in presets() if x.partition("/")[2].partition("_")[0] in LIBRARIES}


@pytest.mark.slow
@pytest.mark.parametrize("preset", presets())
def test_every_preset_loads_and_trains_for_an_update(preset, tmp_path):
    config = jaxrl.load_config(preset)
    assert config.algorithm == preset.partition("/")[0]
    if preset in OF_SUITES:
        return
    if preset in ONLY_TRACED:
        fewer = {} if config.is_offline else {"num_envs": 8}
        fewer |= {"buffer_size": 10**5} if hasattr(config, "buffer_size") else {}
        state = jax.eval_shape(runner_of(jaxrl.load_config(config, **fewer)).init, KEY)
        assert "loss" in state.summary.means.names
        return
    changes = {"num_logs": 1, "total_steps": config.steps_per_update}
    if ":" in config.env:  # A whole update of the largest takes ten minutes on two cores.
        changes = {"num_envs": 2, "rollout_length": 8, "total_steps": 16}
        changes |= {"num_test_envs": 2} if config.test_env else {}
    if hasattr(config, "buffer_size"):
        changes |= {"buffer_size": 64, "warm_up_steps": 0, "batch_size": 8}
    result = jaxrl.fit(jaxrl.load_config(config, **changes), tmp_path)
    assert np.isfinite(result.metrics["loss"]).tolist() == [True]


@pytest.mark.slow
@paired("library", envpool=["impala", "envpool"], gymnasium=["ppo", "gymnasium"])
def test_cartpole_is_solved_on_the_host(algorithm, library):
    # More environments than the preset has, because each step here costs a call into JAX.
    name = algorithm.Config.algorithm
    # Without the normaliser, this PPO ends under 475 on about a third of its seeds.
    ppo = {"num_envs": 32, "rollout_length": 32, "total_steps": 200_000, "normalize_returns": True}
    changes = {"ppo": ppo}
    config = jaxrl.load_config(
        f"{name}/cartpole", env=f"{library}:CartPole-v1", **changes.get(name, {"num_envs": 32})
    )
    policy = algorithm.make_train(config)(KEY).policy
    assert jaxrl.evaluate(policy, config.env, KEY, num_episodes=32).returns.mean() >= 475


@pytest.mark.parametrize(
    ("preset", "steps", "num_envs", "levels"),
    [
        ("easy", 25e6, 64, 0),
        ("easy_generalization", 25e6, 64, 200),
        ("hard", 200e6, 256, 0),
        ("hard_generalization", 200e6, 256, 500),
    ],
)
def test_procgen_has_the_published_settings(preset, steps, num_envs, levels):
    published = {
        "env": f"envpool:Starpilot{preset[:4].title()}-v0",
        "env_options": {"num_levels": levels} if levels else {},
        "test_env": "same" if levels else "",
        "test_env_options": {},
        "total_steps": steps,
        "num_envs": num_envs,
        "rollout_length": 256,
        "network": "impala_cnn",
        "shared_network": True,
        "num_epochs": 3,
        "num_minibatches": 8,
        "optimizer": "adam",
        "learning_rate": 5e-4,
        "optimizer_eps": 1e-5,
        "anneal_learning_rate": False,
        "gamma": 0.999,
        "return_gamma": 0.99,
        "gae_lambda": 0.95,
        "entropy_coef": 0.01,
        "clip_range": 0.2,
        "value_clip_range": 0.2,
        "value_coef": 0.5,
        "max_grad_norm": 0.5,
        "normalize_advantages": True,
        "normalize_returns": True,
        "clip_rewards": True,
        "normalize_observations": False,
    }
    fields = dataclasses.asdict(jaxrl.load_config(f"ppo/procgen_{preset}"))
    assert {name: fields[name] for name in published} == published


@pytest.mark.parametrize(
    ("preset", "steps"),
    [
        *((f"{name}_published", 30e6) for name in ("keycorridor_s3r3", "obstructed_1dl")),
        *((f"keycorridor_{size}_published", 600e6) for size in ("s4r3", "s5r3")),
        *((f"obstructed_{size}_published", 600e6) for size in ("2dlhb", "1q")),
    ],
)
def test_amigo_has_the_published_settings(preset, steps):
    published = {
        "total_steps": steps,
        "num_envs": 8,
        "rollout_length": 100,
        "gamma": 0.99,
        "entropy_coef": 0.0005,
        "value_coef": 0.5,
        "optimizer": "rmsprop",
        "optimizer_eps": 0.01,
        "learning_rate": 1e-3,
        "anneal_learning_rate": True,
        "max_grad_norm": 40,
        "network": "maze_cnn",
        "hidden_sizes": (256, 256),
        "modify": True,
        "boundary_awareness": True,
        "teacher_learning_rate": 2e-3,
        "teacher_batch_size": 150,
        "teacher_entropy_coef": 0.05,
        "negative_reward": -0.3,
        "target_steps": 7,
        "max_target_steps": 100,
        "curriculum_batches": 10,
        "curriculum_threshold": -0.5,
    }
    fields = dataclasses.asdict(jaxrl.load_config(f"amigo/{preset}"))
    assert {name: fields[name] for name in published} == published


def test_salina_has_the_published_settings():
    config = jaxrl.load_config("a2c/salina_published")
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
