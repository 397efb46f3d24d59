import json
from pathlib import Path

import pytest

from jaxrl.runs.store import checkpoints
from tests.helpers import assert_same, python
from tests.runs.folders import logged_losses


@pytest.mark.slow
@pytest.mark.optimized
def test_sigkills_change_nothing_and_compile_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = python(Path(__file__).with_name("killer.py"), tmp_path)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["killed"], seen["compiled_again"]) == (8, 0)
    assert seen["during_saves"] and seen["compiled"]

    calm, killed = tmp_path / "calm", tmp_path / "killed"
    assert_same(checkpoints.load_latest(killed), checkpoints.load_latest(calm))
    assert (killed / "metrics.csv").read_text() == (calm / "metrics.csv").read_text()
    assert logged_losses(killed) == logged_losses(calm)
    assert all(path.name.isdecimal() for path in (killed / "checkpoints").iterdir())
