"""Score bare configs on the tasks of `tasks.py`, or Stable-Baselines3's defaults on the same.

python benchmarks/defaults.py ppo dqn --seeds 4
python benchmarks/defaults.py ppo dqn --seeds 4 --sb3
"""

import argparse
import site
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
from peers import python_for
from scipy.stats import trim_mean
from tasks import TASKS, settings_for

import jaxrl
from jaxrl.core.spaces import Discrete
from jaxrl.envs.making import make_env

EPISODES = 200


def jaxrl_scores(algorithm: str, settings: dict[str, Any], seeds: np.ndarray) -> np.ndarray:
    config = jaxrl.load_config(algorithm, **settings)
    train = getattr(jaxrl, algorithm).make_train(config)
    options = {"env_options": config.env_options, "num_episodes": EPISODES, "greedy": True}

    def train_and_score(seed: jax.Array) -> jax.Array:
        key = jax.random.key(seed)
        score_key = jax.random.fold_in(key, 1)
        return jaxrl.evaluate(train(key).policy, config.env, score_key, **options).returns.mean()

    return np.asarray(jaxrl.map_runs(train_and_score)(seeds))


class Stepper:
    """Copies of a compiled environment, stepped from Python, with flat observations."""

    def __init__(self, settings: dict[str, Any], seed: int, count: int) -> None:
        def advance(key: jax.Array, state: Any, last: jax.Array, action: jax.Array) -> Any:
            keys = jax.random.split(key, count + 1)
            action = jax.vmap(env.spec.env_action)(action)
            state, now = env.step(state, last, action, keys[1:])
            parts = [x.reshape(count, -1) for x in jax.tree.leaves(now.observation)]
            seen = jax.numpy.concatenate(parts, 1, "float32")
            return keys[0], state, (seen, now.raw_reward, now.terminated, now.truncated)

        env = make_env(settings["env"], settings.get("env_options", {}))
        self.space, self._advance, self._count = env.spec.action, jax.jit(advance), count
        self._key = jax.random.key(seed)
        self._state, _ = jax.jit(env.reset)(jax.random.split(self._key, count))

    def step(self, actions: Any = None) -> list[np.ndarray]:
        """With no actions, every copy starts a new episode."""
        shape, dtype = (self._count, *self.space.shape), self.space.dtype
        last = np.full(self._count, actions is None)
        actions = np.zeros(shape, dtype) if actions is None else actions.astype(dtype)
        self._key, self._state, outcome = self._advance(self._key, self._state, last, actions)
        return [np.asarray(x) for x in outcome]


class AsGymnasium(gymnasium.Env):
    def __init__(self, one: Stepper) -> None:
        self._one, space, spaces = one, one.space, gymnasium.spaces
        self.observation_space = spaces.Box(-np.inf, np.inf, self.reset()[0].shape)
        self.action_space = (
            spaces.Discrete(space.size)
            if isinstance(space, Discrete)
            else spaces.Box(np.float32(space.low), np.float32(space.high))
        )

    def reset(self, **_: Any) -> Any:
        return self._one.step()[0][0], {}

    def step(self, action: Any) -> Any:
        return *(x[0] for x in self._one.step(np.asarray(action)[None])), {}


def sb3_score(algorithm: str, settings: dict[str, Any], seed: int) -> float:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    env, kind = (
        AsGymnasium(Stepper(settings, seed, 1)),
        getattr(stable_baselines3, algorithm.upper()),
    )
    model = kind("MlpPolicy", env, seed=seed, device="cpu").learn(settings["total_steps"])
    many, playing, total = Stepper(settings, 2**31 + seed, EPISODES), np.ones(EPISODES, bool), 0.0
    seen = many.step()[0]
    while playing.any():
        seen, reward, terminated, truncated = many.step(model.predict(seen, deterministic=True)[0])
        total += reward[playing].sum()
        playing &= ~(terminated | truncated)
    return total / EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="+")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=4, help="counting from 0 [4]")
    parser.add_argument("--sb3", action="store_true", help="run Stable-Baselines3 instead")
    args = parser.parse_args()
    if args.sb3:  # It needs jaxrl's environments, so it runs in this process.
        (packages,) = Path(python_for("sb3")).parents[1].glob("lib/*/site-packages")
        site.addsitedir(str(packages))
    jaxrl.tune_cpu(args.algorithms[0], num_runs=1 if args.sb3 else args.seeds)
    seeds = np.arange(args.seeds)
    for algorithm in args.algorithms:
        normalised = []
        for name in args.tasks:
            if (settings := settings_for(algorithm, task := TASKS[name])) is None:
                continue
            if args.sb3:
                scores = np.array([sb3_score(algorithm, settings, int(seed)) for seed in seeds])
            else:
                scores = jaxrl_scores(algorithm, settings, seeds)
            normalised += list((scores - task.random) / (task.best - task.random))
            each, solved = ", ".join(f"{x:.4g}" for x in scores), (scores >= task.solved).sum()
            print(f"{algorithm} {name}: {each} ({solved} of {len(seeds)} solved)", flush=True)
        print(f"{algorithm}: interquartile mean {trim_mean(normalised, 0.25):.3f}", flush=True)


if __name__ == "__main__":
    main()
