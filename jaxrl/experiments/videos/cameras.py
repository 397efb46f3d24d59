"""One environment of any kind, stepped from Python, with a picture of each timestep."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import ConfigError, one_line
from jaxrl.core.records import CompiledEnv, TimeStep
from jaxrl.envs.hosted import HostEnv
from jaxrl.experiments.videos import scenes
from jaxrl.training.runners.streams import START, STEP, Origin, key_at, seeds_at

_ONE = np.zeros(1, np.int32)


class Camera(NamedTuple):
    pool: Any  # with a batch of one
    look: Callable[[TimeStep], scenes.Picture]


@contextlib.contextmanager
def filming(env: Any, origin: Origin, *, has_maps: bool) -> Iterator[Camera]:
    """Maps must lie over what the network saw. envpool renders just that, but in full detail."""
    paint = scenes.painter_of(env.spec, getattr(env, "env", None))

    def draw(now: TimeStep) -> scenes.Picture:
        assert paint is not None
        return paint(jax.tree.map(lambda x: np.asarray(x)[0], now.observation))

    if not isinstance(env, HostEnv):
        stepped = _Stepped(env, origin)
        if getattr(env, "render", None) and not has_maps:
            yield Camera(stepped, lambda _: stepped.render(env.render))
        elif paint is None:
            raise _cannot_render("it is not classic control, and its observations are not images")
        else:
            yield Camera(stepped, draw)
        return
    seeds = seeds_at(origin, _ONE, 2**32)
    is_drawn = paint is scenes.maze or (has_maps and not env.renders_what_it_shows)
    with contextlib.ExitStack() as stack:
        pool = None
        if not is_drawn:
            try:
                pool = _open_rendering(env, seeds, stack)
            except Exception as error:
                if paint is None:
                    raise _cannot_render(one_line(error)) from error
        if pool is None:
            yield Camera(stack.enter_context(contextlib.closing(env.open(seeds))), draw)
        else:
            yield Camera(pool, lambda _: np.array(pool.vector.render()[0][..., :3], np.uint8))


def _open_rendering(env: HostEnv, seeds: list[int], stack: contextlib.ExitStack) -> Any:
    rendering = copy.copy(env)
    rendering.render_mode = "rgb_array"
    pool: Any = stack.enter_context(contextlib.closing(rendering.open(seeds)))
    pool.reset()
    if np.ndim(pool.vector.render()[0]) != 3:
        raise ValueError("render() gives no image")
    pool.reseed(seeds)
    return pool


def _cannot_render(cause: str) -> ConfigError:
    return ConfigError(
        f"env cannot be rendered ({cause}); record one whose observations are images, an Env "
        "with a render method, or a Gymnasium env that takes render_mode = 'rgb_array'"
    )


class _Stepped:
    """A `CompiledEnv` as a `Pool`."""

    def __init__(self, env: CompiledEnv, origin: Origin) -> None:
        self._position = 0
        self._reset = jax.jit(lambda: env.reset(key_at(origin, START, _ONE, 0)))
        self._step = jax.jit(
            lambda state, last, action, at: env.step(
                state, last, action, key_at(origin, STEP, _ONE, at)
            )
        )

    def reset(self) -> TimeStep:
        self._state, self._now = self._reset()
        return jax.device_get(self._now)

    def render(self, paint: Callable[[Any], Any]) -> scenes.Picture:
        return np.array(paint(jax.tree.map(lambda x: x[0], self._state))[..., :3], np.uint8)

    def step(self, action: np.ndarray) -> TimeStep:
        self._state, self._now = self._step(self._state, self._now.last, action, self._position)
        self._position += 1
        return jax.device_get(self._now)
