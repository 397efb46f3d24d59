import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx
from gymnasium import spaces
from jax import lax

import jaxrl
from jaxrl.cli import main
from jaxrl.core.records import Context
from jaxrl.core.spaces import named
from jaxrl.envs.gymnasium.spaces import gymnasium_space, spec_of
from jaxrl.envs.making import make_env
from jaxrl.runs.exports.graph import Graph
from jaxrl.runs.exports.translating import Translator
from jaxrl.training.learning.algorithm import build_algorithm
from tests.helpers import KEY, STORED, assert_close, python
from tests.networks.test_modes import Bare, Nnx

VECTOR, CHOICE = spaces.Box(-3, 3, (4,)), spaces.Discrete(3, start=2)
DIAL, FRAMES = (
    spaces.Box(np.float32([2, -50]), np.float32([10, 50])),
    spaces.Box(0, 255, (4, 40, 40), np.uint8),
)
MIXED = spaces.Dict(
    action_mask=spaces.MultiBinary(5),
    image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
    more=spaces.Tuple([CHOICE, spaces.MultiDiscrete([2, 3]), VECTOR]),
)
PARTS = spaces.Dict(gear=spaces.MultiDiscrete([2, 3]), dial=DIAL, whole=spaces.Box(0, 9, (1,), int))
CASES = {
    "mlp": (VECTOR, CHOICE, {}),
    "gaussian, lstm": (VECTOR, DIAL, {"recurrent": "lstm", "activation": "gelu"}),
    "squashed, gru": (
        VECTOR,
        DIAL,
        {"recurrent": "gru", "squash_actions": True, "state_dependent_std": True},
    ),
    "dicts": (MIXED, PARTS, {"network": "minatar_cnn", "activation": "normed_swish"}),
    "nature_cnn": (FRAMES, CHOICE, {"network": "nature_cnn"}),
    "nature_convolutions": (FRAMES, CHOICE, {"network": "nature_convolutions"}),
    "impala_cnn": (FRAMES, CHOICE, {"network": "impala_cnn"}),
    "attention": (FRAMES, CHOICE, {"network": "attention", "attention_width": 16}),
    "maze_cnn": ("grid:DoorKey-5x5", None, {"network": "maze_cnn"}),
    "amigo": ("grid:DoorKey-5x5", None, {"algorithm": "amigo"}),
    "rainbow": (MIXED, spaces.Discrete(5), {"algorithm": "dqn", "num_atoms": 5, "noisy": True}),
    "sac": (VECTOR, DIAL, {"algorithm": "sac", "hidden_sizes": [8], "activation": "elu"}),
    "td3": (VECTOR, DIAL, {"algorithm": "td3", "hidden_sizes": [8]}),
    "crossq": (VECTOR, DIAL, {"algorithm": "crossq", "hidden_sizes": [8]}),
    "batch norm": (VECTOR, CHOICE, {"own": Bare(0.5)}),
    "nnx": (VECTOR, CHOICE, {"own": Nnx(0.5, rngs=nnx.Rngs(0))}),
}


def policy_for(seen, taken, settings):
    """Every array is random, so that a part that is left out shows."""
    spec = make_env(seen, {}).spec if taken is None else spec_of(seen, taken, False)
    settings = {"algorithm": "ppo"} | settings
    context = Context(spec, settings.pop("own", None))
    algorithm = build_algorithm(jaxrl.load_config(settings), context)
    rng = np.random.default_rng(0)

    def filled(path, x):
        if "var" in str(path):
            return np.float32(rng.uniform(0.5, 2, x.shape))
        inputs = max(x.size // min(x.shape[0], x.shape[-1]), 9) if x.ndim > 1 else 9
        return np.float32(rng.normal(0, inputs**-0.5, x.shape))

    like = jax.eval_shape(algorithm.init, KEY).params
    return algorithm.actor.policy(jax.device_put(jax.tree.map_with_path(filled, like)))


def observations(policy, count, seed):
    def draw(space):
        if hasattr(space, "sizes") and space.dtype == "uint8":
            return np.uint8(rng.integers(0, space.sizes, (count, *space.shape)))
        if hasattr(space, "holds"):
            high = 2 if space.holds == "bits" else 255 if space.dtype == "uint8" else 3
            return rng.uniform(0, high, (count, *space.shape)).astype(space.dtype)
        (whole := gymnasium_space(space)).seed(seed)
        return np.array([whole.sample() for _ in range(count)], space.dtype)

    rng = np.random.default_rng(seed)
    return jax.tree.map(draw, policy.spec.observation)


def noise_of(name, shapes, keys):
    """What `policy.act` draws from `keys`."""
    if len(shapes) > 1:
        keys = jax.vmap(jax.random.split)(keys)[:, [*shapes].index(name)]
    draw = getattr(jax.random, name.removesuffix("_noise"))
    return jax.vmap(lambda key: draw(key, shapes[name]))(keys)


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x != "mlp")) for x in CASES]
)
def test_the_file_acts_as_the_policy_does_for_any_batch(case, tmp_path):
    policy = policy_for(*CASES[case])
    act = jax.jit(
        jax.vmap(lambda x, c, k, r, g: policy.act(x, c, k, reward=r, greedy=g), (0, 0, 0, 0, None)),
        static_argnums=4,
    )
    for greedy in (True, False):
        jaxrl.export(policy, path := tmp_path / "policy.onnx", greedy=greedy)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        noises = {x.name: x.shape[1:] for x in session.get_inputs() if x.name.endswith("_noise")}
        assert bool(noises) != greedy and session.get_outputs()[0].name.startswith("action")
        carry = jax.vmap(policy.initial_carry, axis_size=5)()
        for step in range(2):
            seen, keys = observations(policy, 5, step), jax.random.split(jax.random.key(step), 5)
            rewards = np.float32(np.arange(5))
            given = jax.tree.leaves((named(seen), carry, [rewards] * policy.network.takes_feedback))
            given += [noise_of(name, noises, keys) for name in noises]
            inputs = {
                x.name: np.asarray(y) for x, y in zip(session.get_inputs(), given, strict=True)
            }
            action, carry = act(seen, carry, keys, rewards, greedy)
            wanted, found = jax.tree.leaves((action, carry)), session.run(None, inputs)
            assert [x.dtype for x in found] == [x.dtype for x in wanted]
            assert_close(found, wanted)
            alone = session.run(None, {name: x[:1] for name, x in inputs.items()})
            assert_close(alone, [x[:1] for x in wanted])


def test_inputs_are_named_after_the_entries_of_a_dict(tmp_path):
    jaxrl.export(policy_for(MIXED, PARTS, {"recurrent": "gru"}), tmp_path / "a.ONNX")
    session = onnxruntime.InferenceSession(tmp_path / "a.ONNX")
    inputs, outputs = ([x.name for x in y] for y in (session.get_inputs(), session.get_outputs()))
    entries = ["action_mask", "image", "more.0", "more.1", "more.2"]
    assert inputs == [*entries, "carry_0", "carry_1", "gumbel_noise", "normal_noise"]
    assert outputs == ["action.dial", "action.gear", "action.whole", "next_carry_0", "next_carry_1"]
    about = json.loads(session.get_modelmeta().custom_metadata_map["policy.json"])
    assert about["format_version"] == 1 and about["initial_carry"] == {}


TABLE = np.float32(np.arange(15).reshape(5, 3))
FUNCTIONS = {
    "indexing": lambda x: (x[::-1, 1::2], x[x[0].argmin() % 4], jnp.take(TABLE, x.argmax(0), 0)),
    "along": lambda x: (
        jnp.take_along_axis(x, x.argmax(1)[:, None], 1),
        jnp.tile(x[:, :2], (2, 2)),
    ),
    "maths": lambda x: (nn.softplus(x), nn.gelu(x, False), x**-2, jnp.arctan2(x, x[::-1]), x % 0.3),
    "logic": lambda x: (
        (x > 0).all(0) ^ (x != 0).any(0),
        jnp.where(x > 0, x < 1, False),
        x.cumsum(1),
    ),
    "products": lambda x: (x @ x.T, TABLE[:4].T @ x, jnp.einsum("ij,ij->i", x, x), nn.softmax(x)),
    "pools": lambda x: nn.avg_pool(x[None, ..., None], (2, 3), (2, 1), "SAME"),
    "loops": lambda x: lax.scan(lambda c, y: (c * y, c + 1), x[0], x, reverse=True),
    "branches": lambda x: lax.cond(
        x[0, 0] > 0, jnp.sin, lambda x: jnp.pad(x[1:], ((0, 1), (0, 0))), x
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation_is_translated(name):
    x, graph = np.float32(np.random.default_rng(0).normal(size=(7, 4, 6))), Graph()
    wanted = jax.tree.leaves(jax.jit(jax.vmap(FUNCTIONS[name]))(x))
    found = Translator(graph).call(FUNCTIONS[name], graph.input("x", x[0]))
    model = graph.model({f"y{i}": (y, wanted[i][0]) for i, y in enumerate(found)}, {})
    assert_close(
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x}), wanted
    )


def test_an_operation_that_cannot_be_translated_is_named_and_no_file_is_lost(tmp_path):
    class Sorting(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sort(x)

    with pytest.raises(jaxrl.ConfigError, match="the operation sort, which"):
        jaxrl.export(policy_for(VECTOR, CHOICE, {"own": Sorting()}), tmp_path / "a.onnx")
    (tmp_path / "a.onnx").write_text("someone else's model")
    with pytest.raises(jaxrl.ConfigError, match="is some other file"):
        jaxrl.export(policy_for(VECTOR, CHOICE, {}), tmp_path / "a.onnx")


@pytest.mark.slow
def test_a_stored_run_is_exported_by_the_command_and_acts_without_jax(tmp_path):
    run, path = STORED / "format_1_sac", tmp_path / "policy.onnx"
    assert main(["export", str(run), "--greedy", "--output", str(path)]) == 0
    code = f"""import sys, numpy, onnxruntime
seen = {{"observation": numpy.float32([[0.6, 0.8, -1]])}}
(action,) = onnxruntime.InferenceSession({str(path)!r}).run(["action"], seen)
print(action.item(), "jax" in sys.modules)"""
    action, has_jax = python("-c", code).stdout.split()
    policy = jaxrl.load_policy(run)
    wanted = policy.act(np.float32([0.6, 0.8, -1]), policy.initial_carry(), KEY, greedy=True)[0]
    assert has_jax == "False" and float(action) == pytest.approx(wanted.item(), abs=1e-5)
