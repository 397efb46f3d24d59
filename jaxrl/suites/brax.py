"""Brax's environments, as `brax:NAME`."""

import inspect
import warnings
from typing import Any

import numpy as np
from brax import envs
from brax.envs.wrappers import training
from brax.io import image

from jaxrl.core.errors import unknown
from jaxrl.suites.physics import OPTIONS, Physics
from jaxrl.suites.wrapping import without

__all__ = ["Brax"]

_REPLACED = (training.AutoResetWrapper, training.EpisodeWrapper, training.VmapWrapper)


class Brax(Physics):
    """A Brax environment as an `extend.Env`. One from `envs.create` keeps its length and repeat."""

    _suite, _model_name = "brax", "sys"

    def __init__(self, env: envs.Env, **options: Any) -> None:
        env, removed = without(_REPLACED, env, "env")
        for x in (x for x in removed if isinstance(x, training.EpisodeWrapper)):
            self._had_counter = True
            options = {
                "episode_length": x.episode_length,
                "action_repeat": x.action_repeat,
            } | options
        super().__init__(env, **options)

    def _picture(self, own: Any) -> np.ndarray:
        system = self.env.unwrapped.sys
        camera = 0 if system.mj_model.ncam == 0 else system.mj_model.camera(0).name
        return np.asarray(image.render_array(system, own.pipeline_state, camera=camera))


def make(env: Any, score_wrappers: bool = False, **options: Any) -> Brax:
    theirs = {name: options.pop(name) for name in list(options) if name not in OPTIONS}
    known = inspect.signature(envs._envs[env]).parameters if isinstance(env, str) else {}
    for name in sorted(theirs.keys() - known - {"n_frames"}):
        raise unknown("env_options entry", name, [*OPTIONS, *known])
    if isinstance(env, str):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Brax System")  # which says to use Playground
            env = envs.get_environment(env, **theirs)
    return Brax(env, score_wrappers=score_wrappers, **options)


def names() -> list[str]:
    return list(envs._envs)
