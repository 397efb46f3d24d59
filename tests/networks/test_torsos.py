import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.networks import ImpalaCNN, NatureCNN
from tests.helpers import KEY, assert_close


def conv(weights, x, stride=1, padding="SAME"):
    layer = nn.Conv(weights["bias"].size, weights["kernel"].shape[:2], stride, padding)
    return layer.apply({"params": weights}, x)


def nature(weights, x):
    for index, stride in enumerate([4, 2, 1]):
        x = nn.relu(conv(weights[f"conv_{index}"], x, stride, "VALID"))
    return x


def impala(weights, x):
    for stage in range(3):
        x = nn.max_pool(conv(weights[f"conv_{stage}"], x), (3, 3), (2, 2), "SAME")
        for block in range(2):
            inner = conv(weights[f"block_{stage}_{block}_inner"], nn.relu(x))
            x += conv(weights[f"block_{stage}_{block}_outer"], nn.relu(inner))
    return nn.relu(x)


@pytest.mark.parametrize(
    ("torso", "plain", "shape", "num_weights"),
    [(NatureCNN, nature, (84, 84, 4), 1_684_128), (ImpalaCNN, impala, (64, 64, 3), 622_144)],
)
def test_a_cnn_is_the_published_one_in_either_layout_and_precision(
    torso, plain, shape, num_weights
):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(2, *shape), dtype=np.uint8)
    variables = jax.tree.map(
        lambda like: np.float32(rng.normal(0, 0.05, like.shape)),
        jax.eval_shape(torso().init, KEY, x),
    )
    assert sum(w.size for w in jax.tree.leaves(variables)) == num_weights

    weights = variables["params"]
    features = jax.jit(plain)(weights, x / np.float32(255)).reshape(2, -1)
    expected = np.maximum(features @ weights["dense"]["weight"].T + weights["dense"]["bias"], 0)
    assert_close(jax.jit(torso().apply)(variables, x), expected, 1e-4)
    rough = jax.jit(torso(dtype="bfloat16").apply)(variables, np.moveaxis(x, -1, 1))
    assert rough.dtype == jnp.bfloat16
    assert np.abs(np.float32(rough) - expected).max() < 0.03 * expected.max()
