"""Train the first minutes of presets that are too long for a CPU, and compare them with chance.

python benchmarks/beginnings.py a2c/atari ppo/craftax --minutes 3

Each keeps the schedules of its whole length. Chance is an untrained PPO policy, which picks among
choices evenly, and draws numbers from a unit Gaussian.
"""

import argparse
import tempfile
import time
from typing import Any

import jax

import jaxrl

_FEWER_ROWS = {"num_envs": 16, "batch_size": 256, "buffer_size": 200_000, "warm_up_steps": 2000}
# With their own sizes, these would take a CPU minutes for a few gradient steps.
SMALLER: dict[str, dict[str, Any]] = {
    "impala/seaquest_attention": {"num_envs": 2},
    "ppo/craftax": {"num_envs": 32},
    "ppo/playground": {"num_envs": 32},
    "ppo/procgen_hard": {"num_envs": 16},
    "ppo/procgen_hard_generalization": {"num_envs": 16, "num_test_envs": 2},
    **{f"{x}/{y}_accelerator": _FEWER_ROWS for x in ("sac", "td3") for y in ("mujoco", "pendulum")},
}


def begin(config: Any, seconds: float) -> jaxrl.Result:
    """The time counts from the first row of metrics after any warm-up."""
    starts: list[float] = []

    def watch(row: dict[str, float], run: jaxrl.RunView) -> None:
        if row["step"] > getattr(config, "warm_up_steps", 0):
            starts.append(time.monotonic())
            if starts[-1] - starts[0] > seconds:
                run.stop()

    with tempfile.TemporaryDirectory() as folder:
        return jaxrl.fit(config, folder, callback=watch, progress=False)


def by_chance(config: Any) -> jaxrl.Policy:
    tiny = {"hidden_sizes": (1,), "normalize_observations": False, "learning_rate": 0.0}
    short = {"total_steps": 4, "num_envs": 1, "rollout_length": 4, "num_minibatches": 1}
    idle = jaxrl.ppo.Config(env=config.env, env_options=config.env_options, **tiny, **short)
    return jaxrl.ppo.make_train(idle)(jax.random.key(0)).policy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--episodes", type=int, default=32)
    args = parser.parse_args()
    jaxrl.tune_cpu(args.presets[0])
    print("| Preset | Steps | Score | Chance |\n| --- | --- | --- | --- |")
    for preset in args.presets:
        changes = SMALLER.get(preset, {}) | {"num_logs": 20_000}
        if hasattr(jaxrl.load_config(preset), "checkpoint_buffer"):
            changes["checkpoint_buffer"] = False
        result = begin(config := jaxrl.load_config(preset, **changes), 60 * args.minutes)
        cells = [f"`{preset}`", f"{int(result.metrics['step'][-1]):,}"]
        for policy in (result.policy, by_chance(config)):
            key = jax.random.key(1)
            returns = jaxrl.evaluate(policy, config.env, key, num_episodes=args.episodes).returns
            cells.append(f"{returns.mean():.4g} ± {returns.std(ddof=1) / args.episodes**0.5:.2g}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
