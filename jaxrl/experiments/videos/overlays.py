"""Enlarging a picture, and drawing on it what the policy was attending to or aiming at."""

import math

import numpy as np
from PIL import Image, ImageDraw

from jaxrl.experiments.videos.scenes import Picture

_LEAST_SIDE, _GAP = 200, 4
_GLOW, _MARK = np.array([255, 190, 0]), (255, 255, 255)


def compose(frame: Picture, maps: np.ndarray | None, goal: np.ndarray | None) -> Picture:
    """The frame, with its goal marked, and beside it a copy under each attention map."""
    scale = math.ceil(_LEAST_SIDE / max(frame.shape[:2]))
    frame = frame.repeat(scale, 0).repeat(scale, 1)
    if goal is not None:
        frame = with_goal(frame, goal)
    if maps is None:
        return frame
    gap = np.full((len(frame), _GAP, 3), 128, np.uint8)
    return np.hstack([frame, *(x for weights in maps for x in (gap, with_heat(frame, weights)))])


def with_heat(frame: Picture, weights: np.ndarray) -> Picture:
    """`weights` are stretched over the frame, and the greatest of them glows the most."""
    image = Image.fromarray(np.float32(weights / weights.max()))
    heat = np.asarray(image.resize(frame.shape[1::-1], Image.Resampling.NEAREST))[..., None]
    return (0.6 * frame * (1 - 0.5 * heat) + 0.7 * heat * _GLOW).astype(np.uint8)


def with_goal(frame: Picture, goal: np.ndarray) -> Picture:
    """`goal` is true at `[x, y]`."""
    image = Image.fromarray(frame)
    cell = np.array(image.size) // goal.shape
    for corner in np.argwhere(goal) * cell:
        ImageDraw.Draw(image).rectangle([*corner, *corner + cell - 1], None, _MARK, 3)
    return np.asarray(image)
