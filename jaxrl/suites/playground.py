"""MuJoCo Playground's environments, as `playground:NAME`."""

import contextlib
import functools
import io
import subprocess
from typing import Any

import jax
import numpy as np
from brax.envs.wrappers import training
from mujoco import mjx
from mujoco.mjx.warp.types import DATA_NON_VMAP
from mujoco_playground import MjxEnv, registry, wrapper

from jaxrl import extend
from jaxrl.core.errors import one_line, unknown
from jaxrl.core.settings import checked
from jaxrl.extend import ConfigError
from jaxrl.kernels.sizes import physics_backend
from jaxrl.suites.physics import Physics
from jaxrl.suites.wrapping import without

__all__ = ["Playground"]

_OURS = ("episode_length", "action_repeat", "reward_scale", "randomizer")
_REPLACED = (wrapper.BraxAutoResetWrapper, training.EpisodeWrapper, training.VmapWrapper)


class Playground(Physics):
    """A Playground environment as an `extend.Env`, with the length and repeat of its config."""

    _suite, _model_name = "playground", "_mjx_model"

    def __init__(self, env: MjxEnv, **options: Any) -> None:
        env, removed = without(_REPLACED, env, "env")
        config = env.unwrapped._config
        if config.get("vision"):
            raise ConfigError("vision renders a whole batch at once; set vision = false")
        limits = next((x for x in removed if isinstance(x, training.EpisodeWrapper)), config)
        names = [name for name in ("episode_length", "action_repeat") if hasattr(limits, name)]
        super().__init__(env, **{name: getattr(limits, name) for name in names} | options)

    def _picture(self, own: Any) -> np.ndarray:
        camera = 0 if self.env.mj_model.ncam else None
        return np.asarray(self.env.render(own, camera=camera))

    def _shared(self, path: str) -> Any:
        """Warp keeps one table of contacts for a whole batch, which each step fills anew."""
        owner, _, name = path.rpartition(".")
        if not (owner == "data._impl" and name in DATA_NON_VMAP and self._warp_data):
            return None
        return 0 if name.startswith("contact__") else getattr(self._warp_data, name)

    @functools.cached_property
    def _warp_data(self) -> Any:
        if self.env.mjx_model.impl.value != "warp":
            return None
        with jax.core.eval_context():
            return mjx.make_data(self.env.mj_model, impl="warp", naconmax=1, njmax=1)._impl


def make(env: Any, randomize: bool = False, **options: Any) -> Playground:
    theirs = {name: options.pop(name) for name in list(options) if name not in _OURS}
    if checked("env_options.randomize", randomize, bool):
        with contextlib.redirect_stdout(io.StringIO()):
            options["randomizer"] = isinstance(env, str) and registry.get_domain_randomizer(env)
        if not options["randomizer"]:
            raise ConfigError(
                "randomize is true, but Playground has no randomiser for this task; leave it out, "
                "or pass your own as jaxrl.suites.playground.Playground(env, randomizer=...)"
            )
    if not isinstance(env, str):
        for name in theirs:
            raise unknown("env_options entry", name, _OURS)
        return Playground(env, **options)
    return Playground(_load(env, theirs), **options)


def _load(name: str, overrides: dict[str, Any]) -> MjxEnv:
    config = registry.get_default_config(name)
    for key in overrides:
        if key.partition(".")[0] not in config:
            raise unknown("env_options entry", key, [*_OURS, "randomize", *config])
    impl = overrides.get("impl", physics_backend())
    config.update(impl=checked("env_options.impl", impl, str, choices=("jax", "warp")))
    try:
        with contextlib.redirect_stdout(quiet := io.StringIO()), contextlib.redirect_stderr(quiet):
            return registry.load(name, config, _dotted(overrides))
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        raise ConfigError(
            f"its robot comes from MuJoCo Menagerie, which could not be downloaded "
            f"({one_line(error)}); run this once with git and a network, or use a task of the "
            "control suite, such as playground:CheetahRun"
        ) from error


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    flat = jax.tree.leaves_with_path(table, is_leaf=lambda x: not isinstance(x, dict))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in flat}


def _names() -> list[str]:
    suites = (registry.dm_control_suite, registry.locomotion, registry.manipulation)
    return [name for suite in suites for name in suite.ALL_ENVS]  # with any that a user has added


extend.register_suite("playground", make, names=_names)
