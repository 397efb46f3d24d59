"""`pytest -m accelerator`: on a GPU or TPU, or without one a rehearsal of its forms on the CPU."""

import dataclasses
import zipfile

import jax
import numpy as np
import pytest

import jaxrl
from benchmarks.scores import scores
from jaxrl.ops.kernels.plugins import will_use_accelerator
from tests.algorithms.golden import runs
from tests.helpers import KEY, assert_close, small

pytestmark = [pytest.mark.accelerator, pytest.mark.slow]
pytestmark += [pytest.mark.optimized] * will_use_accelerator()
not_rehearsed = pytest.mark.skipif(not will_use_accelerator(), reason="takes minutes on a CPU")


@pytest.fixture(autouse=True)
def _rehearse_on_a_cpu(force):
    force("accelerator" if jax.default_backend() == "cpu" else "auto")


@pytest.mark.parametrize(
    "name",
    ["ppo-minatar_cnn", "a2c-host-recurrent", "amigo-compiled", "reinforce-attention"],
)
def test_a_run_agrees_with_one_recorded_on_a_cpu(name):
    with jax.default_matmul_precision("highest"):
        runs.assert_ends_as_stored(name)


@pytest.mark.optimized
def test_cartpole_is_learned():
    short = jaxrl.load_config("ppo/cartpole", total_steps=80_000)
    config, target = ("ppo/cartpole_accelerator", 475) if will_use_accelerator() else (short, 100)
    policy = jaxrl.ppo.make_train(config)(KEY).policy
    assert jaxrl.evaluate(policy, "CartPole-v1", jax.random.key(1)).returns.mean() >= target


@not_rehearsed
@pytest.mark.parametrize(
    ("preset", "target"),
    [("dqn/rainbow_cartpole", 200), ("pqn/cartpole", 300), ("sac/pendulum", -300)],
)
def test_an_off_policy_preset_learns(preset, target):
    assert scores(preset, 1) >= target


@not_rehearsed
def test_breakout_is_learned():
    # A random policy scores about 0.5.
    config = jaxrl.load_config("ppo/breakout_accelerator", total_steps=1_000_000, num_logs=10)
    assert jaxrl.ppo.make_train(config)(KEY).metrics["episode_return"][-1] > 3


def test_a_run_on_every_device_resumes(tmp_path):
    count = jax.local_device_count()
    config = small(jaxrl.ppo, 6, num_envs=4 * count, num_devices=count, anneal_learning_rate=False)
    with jax.default_matmul_precision("highest"):
        jaxrl.fit(dataclasses.replace(config, total_steps=config.total_steps // 2), tmp_path / "a")
        resumed, whole = (jaxrl.fit(config, tmp_path / name) for name in "ab")
    assert_close(resumed.policy, whole.policy, 1e-4)
    assert_close(resumed.state.actors.timestep, whole.state.actors.timestep, 1e-4)


def test_an_export_acts_as_its_policy_does_here_and_on_the_cpu(tmp_path):
    config = small(jaxrl.amigo, 1, env="grid:DoorKey-5x5")
    result = jaxrl.amigo.make_train(config)(KEY)
    policy, keys = result.policy, jax.random.split(KEY, config.num_envs)
    observation = jax.device_get(result.state.actors.timestep.observation)
    carry = jax.vmap(policy.initial_carry, axis_size=config.num_envs)()
    with jax.default_matmul_precision("highest"):
        jaxrl.export(policy, tmp_path / "policy.zip")
        action, after = jax.jit(jax.vmap(policy.act))(observation, carry, keys)
    with zipfile.ZipFile(tmp_path / "policy.zip") as archive:
        act = jax.export.deserialize(archive.read("act_batch")).call
    arguments = (observation, tuple(jax.tree.leaves(carry)), np.asarray(jax.random.key_data(keys)))
    for device in {jax.devices()[0], jax.devices("cpu")[0]}:
        found = act(*jax.device_put(arguments, device))
        assert_close(found, (action, tuple(jax.tree.leaves(after))), 1e-4)
