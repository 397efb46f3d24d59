import re
from pathlib import Path

import jax
import pytest

import jaxrl
from jaxrl.ops.kernels.forms import by_platform, forced
from tests.helpers import KEY, python, small


def which(x):
    return by_platform(lambda x: x + 11, x, cpu=lambda x: x + 22, accelerator=lambda x: x + 33)


@pytest.mark.parametrize(
    ("form", "platform", "expected"),
    [
        ("auto", "cpu", "22"),
        ("auto", "cuda", "33"),
        ("auto", "tpu", "33"),
        ("accelerator", "cpu", "33"),
        ("plain", "cuda", "11"),
    ],
)
def test_a_program_holds_the_one_form_for_its_platform(form, platform, expected):
    with forced(form):
        text = jax.jit(which).trace(1).lower(lowering_platforms=(platform,)).as_text()
    assert re.findall(r"dense<(\d\d)>", text) == [expected]


@pytest.mark.slow
def test_a_users_own_lowering_for_a_gpu_needs_no_switch():
    def loops_and_branches(form, platform):
        with forced(form):
            train = jaxrl.ppo.make_train(small(jaxrl.ppo))
            text = jax.jit(train).trace(KEY).lower(lowering_platforms=(platform,)).as_text()
        # JAX picks a platform by a branch between constants, which XLA folds.
        return text.count("stablehlo.while"), len(
            re.findall(r"^ +}, {\n(?!.*constant dense<0> : tensor<i32>\n.*return)", text, re.M)
        )

    on_a_gpu = loops_and_branches("auto", "cuda")
    assert on_a_gpu == loops_and_branches("accelerator", "cuda")
    assert on_a_gpu[1] == 0
    assert on_a_gpu != loops_and_branches("auto", "cpu")


@pytest.mark.slow
def test_the_switch_is_read_from_the_environment(monkeypatch):
    code = "from jaxrl.ops.kernels.forms import forced; print(forced.value)"
    monkeypatch.setenv("JAXRL_KERNELS", "Accelerator")
    assert python("-c", code).stdout == "accelerator\n"
    monkeypatch.setenv("JAXRL_KERNELS", "gpu")
    done = python("-m", "jaxrl", "train", "ppo/cartpole")
    assert (
        done.stderr
        == "jaxrl: error: unknown JAXRL_KERNELS 'gpu'; choose from auto, accelerator, plain\n"
    )


def test_only_kernels_ask_about_the_platform():
    sources = Path(jaxrl.__file__).parent.rglob("*.py")
    asking = {
        x.parent.name for x in sources if re.search("default_backend|platform_dep", x.read_text())
    }
    assert asking == {"kernels"}
