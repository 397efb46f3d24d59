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
from jaxrl.ops.kernels.convolution import convolve, has_native_form
from jaxrl.ops.kernels.forms import forced
from jaxrl.ops.kernels.images import Layer
from jaxrl.ops.kernels.native import building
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


def loss(layer, *arrays):
    return jnp.sin(layer(*arrays)).sum()


def gradients(layer):
    return jax.grad(partial(loss, layer), (0, 1, 2))


def on_devices(function, **options):
    mesh, split = Mesh(np.array(jax.devices()[:2]), ("i",)), PartitionSpec("i")
    specs = (split, PartitionSpec(), PartitionSpec())
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, **options)


ONE, ALL = (X[0], KERNEL[0], BIAS[0]), (X, KERNEL, BIAS)
IMAGES = (0, None, None)
TRANSFORMS = {
    "mapped runs": lambda f: jax.vmap(gradients(f))(*ALL),
    "mapped images": lambda f: gradients(jax.vmap(f, IMAGES))(X, *ONE[1:]),
    "gradients by image": lambda f: jax.vmap(gradients(f), IMAGES)(X, *ONE[1:]),
    "mapped weights": lambda f: gradients(jax.vmap(f, (None, 0, None)))(X[0], KERNEL, BIAS[0]),
    "runs of images": lambda f: gradients(jax.vmap(jax.vmap(f, (1, None, None))))(
        X[:, None], *ALL[1:]
    ),
    "devices": lambda f: gradients(on_devices(f))(*ONE),
    "unchecked devices": lambda f: gradients(on_devices(f, check_vma=False))(*ONE),
    "only the bias": lambda f: jax.grad(partial(loss, f), 2)(*ONE),
    "forward mode": lambda f: jax.jvp(f, ONE, (X[1], KERNEL[1], BIAS[1])),
    "second order": lambda f: jax.jvp(gradients(f), ONE, (X[1], KERNEL[1], BIAS[1])),
    "gradient of a gradient": lambda f: gradients(lambda *x: gradients(f)(*x)[1])(*ONE),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transformation_agrees_with_the_plain_form(name):
    native, plain = (partial(TRANSFORMS[name], f) for f in (partial(convolve, LAYER), LAYER.by_xla))
    assert "jaxrl_forward" in jax.jit(native).lower().as_text()
    assert_close(jax.jit(native)(), jax.jit(plain)(), 1e-3)


def test_a_nan_is_not_hidden_by_the_relu_or_the_pool():
    x = np.where(np.arange(6)[:, None, None] == 3, np.nan, X[0, ..., :3])
    assert np.isnan(convolve(LAYER, x, KERNEL[0, :, :, :3], BIAS[0])[:, 1]).all()


def test_a_users_own_export_and_other_platforms_never_hold_it():
    both = jax.jit(gradients(partial(convolve, LAYER)))
    exported = jax.export.export(both)(*ONE)
    assert "jaxrl_forward" not in exported.mlir_module()
    assert "jaxrl_forward" not in both.trace(*ONE).lower(lowering_platforms=("cuda",)).as_text()
    assert_close(exported.call(*ONE), both(*ONE), 1e-3)


@pytest.mark.parametrize("network", [jaxrl.networks.NatureCNN(), jaxrl.networks.ImpalaCNN()])
def test_both_cnns_take_it_for_every_layer(network):
    frames = jnp.zeros((1, 4, 84, 84), jnp.uint8)
    weights = jax.eval_shape(network.init, jax.random.key(0), frames)
    text = jax.jit(network.apply).lower(weights, frames).as_text()
    assert "jaxrl_forward" in text and "convolution" not in text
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
@pytest.mark.parametrize("target", building.TARGETS)
def test_the_library_itself_refuses_shapes_that_it_cannot_do(target, wrong):
    def call(stride=1, **changes):
        shapes = {"x": (1, *X.shape[1:]), "kernel": (1, *KERNEL.shape[1:]), "bias": (1, 16)}
        shapes |= dict.fromkeys(["y", "choices"], (1, 2, 3, 3, 16)) | changes
        x, kernel, bias, y, choices = (
            np.zeros(x, "i" if n == "choices" else "f") for n, x in shapes.items()
        )
        given, results = (x, kernel, bias), (y, choices)
        if target == "jaxrl_backward":
            given, results = (x, kernel, choices, y), (x, kernel, bias)
        options = dict.fromkeys(["pads", "rectifies", "pools"], True)
        options |= {"stride": np.int64(stride), "threads": np.int64(1)}
        return jax.block_until_ready(jax.ffi.ffi_call(target, results)(*given, **options))

    assert has_native_form()
    call()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="cannot take these shapes"):
        call(**wrong)


def check_layers(count, **variables):
    command = [sys.executable, "-m", "tests.ops.kernels.layers", str(count)]
    environment = clean_environment() | {name: str(x) for name, x in variables.items()}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "agreed\n"), done.stderr


@pytest.mark.slow
def test_it_passes_under_the_address_sanitiser(tmp_path):
    names = (f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so"))
    preload = " ".join(subprocess.check_output(["g++", x], text=True).strip() for x in names)
    options = {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0", "XDG_CACHE_HOME": tmp_path}
    check_layers(24, CXX="g++ -O1 -fsanitize=address", **options)
    assert b"__asan_report" in next(tmp_path.glob("jaxrl/*.so")).read_bytes()


@pytest.mark.slow
def test_jobs_that_start_together_and_a_damaged_build_work(tmp_path):
    older = " -march=x86-64" * (platform.machine() == "x86_64")  # with vectors of four floats
    options = {"XDG_CACHE_HOME": tmp_path, "CXX": f"c++ -O1{older}"}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda count: check_layers(count, **options), [8, 1]))
    (build,) = (tmp_path / "jaxrl").iterdir()
    whole, made = build.read_bytes(), build.stat().st_mtime_ns
    check_layers(1, **options)
    assert build.stat().st_mtime_ns == made
    build.write_bytes(whole[: len(whole) // 2])
    check_layers(1, **options)
    assert build.read_bytes() == whole


@pytest.mark.slow
def test_a_home_folder_that_cannot_be_written_works(tmp_path):
    (tmp_path / "home").touch()  # Permissions would not stop root.
    check_layers(1, HOME=tmp_path / "home", XDG_CACHE_HOME="", CXX="c++ -O0")


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "c++ -no-such-flag"])
def test_without_a_compiler_one_line_says_that_xla_runs(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    code = """
import warnings, jax, jaxrl
warnings.formatwarning = lambda message, *_: f"{message}\\n"
frames = jax.numpy.ones((1, 8, 8, 3))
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
    assert "jaxrl_backward" in native.as_text()
    with forced("plain"):
        plain = jaxrl.ppo.make_train(config)(KEY)
    assert_close(native.compile()(KEY).policy, plain.policy, 1e-4)
