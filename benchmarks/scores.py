"""Train presets on seeds 0 to N - 1, and score each seed on 100 episodes.

python benchmarks/scores.py ppo/cartpole a2c/cartpole --seeds 8
"""

import argparse

import jax
import numpy as np

import jaxrl


def scores(preset: str | jaxrl.extend.RunConfig, num_seeds: int) -> np.ndarray:
    config = jaxrl.load_config(preset)
    train = getattr(jaxrl, config.algorithm).make_train(config)

    def train_and_score(seed: jax.Array) -> jax.Array:
        key = jax.random.key(seed)
        policy, score_key = train(key).policy, jax.random.fold_in(key, 1)
        played = jaxrl.evaluate(policy, config.env, score_key, env_options=config.env_options)
        return played.returns.mean()

    return np.asarray(jaxrl.map_runs(train_and_score)(np.arange(num_seeds)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+", help="preset names or TOML paths")
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    jaxrl.tune_cpu(args.presets[0], num_runs=args.seeds)
    print("| Preset | Median | Each seed |\n| --- | --- | --- |")
    for preset in args.presets:
        returns = scores(preset, args.seeds)
        each = ", ".join(f"{x:.1f}" for x in returns)
        print(f"| `{preset}` | {np.median(returns):.1f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
