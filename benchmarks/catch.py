"""Train `ppo/catch_attention`, and measure where its attention goes."""

import argparse

import jax
import jax.numpy as jnp

import jaxrl

EPISODES = 200


def measure(policy: jaxrl.Policy) -> dict[str, float]:
    """The share of balls caught, and the heads' mean weight on the ball and on the paddle.

    A uniform map puts 1/50 on each.
    """
    key = jax.random.key(2**31)
    returns = jaxrl.evaluate(policy, "Catch-bsuite", key, num_episodes=1000).returns
    played = jaxrl.record(
        policy, "Catch-bsuite", key, num_episodes=EPISODES, max_steps=10 * EPISODES
    )
    acted_on = played.rewards == 0
    weights = (played.attention * played.frames[:, None, ..., 0].astype(bool))[acted_on]
    return {
        "caught": float(jnp.mean(returns > 0)),
        "ball": weights[:, :, :-1].sum((2, 3)).mean(),
        "paddle": weights[:, :, -1].sum(2).mean(),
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
