"""`jaxrl train` as one or more processes on this machine, timed from its first row to its last."""

import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import finish, read_job, variant

import jaxrl
from jaxrl.core.config.loading import to_toml

settings, (seed,) = read_job()
count = int(variant())
with socket.create_server(("127.0.0.1", 0)) as free:
    cluster = f"--coordinator 127.0.0.1:{free.getsockname()[1]} --num-processes {count}"
command = [sys.executable, "-m", "jaxrl", "train", "run.toml", "--run-dir=run", "--eval-episodes=0"]
flags = [f"{cluster} --process-id {i}".split() for i in range(count)] if count > 1 else [[]]

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "run.toml").write_text(to_toml(jaxrl.load_config(settings, seed=seed)))
    processes = [subprocess.Popen(command + own, cwd=folder, stdout=sys.stderr) for own in flags]
    log, seen_at = Path(folder, "run/metrics.csv"), {}
    while any(process.poll() is None for process in processes):
        time.sleep(0.02)
        if log.exists() and (rows := log.read_text().split("\n")[1:-1]):
            seen_at.setdefault(int(rows[-1].partition(",")[0]), time.perf_counter())
if any(process.returncode for process in processes) or len(seen_at) < 2:
    sys.exit("the run failed, or was too short to time")
first, last = min(seen_at), max(seen_at)
speed = (last - first) / (seen_at[last] - seen_at[first])
finish(["jaxrl", "jax"], steps_per_second=speed)
