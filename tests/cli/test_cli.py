import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxrl
from jaxrl.cli import main, train
from jaxrl.core.config.files import presets
from tests.helpers import python


@pytest.fixture
def requested(monkeypatch):
    """The config and folder that a command would train."""

    def parse(line):
        calls = []
        monkeypatch.setattr(train, "_run", lambda *arguments: calls.append(arguments))
        monkeypatch.setattr(train, "tune_cpu_for", lambda configs, num_runs: None)
        assert main(line.split()) == 0
        return calls[0][:2]

    return parse


@pytest.mark.slow
@pytest.mark.optimized
def test_train_solves_cartpole_from_any_folder(tmp_path):
    done = python("-m", "jaxrl", "train", "a2c/cartpole", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert float(re.match(r"return (\S+)", done.stdout)[1]) >= 475
    assert all(line.startswith("a2c CartPole-v1") for line in done.stderr.splitlines())
    (folder,) = (tmp_path / "runs").iterdir()
    assert {"config.toml", "metrics.csv", "checkpoints"} < {path.name for path in folder.iterdir()}


def test_flags_reach_every_kind_of_setting(requested):
    config, folder = requested(
        "train a2c/salina --total-steps 1e6 --learning_rate=3e-4 --hidden-sizes 5,6 7 "
        "--run-dir a_b --shared-network --timeout-is-terminal False --max-grad-norm inf "
        "--recurrent gru --env-options gravity=-2.5 --env-options tau=1"
    )
    assert folder == "a_b"
    assert config == jaxrl.load_config(
        "a2c/salina",
        total_steps=1_000_000,
        learning_rate=3e-4,
        hidden_sizes=(5, 6, 7),
        shared_network=True,
        timeout_is_terminal=False,
        recurrent="gru",
        env_options={"max_steps_in_episode": 100, "gravity": -2.5, "tau": 1},
    )


def test_the_default_folder_follows_the_settings(requested):
    a, b, c = (requested(f"train ppo/cartpole --seed {seed}")[1] for seed in (0, 0, 1))
    assert a == b != c
    assert a.name.startswith("ppo-cartpole-")
    assert requested("train ppo/cartpole --policy-lag 1")[1] != a
    assert requested("train ppo/cartpole --init-from other")[1] != a
    assert requested("train ppo/cartpole --checkpoint-every-steps 1e4")[1] == a


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("trian", "did you mean 'train'"),
        ("list everything", "invalid choice"),
        ("train", "required: PRESET_OR_TOML"),
        ("train --seed 1 a2c/cartpole", "must come first"),
        ("train a2c/cartpol", "did you mean 'a2c/cartpole'"),
        ("train a2c/cartpole extra", "unexpected argument 'extra'"),
        ("train a2c/cartpole --learing-rate 1", "did you mean '--learning-rate'"),
        ("train a2c/cartpole --gamma", "expected one argument"),
        ("train a2c/cartpole --gamma high", "gamma is 'high', but must be a number"),
        (
            "train a2c/cartpole --learning-rate -1e-3",
            "learning_rate is -0.001, but must be at least",
        ),
        ("train a2c/cartpole --shared-network maybe", "must be true or false"),
        ("train a2c/cartpole --env-options gravity", "NAME=VALUE"),
        ("train a2c/cartpole --env Cartpole", "did you mean 'CartPole-v1'"),
        ("train a2c/cartpole --total-steps 5", "less than one update"),
        ("train a2c/cartpole --checkpoint-every-step 5", "did you mean '--checkpoint-every-steps'"),
        ("train a2c/cartpole --checkpoint-every-steps 0", "must be at least 1"),
        ("train a2c/cartpole --keep-checkpoints 1.5", "must be a whole number"),
        ("train a2c/cartpole --init-from nowhere", "init_from: run_dir nowhere is not a run"),
        ("train a2c/cartpole --num-envs 4096 --num-devices 4096 --total-steps 1e6", "at most 256"),
        ("train a2c/cartpole --process-id 0", "give all three"),
        ("train a2c/cartpole --coordinator x --num-processes 2 --process-id 0", "HOST:PORT"),
        (
            "train a2c/cartpole --coordinator 127.0.0.1:1 --num-processes 2 --process-id 2",
            "--process-id is 2, but must be at most 1",
        ),
        ("eval", "required: RUN"),
        ("eval nowhere", "is not a run"),
        ("train ppo/cartpole --num-minibatches 7", "does not divide"),
    ],
)
@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_bad_input_prints_one_line_and_exits_2(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_a_diverged_run_exits_1(tmp_path, capsys):
    line = f"train a2c/pendulum --env-options dt=inf --run-dir {tmp_path}"
    assert main(line.split()) == 1
    assert "non-finite at step 128" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_eval_repeats_the_scores_of_training(tmp_path, capsys):
    line = "train a2c/salina --total-steps 600 --test-env same --checkpoint-every-steps 300"
    assert main([*line.split(), "--run-dir", str(tmp_path)]) == 0
    trained = capsys.readouterr().out.splitlines()

    def scores(*flags):
        assert main(["eval", str(tmp_path), *flags]) == 0
        return capsys.readouterr().out.splitlines()

    assert scores() == trained[:2]
    assert trained[1].startswith("test return")
    assert scores("--checkpoint", "300") != trained[:2]
    assert scores("--env-options", "max_steps_in_episode=3")[0].startswith("return 3.00")
    (other,) = scores("--env", "gymnasium:CartPole-v1", "--num-episodes", "3", "--greedy")
    assert other.endswith("over 3 episodes")


def test_eval_imports_no_module_that_a_run_names(tmp_path, capsys, monkeypatch):
    run = shutil.copytree(Path(__file__).parents[1] / "runs/stored/format_1_a2c", tmp_path / "run")
    (tmp_path / "named_by_run.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    text = (run / "config.toml").read_text()
    (run / "config.toml").write_text(text.replace('env = "', 'env = "gymnasium:named_by_run:'))
    assert main(["eval", str(run)]) == 2
    assert "may not choose a module" in capsys.readouterr().err
    jaxrl.load_policy(run)
    assert "named_by_run" not in sys.modules


@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_distributed_leaves_the_set_up_to_jax_and_takes_every_device(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    monkeypatch.setattr(train, "_run", lambda config, *_: calls.append(config))
    assert main(["train", "a2c/cartpole", "--distributed"]) == 0
    (cluster, options), config = calls
    assert cluster == (None, None, None)
    assert "cluster_detection_method" not in options
    assert config.num_devices == 4


def test_list_and_help(capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "  your " not in line] == list(presets())
    assert main(["list", "envs"]) == 0
    assert "Breakout-MinAtar" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main(["train", "ppo/breakout", "--help"])
    assert re.search(
        r"--num-minibatches N\s+Gradient steps per pass. \[8\]", capsys.readouterr().out
    )


@pytest.mark.filterwarnings("ignore:tune_cpu")
def test_an_error_names_the_line_behind_it_and_can_show_its_traceback(
    tmp_path, capsys, monkeypatch
):
    (tmp_path / "loose_rig.py").write_text(
        "import gymnasium\ndef build():\n    assert False\ngymnasium.register('Loose-v0', build)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    words = ["train", "ppo", "--env", "gymnasium:loose_rig:Loose-v0"]
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "loose_rig.py:3" in line and "--traceback" in line
    for argv in ([*words, "--traceback"], ["--traceback", *words]):
        assert main(argv) == 2
        *shown, last = capsys.readouterr().err.splitlines()
        assert "    assert False" in shown and last == line


def listed_into(output, *options):
    command = [sys.executable, *options, "-m", "jaxrl", "list"]
    done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, timeout=60)
    return done.returncode, done.stderr


@pytest.mark.parametrize("options", [(), ("-u",)])
def test_a_reader_that_leaves_is_no_error(options):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        assert listed_into(pipe, *options) == (0, "")


def test_any_other_failure_to_write_is_an_error(monkeypatch, capsys):
    def fail(*_):
        raise BrokenPipeError("the environment's pipe")

    with monkeypatch.context() as patched:
        patched.setattr(sys.stdout, "flush", fail)
        assert main(["list"]) == 1
    assert "the environment's pipe" in capsys.readouterr().err


def test_editing_an_imported_file_or_its_neighbour_starts_another_run(requested, tmp_path):
    def folder(rate):
        (tmp_path / "edited_rates.py").write_text(f"RATE = {rate}")
        for name in ("edited_lab", "edited_rates"):
            sys.modules.pop(name, None)
        return requested(f"train ppo/cartpole --import {tmp_path / 'edited_lab.py'}")[1]

    (tmp_path / "edited_lab.py").write_text("import edited_rates")
    assert folder(1) == folder(1) != folder(20)
