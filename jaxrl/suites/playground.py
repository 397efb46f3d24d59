"""MuJoCo Playground's environments, as `playground:NAME`."""

import contextlib
import copy
import functools
import io
import math
import subprocess
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from brax.envs.wrappers import training
from jaxtyping import Array, PRNGKeyArray
from mujoco import mjx
from mujoco.mjx.warp.types import DATA_NON_VMAP
from mujoco_playground import MjxEnv, registry, wrapper
from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import one_line, unknown
from jaxrl.extend import ConfigError, TimeStep
from jaxrl.ops.kernels.sizes import can_run_warp
from jaxrl.suites.contacts import by_worlds, room_for
from jaxrl.suites.physics import OPTIONS, Physics, State
from jaxrl.suites.wrapping import swapped, without

__all__ = ["Playground"]

_OURS = (*OPTIONS, "clock_length", "contacts_per_world")
_REPLACED = (wrapper.BraxAutoResetWrapper, training.EpisodeWrapper, training.VmapWrapper)
_SETTINGS_OF = {
    registry.dm_control_suite: dm_control_suite_params,
    registry.locomotion: locomotion_params,
    registry.manipulation: manipulation_params,
}


class Playground(Physics):
    """A Playground environment as an `extend.Env`, with the length and repeat of its config.

    A task with a clock of its own finds `clock_length` as its config's `episode_length`, which is
    the time limit unless you give it. On Warp there is room for `contacts_per_world` in each of the
    worlds that step together, or for the task's `naconmax` in all, whichever is more.
    """

    _suite, _model_name = "playground", "_mjx_model"

    def __init__(
        self,
        env: MjxEnv,
        *,
        clock_length: int | None = None,
        contacts_per_world: float | None = None,
        **options: Any,
    ) -> None:
        env, removed = without(_REPLACED, env, "env")
        config = env.unwrapped._config
        if config.get("vision"):
            raise ConfigError("vision renders a whole batch at once; set vision = false")
        limits = next((x for x in removed if isinstance(x, training.EpisodeWrapper)), config)
        names = [name for name in ("episode_length", "action_repeat") if hasattr(limits, name)]
        self._had_counter, self._contacts = limits is not config, 0
        if clock_length is not None:
            clock_length = checked("clock_length", clock_length, int, at_least=1)
        self._clock_length = clock_length
        super().__init__(env, **{name: getattr(limits, name) for name in names} | options)
        if contacts_per_world is None:
            is_needed = self._warp_data and self._room
            contacts_per_world = self._warp_data.naconmax if is_needed else 0
        per_world = checked("contacts_per_world", contacts_per_world, float, at_least=0)
        self._per_world = per_world if self._warp_data else 0
        self._enlarged: dict[int, Playground] = {}

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        return self._with_room(Physics.reset, key)

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        return self._with_room(Physics.step, state, action, key)

    @property
    def _room(self) -> int:
        return self._like.data._impl.naconmax

    def _with_room(self, method: Any, *arguments: Any) -> Any:
        if not self._per_world:
            return method(self, *arguments)
        return by_worlds(lambda count: functools.partial(method, self._for(count)))(*arguments)

    def _for(self, worlds: int) -> "Playground":
        """This environment, with room for the contacts of so many worlds."""
        contacts = math.ceil(self._per_world * worlds)
        if contacts <= self._room:
            return self
        if contacts not in self._enlarged:
            larger = copy.copy(self)
            larger._contacts = contacts
            larger._trace()
            if larger._room < contacts:
                raise ConfigError(
                    f"env has room for {self._room:,} contacts on Warp, and {worlds:,} worlds need "
                    f"{contacts:,}; call mjx.make_data in its reset, where jaxrl can enlarge that, "
                    "or raise its naconmax, or lower env_options.contacts_per_world"
                )
            self._enlarged[contacts] = larger
        return self._enlarged[contacts]

    @contextlib.contextmanager
    def _adjusted(self) -> Iterator[None]:
        """The task's `action_repeat` stays, since its clock adds that on every one of its steps."""
        task, length = self.env.unwrapped, self._clock_length or self._length
        with contextlib.ExitStack() as stack:
            if task._config.get("episode_length", length) != length:
                config = type(task._config)(dict(task._config) | {"episode_length": length})
                stack.enter_context(swapped(task, "_config", config))
            if self._contacts:
                stack.enter_context(room_for(self._contacts))
            yield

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
        """As Warp makes it for one world, with its own estimate of that world's contacts."""
        if getattr(self.env.mjx_model, "impl", None) != mjx.Impl.WARP:
            return None
        with jax.core.eval_context():
            return mjx.make_data(self.env.mj_model, impl="warp", njmax=1)._impl


def make(
    env: Any, randomize: bool = False, score_wrappers: bool = False, **options: Any
) -> Playground:
    options["score_wrappers"] = score_wrappers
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
    task = _load(env, theirs, None if "clock_length" in options else options.get("episode_length"))
    options.setdefault("contacts_per_world", _contacts_per_world(env))
    return Playground(task, **options)


def _contacts_per_world(name: str) -> float | None:
    """One of Playground's own tasks is sized for the environments of Playground's own PPO."""
    for suite, settings in _SETTINGS_OF.items():
        config = suite.get_default_config(name) if name in suite.ALL_ENVS else {}
        if "naconmax" in config and suite._cfgs[name].__module__.startswith("mujoco_playground."):
            with contextlib.suppress(ValueError, AttributeError):  # It has no PPO for some.
                return config["naconmax"] / settings.brax_ppo_config(name).num_envs
    return None


def _load(name: str, overrides: dict[str, Any], length: Any) -> MjxEnv:
    config = registry.get_default_config(name)
    for key in overrides:
        if key.partition(".")[0] not in config:
            raise unknown("env_options entry", key, [*_OURS, "randomize", *config])
    # The default is the same on every device, so a run's config says which physics it had.
    impl = checked("env_options.impl", overrides.get("impl", "jax"), str, choices=("jax", "warp"))
    if impl == "warp" and not can_run_warp():
        raise ConfigError(
            "env_options.impl is 'warp', which runs on NVIDIA's GPUs and on CPUs only; leave it "
            "out, or set JAX_PLATFORMS=cpu"
        )
    config.update(impl=impl)
    if length is not None and "episode_length" in config:  # Its constructor may read that.
        config.episode_length = checked("episode_length", length, int, at_least=1)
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


def names() -> list[str]:
    """With any that a user has added."""
    return [name for suite in _SETTINGS_OF for name in suite.ALL_ENVS]
