import jax
import numpy as np
import pytest

from jaxrl.envs.grid import cells as c
from jaxrl.networks.surroundings import MazeMLP, surroundings, things_in
from jaxrl.ops.kernels.forms import forced
from tests.helpers import KEY, assert_close

HEADINGS = [(1, 0), (0, 1), (-1, 0), (0, -1)]  # MiniGrid's, whose y points down
BANDS = {0: 0, 1: 1, 2: 2, 3: 2}


def mazes(count, width, height):
    """Few cells hold anything, so that most regions lack most things."""
    rng, shape = np.random.default_rng(0), (count, width, height)
    grids = np.stack([rng.integers(n, size=shape) for n in (c.AGENT, 6, 3)], -1)
    grids[rng.random(shape) < 0.8] = (c.EMPTY, 0, 0)
    for index, grid in enumerate(grids):
        grid[rng.integers(width), rng.integers(height)] = (c.AGENT, c.RED, index % 4)
    return np.uint8(grids)


@pytest.mark.parametrize("form", ["auto", "plain"])
def test_each_thing_is_seen_in_its_region_as_the_agent_faces(form):
    grids = mazes(12, 11, 8)
    things = np.stack(things_in(grids), -1)
    expected = np.zeros((12, 7, 7, things.shape[-1]), bool)
    for index, *cell, thing in np.argwhere(things):
        (agent,) = np.argwhere(grids[index, ..., 0] == c.AGENT)
        ahead, right = (np.dot(cell - agent, HEADINGS[(index + turn) % 4]) for turn in (0, 1))
        row, column = (3 + np.sign(x) * BANDS.get(abs(x), 3) for x in (ahead, right))
        expected[index, row, column, thing] = True
    with forced(form):
        seen = jax.jit(lambda grids: surroundings(things_in(grids), grids))(grids)
    np.testing.assert_array_equal(seen, expected)


def test_no_two_objects_that_behave_differently_look_alike():
    cells = [(kind, c.GREY, 0) for kind in (c.EMPTY, c.WALL, c.GOAL, 9)]  # 9 is lava
    cells += [(kind, colour, 0) for kind in (c.KEY, c.BALL, c.BOX) for colour in range(6)]
    cells += [(c.DOOR, colour, state) for colour in range(6) for state in range(3)]
    looks = np.stack(things_in(np.uint8([[cells]])), -1)[0, 0]
    assert len(np.unique(looks, axis=0)) == len(cells)


def test_a_turned_maze_gives_the_same_features_but_each_input_matters():
    grid = np.concatenate([mazes(4, 6, 6), mazes(8, 6, 6)[4:]], -1)
    goal = np.zeros((4, 6, 6, 1), bool)
    goal[:, 1, 2] = True
    grid[:, (1, 4), 2] = (c.KEY, c.BLUE, 0) * 2  # The mirrored goal differs only in its place.
    seen = {"grid": grid, "goal": goal, "carried": np.uint8([[c.EMPTY, 0]] * 4)}
    network = MazeMLP((16,))
    weights = jax.jit(network.init)(KEY, seen)
    features = jax.jit(lambda **changes: network.apply(weights, seen | changes))

    turned = np.rot90(grid, 1, (1, 2)).copy()
    turned[..., 2::3] = np.where(
        turned[..., ::3] == c.AGENT, (turned[..., 2::3] + 1) % 4, turned[..., 2::3]
    )
    before = features(**seen)
    assert_close(features(**seen | {"grid": turned, "goal": np.rot90(goal, 1, (1, 2))}), before)
    for changes in (
        {"goal": goal[:, ::-1]},
        {"carried": seen["carried"] + np.uint8([4, 0])},
        {"grid": np.tile(grid[..., 3:], 2)},
    ):
        assert (features(**seen | changes) != before).any(1).all()
