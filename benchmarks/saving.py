"""The most memory that `fit` takes to save and to resume a replay buffer, over the buffer's size.

python benchmarks/saving.py --gib 2
"""

import argparse
import tempfile
import threading
import time

import jax
import psutil
from gymnasium import spaces

import jaxrl
from jaxrl import extend

_ROW_BYTES = 4096


class Noise(extend.Env):
    """Its observations cannot be compressed."""

    observation_space = spaces.Box(0, 1, (_ROW_BYTES // 4,))
    action_space = spaces.Discrete(2)

    def reset(self, key: jax.Array) -> tuple[tuple[()], extend.TimeStep]:
        return (), extend.TimeStep(jax.random.uniform(key, self.observation_space.shape))

    def step(self, state: tuple[()], action: jax.Array, key: jax.Array) -> tuple:
        return self.reset(key)


def peak_of(rows: int, folder: str, laps: int) -> tuple[int, float]:
    """The greatest resident bytes, and the seconds, of a run that fills its buffer `laps` times."""
    sizes = {"num_envs": 64, "rollout_length": 16, "hidden_sizes": (8,), "warm_up_steps": 1024}
    config = jaxrl.dqn.Config(buffer_size=rows, total_steps=laps * rows, **sizes)
    seen, done, started = [], threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(psutil.Process().memory_info().rss)

    (thread := threading.Thread(target=watch)).start()
    try:
        jaxrl.fit(config, folder, env=Noise(), progress=False)
    finally:
        done.set()
        thread.join()
    return max(seen), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2, help="the buffer's size [2]")
    rows = int(parser.parse_args().gib * 2**30) // _ROW_BYTES
    with tempfile.TemporaryDirectory() as folder:
        without, _ = peak_of(2048, f"{folder}/tiny", 1)
        for laps, what in enumerate(["Filling and saving", "Resuming, filling and saving"], 1):
            peak, seconds = peak_of(rows, f"{folder}/large", laps)
            ratio = (peak - without) / (rows * _ROW_BYTES)
            print(f"{what}: {ratio:.2f} times the buffer, itself included, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
