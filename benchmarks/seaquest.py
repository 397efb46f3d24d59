"""Measure where a run of `ppo/seaquest_attention` looks, and draw some of its maps.

python benchmarks/seaquest.py runs/seaquest --output maps.png
"""

import argparse

import jax
import numpy as np
from PIL import Image

import jaxrl

_SEA = (0.21, 0.73)  # as shares of the frame's height
_COLOURS = {"submarine": [(187, 187, 53)], "enemies": [(92, 186, 92), (170, 170, 170)]}
_TOLERANCE = 40  # Shrinking a frame blends an object's edge with the water.


def cells_with(frames: np.ndarray, colours: list, size: tuple[int, ...]) -> np.ndarray:
    """Whether each cell of a map has a pixel in the sea that is one of these colours."""
    found = np.any([abs(frames.astype(np.int16) - x).max(-1) <= _TOLERANCE for x in colours], 0)
    top, bottom = (round(x * frames.shape[1]) for x in _SEA)
    found[:, :top] = found[:, bottom:] = False
    for axis, cells in enumerate(size, 1):
        starts = np.arange(cells) * found.shape[axis] // cells
        found = np.logical_or.reduceat(found, starts, axis)
    return found


def weights(played: jaxrl.Recording) -> dict[str, np.ndarray]:
    """Each head's weight on the cells of each object, as a multiple of a uniform map's."""
    maps, result = played.attention, {}
    for name, colours in _COLOURS.items():
        cells = cells_with(played.frames, colours, maps.shape[2:])[:, None]
        result[name] = (maps * cells).sum((2, 3)).mean(0) / cells.mean()
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--output", help="a picture of two moments")
    args = parser.parse_args()
    policy, env = jaxrl.load_policy(args.run), jaxrl.load_config(args.run).env
    played = jaxrl.record(policy, env, jax.random.key(2**31), num_episodes=3, max_steps=3000)
    for name, each in weights(played).items():
        print(name, each.round(1))
    if args.output:
        moments = [x for index, x in enumerate(played.pictures()) if index in (300, 600)]
        Image.fromarray(np.concatenate(moments)).save(args.output)
