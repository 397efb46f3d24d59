"""Every game of tic-tac-toe that a perfect player could play against a greedy policy."""

import functools
import itertools

import jax
import numpy as np


def losing_lines(policy, example, is_perfect=True):
    """How many of them the policy loses, in each seat. Otherwise the rival tries every move."""
    boards = np.array(list(itertools.product((0, 1, -1), repeat=9)))

    def choice(board):
        seen = {name: x.observation for name, x in example["TicTacToe"]().timesteps(board).items()}
        actions, _ = policy.act(seen, policy.initial_carry(), jax.random.key(0), greedy=True)
        return jax.numpy.minimum(*actions.values())  # The other one passes.

    chosen = dict(
        zip(map(tuple, boards.tolist()), jax.jit(jax.vmap(choice))(boards).tolist(), strict=True)
    )

    def winner(board):
        sums = np.array(board)[example["LINES"]].sum(1)
        return int(3 in sums) - int(-3 in sums)

    def after(board, cell):
        return (*board[:cell], 1 - 2 * sum(board), *board[cell + 1 :])

    @functools.cache
    def value(board):
        if winner(board) or all(board):
            return winner(board)
        return (min if sum(board) else max)(
            value(after(board, i)) for i in range(9) if not board[i]
        )

    def losses(board, mark):
        if winner(board) or all(board):
            return int(winner(board) == -mark)
        if mark == 1 - 2 * sum(board):
            return losses(after(board, chosen[board]), mark)
        moves = (after(board, i) for i in range(9) if not board[i])
        return sum(losses(x, mark) for x in moves if value(x) == value(board) or not is_perfect)

    return [losses((0,) * 9, mark) for mark in (1, -1)]
