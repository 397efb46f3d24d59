"""Pictures of observations, for the environments that have no renderer of their own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jaxrl.core.spaces import Box, Codes, Spec
from jaxrl.envs.grid import cells

Picture = np.ndarray  # uint8 [height, width, 3]
Painter = Callable[[Any], Picture]

TILE = 32
_SIZE, _SHARPNESS = (400, 280), 2  # Lines are drawn larger and then shrunk, to smooth them.
_INK, _BODY, _LIMB = (40, 40, 40), (31, 119, 180), (255, 127, 14)
_MAZE_COLOURS = [
    (230, 60, 60),
    (60, 190, 90),
    (70, 110, 240),
    (150, 80, 210),
    (240, 215, 60),
    (120,) * 3,
]
_CHANNEL_COLOURS = np.array(
    [
        *[(90, 160, 255), (255, 255, 255), (110, 110, 130), (255, 140, 60), (90, 210, 120)],
        *[(240, 80, 90), (250, 220, 80), (180, 120, 230), (80, 210, 220), (240, 140, 200)],
    ]
)


def painter_of(spec: Spec, gymnax_env: Any = None) -> Painter | None:
    """How to draw these observations, if they show enough."""
    space = spec.observation
    if isinstance(space, dict) and isinstance(space.get("grid"), Codes):
        return maze
    for base in type(gymnax_env).__mro__:
        if base.__module__.startswith("gymnax.") and base.__name__ in _CONTROL:
            return _on_canvas(_CONTROL[base.__name__])
    return frame if isinstance(space, Box) and len(space.shape) in (2, 3) else None


def frame(observation: np.ndarray) -> Picture:
    """Pixels as they are, the newest of a stack of grey frames, or a colour for each channel."""
    x = np.atleast_3d(observation)
    if observation.ndim == 3 and x.shape[0] < min(x.shape[1:]):
        x = np.moveaxis(x, 0, -1)
    if x.dtype == np.uint8:
        return x[..., -3:] if x.shape[-1] % 3 == 0 else np.repeat(x[..., -1:], 3, -1)
    x = np.clip(np.nan_to_num(x.astype(np.float32)), 0, 1)
    if x.shape[-1] in (1, 3):
        return (255 * np.broadcast_to(x, (*x.shape[:2], 3))).astype(np.uint8)
    colours = _CHANNEL_COLOURS[x.argmax(-1) % len(_CHANNEL_COLOURS)]
    return (colours * x.max(-1, keepdims=True)).astype(np.uint8)


def maze(observation: dict[str, np.ndarray]) -> Picture:
    """What the agent carries is drawn small, in a corner of its cell."""
    grid = np.asarray(observation["grid"]).astype(int)
    image = Image.new("RGB", (TILE * grid.shape[0], TILE * grid.shape[1]))
    pen = ImageDraw.Draw(image)
    for x, y in np.ndindex(*grid.shape[:2]):
        corner = TILE * np.array([x, y])
        pen.rectangle([*corner, *corner + TILE], outline=(45, 45, 45))
        _draw_object(pen, corner, TILE, *grid[x, y])
        if grid[x, y, 0] == cells.AGENT:
            kind, colour = map(int, observation["carried"])
            _draw_object(pen, corner, TILE // 2, kind, colour, 0)
    return np.asarray(image)


def _draw_object(
    pen: Any, corner: np.ndarray, size: int, kind: int, colour: int, state: int
) -> None:
    def at(*shares: float) -> list[float]:
        return (np.reshape(shares, (-1, 2)) * (size - 1) + corner).ravel().tolist()

    paint, line = _MAZE_COLOURS[colour], max(1, size // 12)
    if kind in (cells.WALL, cells.GOAL):
        pen.rectangle(at(0, 0, 1, 1), paint)
    elif kind == cells.DOOR and state == cells.OPEN:
        pen.rectangle(at(0.85, 0, 1, 1), paint)
    elif kind == cells.DOOR:
        inside = tuple(x // 2 for x in paint) if state == cells.LOCKED else None
        pen.rectangle(at(0.05, 0.05, 0.95, 0.95), inside, paint, line)
        pen.ellipse(at(0.65, 0.43, 0.8, 0.57), paint)
    elif kind == cells.KEY:
        pen.ellipse(at(0.3, 0.1, 0.7, 0.5), None, paint, line)
        pen.line(at(0.5, 0.5, 0.5, 0.85, 0.7, 0.85), paint, line)
    elif kind == cells.BALL:
        pen.ellipse(at(0.2, 0.2, 0.8, 0.8), paint)
    elif kind == cells.BOX:
        pen.rectangle(at(0.15, 0.15, 0.85, 0.85), None, paint, line)
        pen.line(at(0.15, 0.45, 0.85, 0.45), paint, line)
    elif kind == cells.AGENT:  # whose state is its direction, in quarter turns from the right
        tips = 0.5 + 0.5j + 1j**state * np.array([0.38, -0.3 + 0.3j, -0.3 - 0.3j])
        pen.polygon(at(*np.stack([tips.real, tips.imag], 1).ravel()), paint)


class _Canvas:
    """Points are complex numbers, with 0 in the middle and ±1 at the sides."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (_SHARPNESS * _SIZE[0], _SHARPNESS * _SIZE[1]), "white")
        self.pen, self.scale = ImageDraw.Draw(self.image), self.image.width / 2

    def line(self, points: Any, colour: Any, width: float) -> None:
        self.pen.line([self._pixel(z) for z in points], colour, round(width * self.scale))

    def dot(self, point: complex, colour: Any, radius: float) -> None:
        self.pen.circle(self._pixel(point), radius * self.scale, colour)

    def limb(self, start: complex, end: complex, colour: Any) -> None:
        self.line([start, end], colour, 0.05)
        self.dot(end, colour, 0.025)
        self.dot(start, _INK, 0.025)

    def _pixel(self, z: complex) -> tuple[float, float]:
        return self.scale * (1 + z.real), self.image.height / 2 - self.scale * z.imag


def _on_canvas(draw: Callable[[_Canvas, list[float]], None]) -> Painter:
    def paint(observation: np.ndarray) -> Picture:
        draw(canvas := _Canvas(), np.ravel(observation).tolist())
        return np.asarray(canvas.image.reduce(_SHARPNESS))

    return paint


def _cart_pole(canvas: _Canvas, seen: list[float]) -> None:
    cart, angle = seen[0] / 2.6 - 0.3j, seen[2]
    canvas.line([-1 - 0.3j, 1 - 0.3j], _INK, 0.008)
    canvas.line([cart - 0.1, cart + 0.1], _BODY, 0.1)
    canvas.limb(cart, cart + 0.5 * complex(math.sin(angle), math.cos(angle)), _LIMB)


def _pendulum(canvas: _Canvas, seen: list[float]) -> None:
    canvas.limb(0j, 0.5j * complex(*seen[:2]), _LIMB)


def _acrobot(canvas: _Canvas, seen: list[float]) -> None:
    elbow = -0.3j * complex(*seen[:2])
    canvas.line([-1 + 0.3j, 1 + 0.3j], _INK, 0.008)
    canvas.limb(0j, elbow, _BODY)
    canvas.limb(elbow, elbow + elbow * complex(*seen[2:4]), _LIMB)


def _mountain_car(canvas: _Canvas, seen: list[float]) -> None:
    def ground(position: Any) -> Any:
        return (position + 0.3) / 0.9 + 0.45j * np.sin(3 * position)

    canvas.line(ground(np.linspace(-1.2, 0.6, 60)), _INK, 0.008)
    canvas.line([ground(0.5), ground(0.5) + 0.18j], _LIMB, 0.02)
    canvas.dot(ground(seen[0]) + 0.05j, _BODY, 0.05)


_CONTROL = {
    "CartPole": _cart_pole,
    "Pendulum": _pendulum,
    "Acrobot": _acrobot,
    "MountainCar": _mountain_car,
    "ContinuousMountainCar": _mountain_car,
}
