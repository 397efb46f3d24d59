"""Score the offline algorithms on datasets that a run's policy records, or on parts of a maze.

python benchmarks/offline.py maze
python benchmarks/offline.py RUN --checkpoints 30000 100000 --algorithms bc iql
"""

import argparse
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse.csgraph import shortest_path

import jaxrl
from jaxrl import extend

PLAN = """
S..#...
##.#.#.
...#.#.
.###.#.
.....#G
"""
CELLS = np.argwhere([[x != "#" for x in row] for row in PLAN.split()])
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
# The cell that each move leads to. The start is the first, and the goal the last.
NEXT = np.array(
    [
        [[*np.flatnonzero((cell + x == CELLS).all(1)), i][0] for x in MOVES]
        for i, cell in enumerate(CELLS)
    ]
)
GOAL, LONGEST_PART = len(CELLS) - 1, 6


class Maze(extend.Env):
    """The goal is 22 moves from the start, and only reaching it pays."""

    observation_space = gymnasium.spaces.Box(0, 7, (2,))
    action_space, time_limit = gymnasium.spaces.Discrete(4), 30

    def reset(self, key: jax.Array) -> tuple:
        return (0, 0), extend.TimeStep(jnp.float32(CELLS[0]))

    def step(self, state: tuple, action: jax.Array, key: jax.Array) -> tuple:
        cell, time = jnp.array(NEXT)[state[0], action], state[1] + 1
        seen, won = jnp.float32(CELLS)[cell], cell == GOAL
        return (cell, time), extend.TimeStep(seen, won, False, won, time == self.time_limit)


def parts_of_the_way(count: int) -> list[dict[str, Any]]:
    """Shortest walks between random cells that are near each other."""
    distances = shortest_path((NEXT[:, :, None] == np.arange(len(CELLS))).any(1), unweighted=True)
    pairs = np.argwhere((distances > 0) & (distances <= LONGEST_PART))
    episodes = []
    for start, end in np.random.default_rng(0).choice(pairs[pairs[:, 0] != GOAL], count):
        cells, actions = [start], []
        while cells[-1] != end:
            actions.append(distances[NEXT[cells[-1]], end].argmin())
            cells.append(NEXT[cells[-1], actions[-1]])
        won, is_last = np.equal(cells[1:], GOAL), np.equal(cells[1:], end)
        steps = {"observations": CELLS[cells], "actions": actions, "rewards": 1.0 * won}
        episodes.append(steps | {"terminations": won, "truncations": is_last & ~won})
    return episodes


def report(label: str, configs: list[Any], env: Any, dataset: Any, seeds: int, **play: Any) -> None:
    for config in configs:
        train, key = extend.make_train(config, env=env, dataset=dataset), jax.random.key(2**31)
        policies = (train(jax.random.key(seed)).policy for seed in range(seeds))
        scores = (jaxrl.evaluate(x, env, key, **play).returns.mean() for x in policies)
        print(f"{label}, {config.algorithm}: {', '.join(f'{x:.1f}' for x in scores)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", help="a run folder, or maze")
    parser.add_argument("--checkpoints", nargs="+", type=int, default=["latest"])
    parser.add_argument("--algorithms", nargs="+", default=["bc", "iql"])
    parser.add_argument("--steps", type=int, default=10_000, help="gradient steps [10,000]")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    configs = [jaxrl.load_config(name, total_steps=args.steps) for name in args.algorithms]
    if args.teacher == "maze":
        iql = jaxrl.load_config("iql/maze", total_steps=args.steps)
        report("maze", [configs[0], iql], Maze(), parts_of_the_way(1000), args.seeds, greedy=True)
        return
    env = jaxrl.load_config(args.teacher).env
    for checkpoint in args.checkpoints:
        teacher = jaxrl.load_policy(args.teacher, checkpoint=checkpoint)
        episodes = jaxrl.collect(teacher, env, jax.random.key(0))
        if checkpoint == args.checkpoints[0]:
            untrained = jaxrl.bc.Config(total_steps=1, learning_rate=0.0)
            report("untrained", [untrained], env, episodes, 1, num_episodes=32)
        own = jaxrl.evaluate(teacher, env, jax.random.key(2**31), num_episodes=32).returns.mean()
        report(
            f"a teacher that scores {own:.1f}", configs, env, episodes, args.seeds, num_episodes=32
        )


if __name__ == "__main__":
    main()
