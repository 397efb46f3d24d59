import json
import re
import zipfile

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from tests.helpers import KEY, RAW, STORED, assert_same, python, runner_of, small
from tests.networks.test_actions import Locks

ALONE = """
import json, sys, zipfile
sys.modules.update(dict.fromkeys(["jaxrl", "flax", "optax", "gymnax"]))  # so that imports fail
import jax, numpy as np
archive = zipfile.ZipFile(sys.argv[1])
start, act = (jax.export.deserialize(archive.read(x)).call for x in ("initial_carry", "act"))
carry, actions = start(), []
for step, observation in enumerate(json.loads(sys.argv[2])):
    action, carry = act(np.float32(observation), carry, jax.random.PRNGKey(step))
    actions.append(action.tolist())
print(actions)
"""


def program(path, name):
    with zipfile.ZipFile(path) as archive:
        return jax.export.deserialize(archive.read(name)).call


@pytest.mark.slow
def test_a_recurrent_normalised_policy_acts_the_same_without_jaxrl(tmp_path):
    config = small(jaxrl.a2c, env="Pendulum-v1", recurrent="lstm", normalize_observations=True)
    policy = jaxrl.a2c.make_train(config)(KEY, learning_rate=0.1).policy
    jaxrl.export(policy, tmp_path / "policy.zip")
    observations = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    done = python("-c", ALONE, tmp_path / "policy.zip", observations.tolist())
    assert done.returncode == 0, done.stderr

    act, carry, expected = jax.jit(policy.act), policy.initial_carry(), []
    for step, observation in enumerate(observations):
        action, carry = act(observation, carry, jax.random.key(step))
        expected.append(action)
    np.testing.assert_allclose(json.loads(done.stdout), expected, atol=1e-5)
    with zipfile.ZipFile(tmp_path / "policy.zip") as archive:
        assert b".py" not in archive.read("act")


@pytest.mark.parametrize(
    "changes",
    [{"env": Locks()}, {"env": "Breakout-MinAtar", "network": "minatar_cnn"}],
    ids=["masked", "convolutional"],
)
def test_a_batch_of_any_size_acts_as_the_policy_does(changes, tmp_path):
    env = changes.pop("env")
    runner = runner_of(small(jaxrl.a2c, **changes), env)
    policy = runner.policy(jax.jit(runner.algorithm.init)(KEY).params)
    jaxrl.export(policy, tmp_path / "policy.zip")
    keys, rng = jax.random.split(KEY, 50), np.random.default_rng(0)
    observations = jax.tree.map(
        lambda x: rng.integers(2, size=x.shape).astype(x.dtype), policy.spec.blank_observation(50)
    )
    actions, _ = program(tmp_path / "policy.zip", "act_batch")(
        observations, (), jax.random.key_data(keys)
    )
    assert_same(
        actions, jax.jit(jax.vmap(policy.act))(observations, policy.initial_carry(), keys)[0]
    )


@pytest.mark.slow
def test_the_command_and_a_stored_export_give_the_stored_runs_actions(tmp_path, capsys):
    """`format_1_policy.zip` is never written again."""
    run, output = STORED / "format_1_a2c", tmp_path / "policy.zip"
    assert main(["export", str(run), "--greedy", "-o", str(output)]) == 0
    policy = jaxrl.load_policy(run)
    observations = np.random.default_rng(0).normal(0, 0.1, (200, 4)).astype(np.float32)
    act = jax.vmap(lambda x: policy.act(x, policy.initial_carry(), KEY, greedy=True)[0])
    for path in (output, STORED / "format_1_policy.zip"):
        start = program(path, "initial_carry")()
        carry = tuple(np.stack([x] * 200) for x in start)
        actions, _ = program(path, "act_batch")(observations, carry, np.zeros((200, 2), np.uint32))
        assert_same(actions, jax.jit(act)(observations))

    (tmp_path / "notes").write_text("mine")
    for name, cause in [("notes", "some other file"), ("no/policy.zip", "folder that exists")]:
        assert main(["export", str(run), "-o", str(tmp_path / name)]) == 2
        assert cause in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("notes", "mine")
    assert main(["export", str(run), "-o", str(tmp_path / "data.zip")]) == 2
    assert main(["export", str(run), "-o", str(output)]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"algorithm": "amigo", "env": "grid:Empty-5x5", "network": "maze_cnn"},
        {"algorithm": "a2c", "env": "Breakout-MinAtar", "network": "attention"}
        | {"attention_width": 64, "attention_strides": [2]},  # wide enough for Winograd's
    ],
    ids=["amigo", "attention"],
)
def test_an_export_holds_plain_programs_and_plain_weights(fields, tmp_path, both_forms):
    runner = runner_of(jaxrl.load_config(fields, **RAW))
    params = jax.eval_shape(runner.algorithm.init, KEY).params
    params = jax.tree.map(lambda x: np.full(x.shape, x.size, x.dtype), params)  # NumPy's arrays
    jaxrl.export(runner.policy(params), tmp_path / "policy.zip")
    with zipfile.ZipFile(tmp_path / "policy.zip") as archive:
        text = jax.export.deserialize(archive.read("act_batch")).mlir_module()
        weights = dict(np.load(archive.open("weights.npz")))
    assert set(re.findall(r"feature_group_count = (\d+)", text)) == {"1"}
    layers = 9 if fields["algorithm"] == "amigo" else 3
    assert text.count("stablehlo.convolution") in (layers, 4 * layers)  # or one for each platform
    assert_same(list(weights.values()), jax.tree.leaves(params))
    assert all(name.startswith("params.weights.") for name in weights)


@pytest.mark.parametrize("name", ["policy.tflite", "policy.npz", "policy.PT"])
def test_a_name_that_promises_another_format_is_refused(name, tmp_path, capsys):
    assert main(["export", str(STORED / "format_1_a2c"), "-o", str(tmp_path / name)]) == 2
    assert "name it policy.onnx, or policy.zip" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
