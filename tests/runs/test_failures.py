"""Every way of stopping saves."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import unittest.mock
from pathlib import Path

import psutil
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.errors import EnvError
from jaxrl.runs import fitting
from jaxrl.runs.store import checkpoints
from tests.helpers import Poisoned, assert_same, clean_environment, small
from tests.hosted import Probe
from tests.runs.folders import after_rows


@pytest.mark.parametrize(
    ("fault", "settings", "error"),
    [
        ("raise", {"policy_lag": 1}, KeyError),
        ("nan", {}, jaxrl.DivergedError),
        ("exit", {}, EnvError),
        ("die", {"num_env_workers": 1}, ChildProcessError),
    ],
)
def test_a_failing_environment_leaves_the_last_good_update(fault, settings, error, tmp_path):
    # With no reset before it, step 150 of each environment is in the tenth rollout of 16.
    options = {"length": 1000, "fault": fault, "at": 150}
    config = small(jaxrl.a2c, 100, num_logs=1, env_options=options, **settings)
    with pytest.raises(error):
        jaxrl.fit(config, tmp_path, env=Probe)
    assert checkpoints.saved_steps(tmp_path) == [9 * 64]


@pytest.mark.slow
def test_a_compiled_run_that_diverges_leaves_the_last_good_update(tmp_path):
    config = small(jaxrl.a2c, 100, num_logs=1, env_options={"terminate_at": 150})
    for folder, every in (("at the end", None), ("throughout", 1)):
        with pytest.raises(jaxrl.DivergedError, match="step 640 and did not end"):
            jaxrl.fit(config, tmp_path / folder, env=Poisoned(), checkpoint_every_steps=every)
    assert_same(*(checkpoints.load_latest(folder) for folder in tmp_path.iterdir()))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_other_signals_save_as_sigterm_does(number, tmp_path, monkeypatch):
    handler = signal.signal(number, signal.SIG_DFL)
    after_rows(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        jaxrl.fit(small(jaxrl.a2c, 24, num_logs=6), tmp_path)
    signal.signal(number, handler)
    assert checkpoints.saved_steps(tmp_path) == [8 * 64]


def test_a_ctrl_c_that_a_library_swallows_still_stops_the_start(tmp_path, monkeypatch):
    def prepare(*arguments, real=fitting.prepare, **options):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        return real(*arguments, **options)

    monkeypatch.setattr(fitting, "prepare", prepare)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(small(jaxrl.a2c), tmp_path)
    signal.signal(signal.SIGINT, handler)
    assert not list(tmp_path.iterdir())


@contextlib.contextmanager
def command(folder, flags):
    line = "train a2c/cartpole --env gymnasium:tests.hosted:HostedProbe-v0 --hidden-sizes 8 "
    line += f"--num-envs 2 --rollout-length 16 --eval-episodes 0 {flags} --run-dir"
    with subprocess.Popen(
        [sys.executable, "-m", "jaxrl", *line.split(), folder],
        cwd=Path(__file__).parents[2],
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "flags"),
    [("hang", "--policy-lag 1"), ("hang", "--num-env-workers 2"), ("hang-in-C", "")],
)
def test_sigterm_to_every_process_saves_though_an_environment_hangs(fault, flags, tmp_path):
    flags += f" --env-options length=1000 at=150 fault={fault}"
    with command(tmp_path, flags) as process:
        assert process.stdout.readline() == "hanging\n"
        family = psutil.Process(process.pid).children()
        for pid in [*(child.pid for child in family), process.pid]:
            os.kill(pid, signal.SIGTERM)
        assert process.wait(60) == 143
        assert "Traceback" not in process.stderr.read()
    assert not psutil.wait_procs(family, 10)[1]
    assert 0 < checkpoints.saved_steps(tmp_path)[-1] <= 9 * 32


@pytest.mark.slow
def test_a_run_goes_on_when_its_pipe_closes(tmp_path):
    with command(tmp_path, "--total-steps 3200") as process:
        process.stderr.close()
        assert process.wait(300) == 0
    assert checkpoints.saved_steps(tmp_path)[-1] == 3200


@pytest.mark.parametrize("library", ["/numpy/", "/jaxlib/"])
def test_ctrl_c_stops_the_command_while_it_imports(library, tmp_path):
    with command(tmp_path, "--total-steps 1e9") as process:
        while not any(library in x.path for x in psutil.Process(process.pid).memory_maps()):
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert process.stderr.read() == "jaxrl: interrupted; run the same command to resume\n"


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: 9 GiB\nmore")])
def test_running_out_of_memory_prints_one_line(error, monkeypatch, capsys):
    monkeypatch.setattr("jaxrl.cli.eval.main", unittest.mock.Mock(side_effect=error))
    assert main(["eval"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxrl: error: out of memory")
