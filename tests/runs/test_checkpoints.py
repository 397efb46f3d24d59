import asyncio
import gc
import resource
import shutil
import signal
import threading

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.store import checkpoints, orbax_use
from tests.helpers import assert_same, python, small
from tests.runs.folders import after_rows, contents

CONFIG = small(jaxrl.a2c, 24, num_logs=6)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, jaxrl.fit(CONFIG, folder, checkpoint_every_steps=256, keep_checkpoints=9)


def test_the_latest_and_the_best_are_kept(tmp_path):
    returns = np.float32([np.nan, 1, 9, 3, np.nan, 2])
    for step in range(1, 7):
        table = {"metrics.step": np.arange(step) + 1, "metrics.episode_return": returns[:step]}
        checkpoints.save(tmp_path, step, table, keep=2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["3", "5", "6"]


@pytest.mark.slow
def test_any_kept_checkpoint_can_be_loaded(tmp_path):
    harder = jaxrl.load_config(CONFIG, env_options={"theta_threshold_radians": "linear(1, 0.01)"})
    result = jaxrl.fit(harder, tmp_path, checkpoint_every_steps=256, keep_checkpoints=9)
    best = int(result.metrics["step"][np.argmax(result.metrics["episode_return"])])
    assert best < CONFIG.total_steps
    policy = jaxrl.load_policy(tmp_path, checkpoint="best")
    assert_same(policy, jaxrl.load_policy(tmp_path, checkpoint=best))
    assert not np.array_equal(*(jax.tree.leaves(p)[0] for p in (policy, result.policy)))
    with pytest.raises(jaxrl.ConfigError, match=r"a step of \[256, 512,"):
        jaxrl.load_policy(tmp_path, checkpoint=5)


def test_training_goes_on_while_a_checkpoint_is_written(finished, tmp_path, monkeypatch):
    save, trained_on, waited = checkpoints.save, threading.Event(), []
    monkeypatch.setattr(
        checkpoints, "save", lambda *given: (waited.append(trained_on.wait(30)), save(*given))
    )
    after_rows(monkeypatch, 3, trained_on.set)
    jaxrl.fit(CONFIG, tmp_path, checkpoint_every_steps=512, keep_checkpoints=9)
    assert waited == [True] * 3
    assert_same(checkpoints.load(tmp_path, 512), checkpoints.load(finished[0], 512))


def cut_short(path):
    for file in path.rglob("d/*"):
        file.write_bytes(file.read_bytes()[:50])


def change_a_number(path):
    with orbax_use.open_checkpointer() as orbax:
        table = orbax.restore(path)
        orbax.save(path, table | {"state.origin": table["state.origin"] + 1}, force=True)


@pytest.mark.parametrize("damage", [cut_short, change_a_number])
def test_a_damaged_checkpoint_is_passed_over_and_kept(damage, finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    damage(folder / "checkpoints/1536")
    damaged = sorted(contents(folder / "checkpoints/1536").values())
    with pytest.warns(UserWarning, match="1536 cannot be read.*using the one at step 1280"):
        assert_same(jaxrl.load_policy(folder), jaxrl.load_policy(folder, checkpoint=1280))
    with pytest.warns(UserWarning, match="1536 cannot be read"):
        assert_same(jaxrl.fit(CONFIG, folder).state, finished[1].state)
    (aside,) = folder.glob("checkpoints/1536.damaged*")
    assert sorted(contents(aside).values()) == damaged


ONE_LINE = """
import resource, signal, sys
from jaxrl.cli import main
assert main(["eval", sys.argv[1], "--checkpoint", "1536"]) == 2
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
assert main(["train", sys.argv[1] + "/config.toml", "--run-dir", sys.argv[1] + "-new"]) == 1
"""


@pytest.mark.slow
def test_a_damaged_checkpoint_and_a_full_disk_each_print_one_line(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    cut_short(folder / "checkpoints/1536")
    done = python("-W", "ignore", "-c", ONE_LINE, folder)
    lines = [x for x in done.stderr.splitlines() if not x.startswith("a2c CartPole")]
    assert len(lines) == 2, done.stderr
    damaged, full = lines
    assert done.returncode == 0 and "cannot be read" in damaged and "could not be written" in full


@pytest.mark.parametrize(("library", "is_logged"), [("orbax", False), ("other", True)])
def test_a_write_that_a_failure_abandons_is_not_logged(library, is_logged, caplog):
    """Whether one is still under way is a matter of timing, so this stands in for it."""

    async def write():
        raise OSError

    async def abandon():
        asyncio.ensure_future(write())  # noqa: RUF006
        await asyncio.sleep(0)

    write.__code__ = write.__code__.replace(co_filename=f"{library}/handlers.py")
    with orbax_use.open_checkpointer():
        asyncio.run(abandon())
        gc.collect()
    assert ("never retrieved" in caplog.text) == is_logged


@pytest.mark.slow
@pytest.mark.parametrize(("room", "victim"), [(3000, "checkpoints/1024"), (100, "metrics.csv")])
def test_a_full_disk_stops_the_run_and_harms_no_checkpoint(
    room, victim, finished, tmp_path, monkeypatch
):
    limits, save = resource.getrlimit(resource.RLIMIT_FSIZE), checkpoints.save

    def save_and_fill_the_disk(*given):
        save(*given)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        filled.set()

    filled, handler = threading.Event(), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    monkeypatch.setattr(checkpoints, "save", save_and_fill_the_disk)
    after_rows(monkeypatch, 3, lambda: filled.wait(30))
    try:
        with pytest.raises(OSError, match=f"{victim} could not be written.*free some space"):
            jaxrl.fit(CONFIG, tmp_path, checkpoint_every_steps=512, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    monkeypatch.undo()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["512"]
    assert_same(jaxrl.fit(CONFIG, tmp_path).state, finished[1].state)
    assert (tmp_path / "metrics.csv").read_text() == (finished[0] / "metrics.csv").read_text()
