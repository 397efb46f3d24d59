"""Train a run once in peace, and once through 8 SIGKILLs. Run by `test_kills.py`.

Each life is a fork, made before JAX starts, so that the slow imports happen once.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import jax
import matplotlib.pyplot  # noqa: F401
import orbax.checkpoint  # noqa: F401
import seaborn  # noqa: F401

import jaxrl
from jaxrl.runs import fitting
from jaxrl.runs.store import logs

CONFIG = jaxrl.ppo.Config(
    total_steps=300 * 64,
    num_logs=140,
    rollout_length=16,
    hidden_sizes=(8,),
    policy_lag=1,
    normalize_observations=True,
    normalize_returns=True,
)


def life(folder, **options):
    """Start a job. It reports each row that it logs, and each program found in the cache."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, os.fdopen(reading)
    add = logs.Logs.add
    logs.Logs.add = lambda self, row: (add(self, row), os.write(writing, b"%d\n" % row["step"]))
    jax.monitoring.register_event_listener(
        lambda event, **_: event.endswith("cache_misses") and os.write(writing, b"-1\n")
    )
    fitting.fit(CONFIG, folder, progress=False, **options)
    os._exit(0)


def main(root):
    def is_saving():
        return any((root / "killed").glob("checkpoints/*tmp*"))

    rng, seen = random.Random(), {"killed": 0, "during_saves": 0, "compiled_again": 0}
    pid, news = life(root / "calm")
    seen["compiled"] = news.read().split().count("-1")
    assert os.waitpid(pid, 0)[1] == 0

    for count, step in enumerate(sorted(rng.sample(range(CONFIG.total_steps * 3 // 4), 8))):
        pid, news = life(root / "killed", checkpoint_every_steps=200)
        while (reached := int(news.readline())) < step:
            seen["compiled_again"] += reached == -1
        time.sleep(rng.random() * 0.03)
        while count % 2 and not is_saving():
            time.sleep(0.001)
        os.kill(pid, signal.SIGKILL)
        seen["killed"] += os.waitpid(pid, 0)[1] == signal.SIGKILL
        seen["during_saves"] += is_saving()
    pid, news = life(root / "killed")
    assert os.waitpid(pid, 0)[1] == 0
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
