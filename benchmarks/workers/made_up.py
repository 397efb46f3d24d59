"""A dataset of noise with HalfCheetah's sizes, whose content makes no difference to speed."""

import numpy as np

LENGTH, SEEN, DONE = 1000, 17, 6


def episodes(steps: int) -> list[dict[str, np.ndarray]]:
    chance, is_last = np.random.default_rng(0), np.arange(LENGTH) == LENGTH - 1
    return [
        {
            "observations": chance.standard_normal((LENGTH + 1, SEEN), np.float32),
            "actions": 2 * chance.random((LENGTH, DONE), np.float32) - 1,
            "rewards": chance.standard_normal(LENGTH, np.float32),
            "terminations": np.zeros(LENGTH, bool),
            "truncations": is_last,
        }
        for _ in range(steps // LENGTH)
    ]
