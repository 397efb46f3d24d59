import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxrl
from jaxrl.networks.torsos import activation_named
from jaxrl.ops.kernels.convolution import convolve, has_native_form
from jaxrl.ops.kernels.dense import Dense, dense
from jaxrl.ops.kernels.forms import forced
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native import building, calling
from tests.helpers import KEY, ROOT, assert_close, clean_environment, python, small
from tests.ops.kernels import layers

LAYER = Layer(1, "SAME", rectifies=True, pools=True)
X, KERNEL, BIAS = (
    jnp.float32(np.random.default_rng(0).normal(size=shape) / 4)
    for shape in [(4, 2, 6, 5, 16), (4, 3, 3, 16, 16), (4, 16)]
)


@pytest.mark.parametrize("seed", range(32))
def test_drawn_layers_agree_with_numpy(seed):
    layers.check(seed)
    layers.check_dense(seed)


def loss(layer, *arrays):
    return jnp.sin(layer(*arrays)).sum()


def gradients(layer):
    return jax.grad(partial(loss, layer), (0, 1, 2))


def on_devices(function, **options):
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("i",)), PartitionSpec("i")
    specs = (split, PartitionSpec(), PartitionSpec())
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, **options)


IMAGES = (0, None, None)
# Of a layer, and four each of its inputs, kernels and biases.
TRANSFORMS = {
    "mapped runs": lambda f, *x: jax.vmap(gradients(f))(*x),
    "mapped images": lambda f, x, k, b: gradients(jax.vmap(f, IMAGES))(x, k[0], b[0]),
    "gradients by image": lambda f, x, k, b: jax.vmap(gradients(f), IMAGES)(x, k[0], b[0]),
    "mapped weights": lambda f, x, k, b: gradients(jax.vmap(f, (None, 0, None)))(x[0], k, b[0]),
    "runs of images": lambda f, x, k, b: gradients(jax.vmap(jax.vmap(f, (1, None, None))))(
        x[:, None], k, b
    ),
    "devices": lambda f, *x: gradients(on_devices(f))(*nth(0, x)),
    "unchecked devices": lambda f, *x: gradients(on_devices(f, check_vma=False))(*nth(0, x)),
    "only the bias": lambda f, *x: jax.grad(partial(loss, f), 2)(*nth(0, x)),
    "forward mode": lambda f, *x: jax.jvp(f, nth(0, x), nth(1, x)),
    "second order": lambda f, *x: jax.jvp(gradients(f), nth(0, x), nth(1, x)),
    "gradient of a gradient": lambda f, *x: gradients(lambda *x: gradients(f)(*x)[1])(*nth(0, x)),
    "run again": lambda f, *x: gradients(jax.checkpoint(f))(*nth(0, x)),
}
# The native form, the plain one, and their arrays.
KINDS = {
    "convolution": (partial(convolve, LAYER), LAYER.by_xla, (X, KERNEL, BIAS)),
    "dense": (
        partial(dense, activation=jnp.tanh),
        Dense(jnp.tanh).by_xla,
        (X, KERNEL[:, 0, 0, :7], BIAS[:, :7]),
    ),
}


def nth(index, arrays):
    return tuple(x[index] for x in arrays)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transformation_agrees_with_the_plain_form(name, kind):
    *forms, arrays = KINDS[kind]
    native, plain = (jax.jit(partial(TRANSFORMS[name], form)) for form in forms)
    assert f"jaxrl_{kind}_forward" in native.lower(*arrays).as_text()
    assert_close(native(*arrays), plain(*arrays), 1e-3)


def test_arrays_that_a_mesh_splits_are_left_to_xla():
    native, plain, arrays = KINDS["dense"]
    x, *weights = nth(0, arrays)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=jax.devices()[:2])):
        found = gradients(native)(jax.device_put(x, PartitionSpec("i")), *weights)
    assert_close(found, gradients(plain)(x, *weights), 1e-4)


def test_its_tanh_is_right_to_a_few_roundings_and_never_beyond_one():
    x = np.float32(np.r_[0, np.geomspace(1e-30, 1e30, 999), np.linspace(0, 10, 100_000), np.inf])
    x = np.r_[x, -x]
    y = np.asarray(dense(x[:, None], np.ones((1, 1), "f"), np.zeros(1, "f"), jnp.tanh))[:, 0]
    np.testing.assert_allclose(y, np.tanh(np.float64(x)), 5e-7)
    assert abs(y).max() == 1 and (abs(y[abs(x) > 11]) == 1).all()


@pytest.mark.parametrize("activation", layers.ACTIVATIONS)
def test_a_dense_layer_shows_a_nan_in_its_own_row_alone(activation):
    x = np.where(np.arange(6)[:, None] == 3, np.nan, X[0, 0, :, 0])
    y = dense(x, KERNEL[0, 0, 0, :7], BIAS[0, :7], activation)
    assert np.isnan(y).sum(1).tolist() == [0, 0, 0, 7, 0, 0]


def test_a_dense_layers_bits_depend_on_neither_the_threads_nor_the_other_groups(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(3, *x)).astype("f") for x in [(2000, 128), (128, 128), (128,)]]

    def with_threads(count, function, *arrays):
        monkeypatch.setattr(calling, "usable_cores", lambda: count * jax.local_device_count())
        lowered = jax.jit(function).lower(*arrays)
        assert f"options = dense<[{count}, 0]>" in lowered.as_text()
        return lowered.compile()(*arrays)

    together = with_threads(16, jax.vmap(gradients(dense)), *arrays)
    alone = with_threads(1, gradients(dense), *nth(1, arrays))
    jax.tree.map(np.testing.assert_array_equal, nth(1, together), alone)


def test_a_wide_dense_layer_is_left_to_xla():
    def text(size):
        return (
            jax.jit(dense).lower(*(jnp.zeros(x) for x in [(1, 128), (size, 128), size])).as_text()
        )

    assert "dot_general" in text(129) and "dot_general" not in text(128)


def test_an_activations_own_parameters_stay_beside_the_layers():
    mlp = jaxrl.networks.MLP((4,), activation_named("normed_relu"))
    weights = jax.eval_shape(mlp.init, KEY, jnp.zeros((1, 3)))["params"]
    assert weights.keys() == {"dense_0", "LayerNorm_0"}


def test_a_nan_is_not_hidden_by_the_relu_or_the_pool():
    x = np.where(np.arange(6)[:, None, None] == 3, np.nan, X[0, ..., :3])
    assert np.isnan(convolve(LAYER, x, KERNEL[0, :, :, :3], BIAS[0])[:, 1]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_own_export_and_other_platforms_never_hold_it(kind):
    both, one = jax.jit(gradients(KINDS[kind][0])), nth(0, KINDS[kind][2])
    exported, call = jax.export.export(both)(*one), f"@jaxrl_{kind}_forward"
    assert call in both.lower(*one).as_text() and call not in exported.mlir_module()
    assert call not in both.trace(*one).lower(lowering_platforms=("cuda",)).as_text()
    assert_close(exported.call(*one), both(*one), 1e-3)


@pytest.mark.parametrize("network", [jaxrl.networks.NatureCNN(), jaxrl.networks.ImpalaCNN()])
def test_both_cnns_take_it_for_every_layer(network):
    frames = jnp.zeros((1, 4, 84, 84), jnp.uint8)
    weights = jax.eval_shape(network.init, jax.random.key(0), frames)
    text = jax.jit(network.apply).lower(weights, frames).as_text()
    assert "jaxrl_convolution_forward" in text and "stablehlo.convolution" not in text
    assert text.count("dot_general") == 1


@pytest.mark.parametrize(
    "wrong",
    [
        {"y": (1, 2, 3, 2, 16)},
        {"choices": (1, 2, 3, 3, 0)},
        {"bias": (1, 8)},
        {"kernel": (1, 3, 3, 32, 16)},
        {"kernel": (2, 3, 3, 16, 16)},
        {"kernel": (1, 3, 2, 16, 16)},
        {"x": (2, 6, 5, 16)},
        {
            "kernel": (1, 3, 3, 16, 8),
            "bias": (1, 8),
            "y": (1, 2, 3, 3, 8),
            "choices": (1, 2, 3, 3, 8),
        },
        {"stride": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["jaxrl_convolution_forward", "jaxrl_convolution_backward"])
def test_the_library_itself_refuses_shapes_that_it_cannot_do(target, wrong):
    def call(stride=1, **changes):
        shapes = {"x": (1, *X.shape[1:]), "kernel": (1, *KERNEL.shape[1:]), "bias": (1, 16)}
        shapes |= dict.fromkeys(["y", "choices"], (1, 2, 3, 3, 16)) | changes
        x, kernel, bias, y, choices = (
            np.zeros(x, "i" if n == "choices" else "f") for n, x in shapes.items()
        )
        given, results = (x, kernel, bias), (y, choices)
        if target.endswith("backward"):
            given, results = (x, kernel, choices, y), (x, kernel, bias)
        options = np.array([1, stride, 1, 1, 1], np.int64)
        return jax.block_until_ready(jax.ffi.ffi_call(target, results)(*given, options=options))

    assert has_native_form()
    call()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="cannot take these shapes"):
        call(**wrong)


@pytest.mark.parametrize(
    "wrong",
    [{"x": (1, 2, 4)}, {"x": (2, 3)}, {"weight": (2, 5, 3)}, {"bias": (1, 4)}, {"y": (1, 3, 5)}],
    ids=str,
)
@pytest.mark.parametrize("target", ["jaxrl_dense_forward", "jaxrl_dense_backward"])
def test_the_dense_library_does_so_too(target, wrong):
    def call(**changes):
        shapes = {"x": (1, 2, 3), "weight": (1, 5, 3), "bias": (1, 5), "y": (1, 2, 5)} | changes
        x, weight, bias, y = (np.zeros(x, "f") for x in shapes.values())
        given, results = (x, weight, bias), (y,)
        if target.endswith("backward"):
            given, results = (x, weight, y, y), given
        options = np.array([1, 0], np.int64)
        return jax.block_until_ready(jax.ffi.ffi_call(target, results)(*given, options=options))

    assert building.is_available("dense")
    call()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="cannot take these shapes"):
        call(**wrong)


def check_layers(*arguments, **variables):
    command = [sys.executable, "-m", "tests.ops.kernels.layers", *map(str, arguments)]
    environment = clean_environment() | {name: str(x) for name, x in variables.items()}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "agreed\n"), done.stderr


@pytest.mark.slow
def test_it_passes_under_the_address_sanitiser(tmp_path):
    names = (f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so"))
    preload = " ".join(subprocess.check_output(["g++", x], text=True).strip() for x in names)
    options = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", "XDG_CACHE_HOME": tmp_path}
    check_layers(24, CXX="g++ -O1 -fsanitize=address", **options)
    assert [b"__asan_report" in x.read_bytes() for x in tmp_path.glob("jaxrl/*.so")] == [True] * 2


@pytest.mark.slow
def test_it_passes_with_vectors_of_four_floats(tmp_path):
    older = " -march=x86-64" * (platform.machine() == "x86_64")
    check_layers(8, XDG_CACHE_HOME=tmp_path, CXX=f"c++ -O1{older}")


@pytest.mark.slow
def test_jobs_that_start_together_and_a_damaged_build_work(tmp_path):
    options = {"XDG_CACHE_HOME": tmp_path, "CXX": "c++ -O1"}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda count: check_layers(count, "dense", **options), [2, 1]))
    (build,) = (tmp_path / "jaxrl").iterdir()
    whole, made = build.read_bytes(), build.stat().st_mtime_ns
    check_layers(1, "dense", **options)
    assert build.stat().st_mtime_ns == made
    build.write_bytes(whole[: len(whole) // 2])
    check_layers(1, "dense", **options)
    assert build.read_bytes() == whole


@pytest.mark.slow
def test_a_home_folder_that_cannot_be_written_works(tmp_path):
    (tmp_path / "home").touch()  # Permissions would not stop root.
    check_layers(1, "dense", HOME=tmp_path / "home", XDG_CACHE_HOME="", CXX="c++ -O0")


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "c++ -no-such-flag"])
def test_without_a_compiler_one_line_says_that_xla_runs(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    code = """
import warnings, jax, jaxrl
warnings.formatwarning = lambda message, *_: f"{message}\\n"
frames = jax.numpy.ones((1, 8, 8, 3))
jaxrl.networks.MLP().init(jax.random.key(0), frames)
print(jax.jit(jaxrl.networks.ImpalaCNN().init_with_output)(jax.random.key(0), frames)[0].shape)
"""
    done = python("-c", code)
    assert done.stdout == "(1, 256)\n"
    (line,) = done.stderr.splitlines()
    assert "slower form" in line and "no-such" in line


@pytest.mark.slow
def test_minatar_learns_from_booleans_as_it_does_from_floats():
    config = small(jaxrl.ppo, 2, env="Breakout-MinAtar", hidden_sizes=(16,))
    native = jax.jit(jaxrl.ppo.make_train(config)).lower(KEY)
    assert "jaxrl_dense_backward" in native.as_text()
    with forced("plain"):
        plain = jaxrl.ppo.make_train(config)(KEY)
    assert_close(native.compile()(KEY).policy, plain.policy, 1e-4)
