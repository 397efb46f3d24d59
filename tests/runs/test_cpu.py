import sys

import jax
import pytest

import jaxrl
from tests.helpers import KEY, python

pytestmark = pytest.mark.optimized

WIDE = "--xla_cpu_prefer_vector_width=512"
OLDER = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))

REPORT = """
import os, jax, jaxrl
{}
print(len(jax.devices()), os.environ.get("PJRT_NPROC"), os.environ["XLA_FLAGS"])
{}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("jaxrl.tune_cpu('ppo/cartpole')", f"1 1 {WIDE}{OLDER}\n"),
        ("jaxrl.tune_cpu({'algorithm': 'a2c', 'total_steps': 10**7})", f"1 1 {WIDE}\n"),
        ("jaxrl.tune_cpu({'algorithm': 'ppo', 'critic_sizes': [512]})", f"1 None {WIDE}\n"),
        ("jaxrl.tune_cpu({'algorithm': 'a2c', 'num_devices': 4})", "4 1 --xla"),
        (
            "os.cpu_count = lambda: 3; os.sched_getaffinity = lambda _: range(3); "
            "jaxrl.tune_cpu('ppo/breakout', num_runs=16)",
            f"3 1 {WIDE}\n",
        ),
        (
            "os.environ.update(PJRT_NPROC='5', XLA_FLAGS='--xla_cpu_prefer_vector_width=128'); "
            "jaxrl.tune_cpu('ppo/cartpole')",
            f"1 5 --xla_cpu_prefer_vector_width=128{OLDER}\n",
        ),
    ],
    ids=["small", "long", "wide critic", "devices", "many runs", "the user's own"],
)
def test_tuning_fits_the_run_and_can_be_repeated(call, expected):
    done = python("-c", REPORT.format(call, call))
    assert done.stdout.startswith(expected)
    assert "Warning" not in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has batch scheduling")
def test_only_a_process_with_peers_is_scheduled_as_a_batch_job():
    code = """
import os, jaxrl
from jax._src import distributed
before = os.sched_getscheduler(0)
jaxrl.tune_cpu("ppo/cartpole")
assert os.sched_getscheduler(0) == before
distributed.global_state.num_processes = 2
jaxrl.tune_cpu("ppo/cartpole")
assert os.sched_getscheduler(0) == (os.SCHED_BATCH if before == os.SCHED_OTHER else before)
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr


def test_tuning_too_late_warns():
    KEY.block_until_ready()
    with pytest.warns(UserWarning, match="JAX has already started"):
        jaxrl.tune_cpu("ppo/cartpole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_plugin", "has_card", "platforms", "is_tuned"),
    [
        (1, 1, "", False),
        (1, 0, "", True),
        (0, 1, "", True),
        (1, 1, "cpu", True),
        (0, 0, "cuda", False),
    ],
)
def test_a_machine_that_trains_on_an_accelerator_is_left_alone(
    has_plugin, has_card, platforms, is_tuned, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    if has_card:
        (tmp_path / "card").touch()
    code = f"""
import os, jax, jaxrl
from jaxrl.ops.kernels import plugins
plugins._DEVICE_FILES = {{"cuda": [{str(tmp_path / "card")!r}]}}
plugins.is_installed = lambda platform: {has_plugin}
jaxrl.tune_cpu({{"algorithm": "a2c", "num_devices": 4}})
print("PJRT_NPROC" in os.environ, "XLA_FLAGS" in os.environ, jax.config.jax_num_cpu_devices == 4)
"""
    assert python("-c", code).stdout.split() == [str(is_tuned)] * 3
