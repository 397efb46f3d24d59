"""One environment of any kind, stepped from Python, with a picture of each timestep."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.errors import ConfigError, one_line
from jaxrl.core.records import TimeStep
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.moving import moved
from jaxrl.experiments.videos import scenes
from jaxrl.training.evaluation import Acting, open_pool
from jaxrl.training.runners.streams import seeds_at


class Camera(NamedTuple):
    pool: Any  # with a batch of one
    look: Callable[[TimeStep], scenes.Picture]


@contextlib.contextmanager
def filming(env: Any, acting: Acting, *, has_maps: bool) -> Iterator[Camera]:
    """Maps must lie over what the network saw. envpool renders just that, but in full detail."""
    paint = scenes.painter_of(env.spec, getattr(env, "env", None))

    def draw(now: TimeStep) -> scenes.Picture:
        assert paint is not None
        return paint(jax.tree.map(lambda x: np.asarray(x)[0], now.observation))

    if not isinstance(env, HostEnv):
        stepped, env = open_pool(env, acting, 1), moved(env, acting.policy.moved)

        def render(_: TimeStep) -> scenes.Picture:
            state = jax.tree.map(lambda x: x[0], stepped.state)
            return np.array(env.render(state)[..., :3], np.uint8)

        if getattr(env, "can_render", False) and not has_maps:
            yield Camera(stepped, render)
        elif paint is None:
            raise _cannot_render("it is not classic control, and its observations are not images")
        else:
            yield Camera(stepped, draw)
        return
    if env.only_count > 1:
        raise _cannot_render("its function must take num_envs, so that it can build just one")
    is_drawn = paint is scenes.maze or (has_maps and not env.renders_what_it_shows)
    with contextlib.ExitStack() as stack:
        pool = None
        if not is_drawn:
            try:
                pool = _open_rendering(env, acting, stack)
            except Exception as error:
                if paint is None:
                    raise _cannot_render(one_line(error)) from error
        if pool is None:
            yield Camera(stack.enter_context(contextlib.closing(open_pool(env, acting, 1))), draw)
        else:
            yield Camera(pool, lambda _: np.array(pool.vector.render()[0][..., :3], np.uint8))


def _open_rendering(env: HostEnv, acting: Acting, stack: contextlib.ExitStack) -> Any:
    rendering = copy.copy(env)
    rendering.render_mode = "rgb_array"
    pool: Any = stack.enter_context(contextlib.closing(open_pool(rendering, acting, 1)))
    pool.reset()
    if np.ndim(pool.vector.render()[0]) != 3:
        raise ValueError("render() gives no image")
    pool.reseed(seeds_at(acting.origin, np.arange(1), 2**32))
    return pool


def _cannot_render(cause: str) -> ConfigError:
    return ConfigError(
        f"env cannot be rendered ({cause}); record one whose observations are images, an Env "
        "with a render method, or a Gymnasium env that takes render_mode = 'rgb_array'"
    )
