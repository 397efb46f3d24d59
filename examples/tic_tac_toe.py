"""Self-play on a game of turns, in which a mask leaves the waiting side only a pass."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl import extend

PASS = 9
CELLS = np.arange(9).reshape(3, 3)
LINES = np.array([*CELLS, *CELLS.T, CELLS.diagonal(), CELLS[::-1].diagonal()])


class TicTacToe(extend.MultiEnv):
    """The state is the board, with 1 for the first player's marks and -1 for the second's.

    In a share of games, `random_start`, the first marks lie anywhere. A policy that plays well
    would otherwise stop meeting the positions that another opening leads to.
    """

    time_limit = 9

    def __init__(self, random_start: float = 0.0) -> None:
        seen = gymnasium.spaces.Dict(
            board=gymnasium.spaces.MultiBinary(18), action_mask=gymnasium.spaces.MultiBinary(10)
        )
        self.observation_spaces = {"player_0": seen, "player_1": seen}
        self.action_spaces = dict.fromkeys(self.observation_spaces, gymnasium.spaces.Discrete(10))
        self.random_start = random_start

    def reset(self, key: jax.Array) -> tuple:
        order, chance, count = jax.random.split(key, 3)
        count = jax.random.randint(count, (), 1, 5) * jax.random.bernoulli(
            chance, self.random_start
        )
        turn = jax.random.permutation(order, 9)
        board = jnp.where(turn < count, 1 - 2 * (turn % 2), 0)
        return board, self.timesteps(board)

    def step(self, board: jax.Array, actions: dict, key: jax.Array) -> tuple:
        mark = 1 - 2 * board.sum()
        cell = jnp.where(mark == 1, actions["player_0"], actions["player_1"])
        board = jnp.where(jnp.arange(9) == cell, mark, board)
        return board, self.timesteps(board)

    def timesteps(self, board: jax.Array) -> dict:
        sums = board[LINES].sum(1)
        winner = 1 * (sums == 3).any() - (sums == -3).any()
        is_over, each = (winner != 0) | board.all(), {}
        for name, mark in (("player_0", 1), ("player_1", -1)):
            moves = (mark == 1 - 2 * board.sum()) & ~is_over
            seen = {
                "board": jnp.concatenate([board == mark, board == -mark]),
                "action_mask": jnp.append((board == 0) & moves, ~moves),
            }
            each[name] = extend.TimeStep(seen, winner * mark, terminated=is_over)
        return each


CONFIG = jaxrl.ppo.Config(
    env_options={"random_start": 0.7},
    opponent_pool=8,
    total_steps=500_000,
    num_envs=128,
    rollout_length=16,
    num_epochs=2,
    hidden_sizes=(128, 128),
    activation="relu",
    learning_rate=3e-3,
    entropy_coef=0.05,
)

if __name__ == "__main__":
    train = jaxrl.ppo.make_train(CONFIG, env=TicTacToe())
    early = train(jax.random.key(0), until_step=20_000).policy
    policy = train(jax.random.key(0)).policy
    print(jaxrl.compete(policy, early, TicTacToe(), jax.random.key(1), env_options={}))
