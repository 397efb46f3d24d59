"""Run folders in a bucket, which is a mock in memory behind `etils.epath`."""

import signal
import socket

import pytest
from etils import epath
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.retry import HttpError

import jaxrl
from jaxrl.cli import main
from jaxrl.runs.store import checkpoints, locks
from tests.helpers import assert_same, small
from tests.runs.folders import after_rows

CONFIG, RUN = small(jaxrl.a2c, 24, num_logs=6), "gs://mock/run"


class Bucket(MemoryFileSystem):
    """Whole objects only: no empty folder, no appending and no renaming."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **options)

    def mkdir(self, *arguments, **options):
        pass

    makedirs = rmdir = mkdir
    mv = rename = None


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    bucket = Bucket()
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("left the mock"))
    monkeypatch.setattr(backend._FileSystemSpecBackend, "_get_filesystem", lambda *_: bucket)
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.2)
    return bucket


@pytest.mark.slow
def test_a_run_stops_resumes_and_loads(bucket, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    after_rows(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        jaxrl.fit(CONFIG, RUN, checkpoint_every_steps=256)
    # As if it was then killed in the middle of an upload, and something damaged the one before.
    bucket.pipe(f"{RUN}/.lock", b"dead 7")
    bucket.pipe(f"{RUN}/checkpoints/1280/_METADATA", b"{")
    bucket.pipe(f"{RUN}/checkpoints/1024/_METADATA", b"{")
    with pytest.warns(UserWarning, match="1024 cannot be read.*step 768"):
        result = jaxrl.fit(CONFIG, RUN, checkpoint_every_steps=256)

    expected = jaxrl.fit(CONFIG, "local", checkpoint_every_steps=256)
    assert_same((result.state, result.metrics), (expected.state, expected.metrics))
    assert_same(jaxrl.load_policy(RUN), expected.policy)
    assert bucket.cat(f"{RUN}/metrics.csv") == (tmp_path / "local/metrics.csv").read_bytes()
    assert checkpoints.saved_steps(epath.Path(RUN)) == checkpoints.saved_steps(tmp_path / "local")
    assert len(bucket.glob(f"{RUN}/checkpoints/1024.damaged*/_METADATA")) == 1
    assert not bucket.exists(f"{RUN}/.lock")
    assert [path.name for path in tmp_path.iterdir()] == ["local"]


def test_a_live_job_keeps_its_folder_and_a_displaced_one_stops(bucket):
    with locks.lock(epath.Path(RUN)) as held:
        with pytest.raises(jaxrl.ConfigError, match="in use"):
            jaxrl.fit(CONFIG, RUN)
        held.check()
        while not held.lost.wait(0.05):
            bucket.pipe(f"{RUN}/.lock", b"another 0")
        with pytest.raises(OSError, match="another job has taken over"):
            held.check()
    assert bucket.cat(f"{RUN}/.lock") == b"another 0"


def test_other_data_is_left_alone(bucket):
    bucket.pipe(f"{RUN}/data/mine.txt", b"mine")
    with pytest.raises(jaxrl.ConfigError, match="is not a run"):
        jaxrl.fit(CONFIG, RUN)
    assert bucket.find("/") == ["/mock/run/data/mine.txt"]


def test_a_folders_own_marker_is_no_entry(bucket, monkeypatch):
    """The web console makes one, and gcsfs lists it under the folder's own path."""
    ls, exists = bucket.ls, bucket.exists

    def with_marker(path, **options):
        return [bucket._strip_protocol(path), *(ls(path, **options) if exists(path) else [])]

    monkeypatch.setattr(bucket, "exists", lambda path: path == RUN or exists(path))
    monkeypatch.setattr(bucket, "listdir", with_marker)
    result = jaxrl.fit(CONFIG, RUN)
    assert_same(jaxrl.load_policy(RUN), result.policy)


@pytest.mark.parametrize("method", ["exists", "_open"])
def test_an_http_error_is_one_line(bucket, monkeypatch, capsys, method):
    def fail(*arguments, **options):
        raise HttpError({"code": 503, "message": "Backend Error"})

    monkeypatch.setattr(bucket, method, fail)
    monkeypatch.setattr("jaxrl.cli.train.tune_cpu_for", lambda configs, num_runs: None)
    assert main(["train", "a2c/cartpole", "--run-dir", RUN]) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert RUN in line
    assert "Backend Error, 503" in line
