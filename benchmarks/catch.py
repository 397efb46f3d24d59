"""Train `ppo/catch_attention`, and measure where its attention goes."""

import argparse

import jax
import numpy as np
from scipy.ndimage import binary_dilation

import jaxrl

EPISODES = 200


def measure(policy: jaxrl.Policy) -> dict[str, float]:
    """The share of balls caught, and the heads' mean weight on some cells.

    `near` is within one cell of the ball or the paddle, which is what the ConvLSTM sees of them in
    one step. A uniform map puts `uniform` there, and 0.02 on any one cell.
    """
    key = jax.random.key(2**31)
    returns = jaxrl.evaluate(policy, "Catch-bsuite", key, num_episodes=1000).returns
    played = jaxrl.record(
        policy, "Catch-bsuite", key, num_episodes=EPISODES, max_steps=10 * EPISODES
    )
    acted_on = played.rewards == 0
    maps, objects = played.attention[acted_on].mean(1), played.frames[acted_on, ..., 0] > 0
    near = binary_dilation(objects, np.ones((1, 3, 3), bool))
    return {
        "caught": float(np.mean(returns > 0)),
        "ball": (maps * objects)[:, :-1].sum() / len(maps),
        "paddle": (maps * objects)[:, -1].sum() / len(maps),
        "near": (maps * near).sum() / len(maps),
        "uniform": near.mean(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    seeds = parser.parse_args().seeds
    jaxrl.tune_cpu(config := jaxrl.load_config("ppo/catch_attention"))
    # One update with no step size fills in the normaliser, and leaves the weights as they began.
    untrained = jaxrl.load_config(config, total_steps=config.steps_per_update, learning_rate=0)
    for stage, settings in {"untrained": untrained, "trained": config}.items():
        train = jaxrl.ppo.make_train(settings)
        for seed in range(seeds):
            figures = measure(train(jax.random.key(seed)).policy)
            print(stage, seed, *(f"{name} {x:.3f}" for name, x in figures.items()), flush=True)
