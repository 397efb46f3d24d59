"""`jaxrl check`. CI has no plug-in, so it lowers; with one installed, the same tests compile."""

import json
import re
import socket

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.config.files import presets
from jaxrl.core.registry import ALGORITHMS
from jaxrl.envs.making import is_on_host
from jaxrl.experiments.checks import checking, hlo, traces
from jaxrl.experiments.checks.targets import TARGETS
from jaxrl.training.data import minari_use
from jaxrl.training.runners.playing import ROLLOUT_SCOPE
from tests.helpers import KEY, ONE_STEP, runner_of, small

COMPILED = [name for name in presets() if not is_on_host(jaxrl.load_config(name).env)]
POOLED = [name for name in presets() if jaxrl.load_config(name).env.startswith("envpool:")]
# A replay preset of a few environments is for one device.
PIXELS = [x for x in POOLED if x[:3] not in ("dqn", "sac", "td3")]
OFFLINE = ("bc", "iql", "td3_bc")
PLAYING = [name for name in ALGORITHMS.built_in if name not in OFFLINE]
COMPILED.remove("iql/maze")  # which plays nothing


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    before = jax.config.values["jax_platforms"]

    def run(line, code=0):
        assert main(["check", *line.split()]) == code, capsys.readouterr().err
        out, error = capsys.readouterr()
        return json.loads(out) if "--json" in line and code < 2 else out + error

    yield run
    jax.config.update("jax_platforms", before)


def code_of(preset):
    """Presets that agree in this differ only in their sizes, or in a maze's layout."""
    config = jaxrl.load_config(preset)
    kinds = (getattr(config, name, None) for name in ("network", "noisy", "num_atoms"))
    return config.algorithm, config.env.partition(":")[0], *kinds


@pytest.mark.slow
@pytest.mark.parametrize("preset", {code_of(name): name for name in COMPILED}.values())
def test_no_compiled_preset_goes_to_the_host_within_a_rollout(check, preset):
    report = check(f"{preset} --target h100 --json")
    assert (report["fits"], report["host_trips_per_step"], report["bytes_exchanged"]) == (
        True,
        0,
        0,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runner", "target"),
    [
        *((name, "compiled", "v5e-256") for name in PLAYING),
        *((name, "host", "h100-8") for name in PLAYING),
        *((name, "host", "v5e-256") for name in ("ppo", "reinforce", "dqn")),
    ],
)
def test_every_algorithm_lowers_for_both_platforms(check, name, runner, target, tmp_path):
    task = "Pendulum-v1" if name in ("sac", "td3", "crossq") else "CartPole-v1"
    env = {"compiled": task, "host": f"gymnasium:{task}"}[runner]
    if name == "amigo":
        env = {"compiled": "grid:Empty-5x5", "host": "minigrid:Empty-5x5"}[runner]
    preset = {"amigo": "amigo/quick", "dqn": "dqn/rainbow_cartpole", "crossq": "crossq"}.get(name)
    preset = preset or f"{name}/{task[:-3].lower()}"
    flags = "--batch-size 1024" if name in ("dqn", "sac", "td3", "crossq") else "--recurrent gru"
    flags += " --num-minibatches 4" * (name == "pqn")
    flags += f" --env {env} --num-envs 1024 --test-env same --dump {tmp_path / 'x'}"
    report = check(f"{preset} --target {target} --json {flags}")
    assert report["host_trips_per_step"] == (runner == "host")
    assert report["bytes_exchanged"] > 0
    text = (tmp_path / "x").read_text()
    assert re.search(rf"num_partitions ?= ?{TARGETS[target].num_devices}\b", text)
    assert text.count("// The program of each") == 1 + (runner == "host")


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFLINE)
def test_an_offline_algorithm_lowers_for_a_pod(check, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = {part: np.array(x) for part, x in ONE_STEP.items()}
    episode |= {part: np.float32(episode[part]) for part in ("observations", "actions")}
    minari_use.save("one/step-v0", [episode], runner_of(jaxrl.bc.Config()).context.spec)
    report = check(f"{name} --dataset minari:one/step-v0 --target v5e-256 --batch-size 1024 --json")
    assert report["bytes_exchanged"] > 0


def test_the_exchange_is_a_gradient_for_each_step(check):
    report = check("ppo/cartpole --target h100-8 --num-envs 64 --num-epochs 3 --json")
    weights = 2 * (4 * 64 + 64 + 64 * 64 + 64) + 3 * 64 + 3
    assert report["bytes_exchanged"] == pytest.approx(3 * 4 * 4 * weights, rel=0.005)


@pytest.mark.slow
def test_a_replay_update_is_counted_once_with_all_of_its_branches(check, monkeypatch):
    monkeypatch.setattr(
        "jaxrl.extend.when", lambda due, new, old: jax.lax.cond(due, new, lambda: old)
    )
    assert check("td3/pendulum --json")["host_trips_per_step"] == 1
    report = check("dqn/cartpole --target h100-2 --json --num-batches 4 --dueling false")
    weights = 4 * 64 + 64 + 64 * 64 + 64 + 2 * 64 + 2
    assert report["bytes_exchanged"] == pytest.approx(4 * 4 * weights, rel=0.01)


@pytest.mark.slow
def test_a_branch_in_a_step_is_counted(check, monkeypatch):
    def branching(needed, rows, new_rows):
        return jax.lax.cond(needed.any(), new_rows, lambda: rows)

    monkeypatch.setattr("jaxrl.envs.batched.replace_rows", branching)
    assert check("ppo/cartpole --json")["host_trips_per_step"] == 1
    assert check("ppo/cartpole --target v5e-4 --json")["host_trips_per_step"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["ppo/breakout", "a2c/breakout", "amigo/keycorridor_s3r3"])
def test_no_loop_holds_a_rollout_of_grids_for_a_tpu_to_pad(check, preset, tmp_path):
    check(f"{preset} --target v5e-1 --no-compile --microbatch-size 256 --dump {tmp_path / 'x'}")
    loops = "".join(re.findall(r"stablehlo.while.*", (tmp_path / "x").read_text()))
    assert re.search(r"x(400|147)x", loops)
    assert not re.search(r"<\d+x\d+x(\d+x)?(10x10x4|7x7x3)x", loops)
    assert loops.count("<1024x7x7x3x") <= 1  # the queue of goals, as it is stored between updates


@pytest.mark.parametrize("chips", [8, 256])
@pytest.mark.parametrize("preset", PIXELS)
def test_a_pixel_preset_divides_over_a_pod_or_names_one_setting(preset, chips):
    try:
        config = jaxrl.load_config(preset, num_devices=chips)
    except jaxrl.ConfigError as error:
        ((name, value),) = re.findall(r"make (\w+) a multiple .* such as (\d+)", str(error))
        assert f"set {name} to their number" in presets()[preset].read_text()
        config = jaxrl.load_config(preset, num_devices=chips, **{name: int(value)})
    assert config.test_group_size % chips == 0


@pytest.mark.slow
def test_hard_procgen_fits_a_small_chip_by_its_microbatches(check):
    report = check("ppo/procgen_hard --target v5e-1 --json")
    assert report["bytes_per_device"] < 8 * 2**30
    line = "ppo/procgen_hard --target v5e-1 --num-minibatches 2 --microbatch-size 32768"
    assert re.search(
        r"no: a gradient step takes 4\d.\d GiB, so lower microbatch_size", check(line, 1)
    )


def test_a_job_that_cannot_fit_is_reported_with_its_size(check):
    line = "ppo/breakout --target v5e-4 --num-envs 4194304 --total-steps 1e10"
    report = check(f"{line} --json", 1)
    assert not report["fits"]
    assert report["bytes_per_device"] > 2**20 * 128 * 400
    assert "takes 52.0 GiB, so lower num_envs or rollout_length" in report["advice"]


def test_an_estimate_says_that_it_is_one(check, monkeypatch):
    for module in ("experiments.checks.checking", "cli.check"):
        monkeypatch.setattr(f"jaxrl.{module}.is_installed", lambda platform: False)
    assert re.search(r"estimates from the shapes.*pip install '.\[cuda\]'", check("a2c/cartpole"))


def test_an_estimate_near_the_limit_is_no_promise():
    config, verdicts = jaxrl.load_config("a2c/cartpole"), []
    estimate = checking.check(config, TARGETS["h100"], may_compile=False)[0].bytes_per_device
    for room in (0.9, 2.5, 3.1):
        target = TARGETS["h100"]._replace(memory=int(room * estimate))
        verdicts.append(checking.check(config, target, may_compile=False)[0].fits)
    assert verdicts == [False, None, True]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target a100", "unknown --target 'a100'; choose from h100, h100-2.*v5e-256.*v6e"),
        ("--target V5litepod-256", "num_envs = 4 does not divide among 256 devices.*such as 256"),
        ("--num-devices 2", "h100 has 1"),
        ("--dump no/such/folder", "--dump"),
    ],
)
def test_bad_input_gets_one_line(check, flags, message):
    assert re.fullmatch(f"jaxrl: error: .*{message}.*\n", check(f"ppo/cartpole {flags}", 2))


@pytest.mark.slow
def test_compiled_figures_are_the_compilers(monkeypatch):
    """With the CPU's compiler standing in for the H100's."""
    target = TARGETS["h100-2"]._replace(platform="cpu")
    monkeypatch.setattr(checking, "is_installed", lambda platform: True)
    monkeypatch.setitem(checking._COMPILER_OPTIONS, "cpu", {})
    mesh = jaxrl.training.runners.devices.make_mesh(2)
    monkeypatch.setattr(type(target), "mesh", lambda *_, **__: mesh)
    report, text = checking.check(small(jaxrl.a2c, num_envs=64, rollout_length=64), target)
    assert report.compiled
    assert 0.3 < report.bytes_per_device / report.estimated_bytes_per_device < 3
    # The compiler exchanges a count once where the trace asks for it again.
    assert 0.95 < hlo.count(text)["bytes_exchanged"] / report.bytes_exchanged <= 1


def test_both_counters_multiply_loops_in():
    def step(x, _):
        return jax.lax.cond(x[0] > 0, lambda: jax.lax.sort(x), lambda: jax.lax.cumsum(x)), None

    def program(x):
        with jax.named_scope(ROLLOUT_SCOPE):
            x = jax.lax.scan(step, x, length=5)[0]
        return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x + 1, x)

    traced = jax.jit(program).trace(jax.random.normal(KEY, (5000,)))
    for counts in (traces.count(traced.jaxpr.jaxpr), hlo.count(traced.lower().compile().as_text())):
        assert (counts["host_trips"], counts["rollout_trips"]) == (6, 5)


def test_kernels_and_exchanges_are_read_from_a_gpus_text():
    text = """
%body (p: (s32[], f32[8])) -> (s32[], f32[8]) {
  %p = (s32[], f32[8]{0}) parameter(0)
  %a = f32[8]{0} fusion(%p), kind=kLoop, calls=%inner
  %b = (f32[8]{0}, bf16[2,3]{1,0}) all-reduce-start(%a), to_apply=%add
  %c = (f32[8]{0}, bf16[2,3]{1,0}) all-reduce-done(%b)
  ROOT %t = (s32[], f32[8]{0}) tuple(%c)
}

%test (p: (s32[], f32[8])) -> pred[] {
  ROOT %less = pred[] fusion(%p), kind=kLoop, calls=%inner
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %y = f32[8]{0} copy(%x)
  ROOT %w = (s32[], f32[8]{0}) while(%y), condition=%test, body=%body, TRIPS
}
""".replace("TRIPS", 'backend_config={"known_trip_count":{"n":"10"}}')
    assert hlo.count(text) == {"kernels": 21, "bytes_exchanged": 440}
