"""Jumanji's environments, as `jumanji:NAME`."""

import contextlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree
from jumanji import wrappers

from jaxrl import extend
from jaxrl.core.errors import one_line
from jaxrl.envs.inner_rewards import InnerReward
from jaxrl.envs.masks import masked_choices
from jaxrl.extend import ConfigError, TimeStep
from jaxrl.suites.wrapping import swapped, without

__all__ = ["Jumanji"]

_MASK = "action_mask"
_REPLACED = (wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper)
_DOTS_PER_INCH = 40  # of figures that are ten inches wide


class Jumanji(extend.Env):
    """A Jumanji environment as an `extend.Env`, with dicts in place of its named tuples.

    Where one mask covers several parts of an action, they become one choice among all of their
    combinations, in the order of `np.unravel_index`. With `score_wrappers`, the logs have the
    reward of the outermost wrapper, and not of the task.
    """

    def __init__(self, env: jumanji.Environment, *, score_wrappers: bool = False) -> None:
        self.env, _ = without(_REPLACED, env, "_env")
        self._looks_inside = self.env is not self.env.unwrapped and not score_wrappers
        self.time_limit = int(getattr(self.env, "time_limit", 0))
        _, first = jax.eval_shape(self.env.reset, jax.random.PRNGKey(0))
        if first.reward.shape:
            raise ConfigError(
                f"{type(self.env.unwrapped).__name__} gives each of its agents a reward, but jaxrl "
                "learns from one; choose another task, or pass env=MultiToSingleWrapper(...) from "
                "jumanji.wrappers, which adds them up"
            )
        mask = getattr(first.observation, _MASK, None)
        self.action_space, self._joint = _action_space(self.env.action_spec, mask)
        self.observation_space = jax.tree.map(_space, jax.eval_shape(_plain, first.observation))

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, first = self.env.reset(jax.random.key_data(key))
        return state, TimeStep(_plain(first.observation))

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        action = jnp.stack(jnp.unravel_index(action, self._joint)) if self._joint else action
        action = action.astype(self.env.action_spec.dtype)
        inner = InnerReward(self.env.unwrapped, {"step": lambda x: (x[1].reward, x[1].last())})
        with inner.listening() if self._looks_inside else contextlib.nullcontext():
            new, after = self.env.step(jax.tree.map(lambda x: x, state), action)
        # Most tasks call their time limit a termination. The same step with no limit tells them
        # apart, and XLA works out only once what the two have in common.
        unlimited = after
        if self.time_limit:
            with swapped(self.env.unwrapped, "time_limit", self.time_limit + 1):
                _, unlimited = self.env.step(state, action)
        terminated = unlimited.last() & (unlimited.discount == 0)
        info = {name: x for name, x in (after.extras or {}).items() if jnp.shape(x) == ()}
        signals = (after.reward, False, terminated, after.last(), inner.unless(after.reward))
        return new, TimeStep(_plain(after.observation), *signals, info=info)

    def render(self, state: PyTree) -> np.ndarray:
        import matplotlib.pyplot as plt

        with warnings.catch_warnings(action="ignore"):  # that there is no screen to show it on
            picture = self.env.render(state)
        if picture is None:
            figure: Any = plt.gcf()
            figure.set_dpi(_DOTS_PER_INCH)
            figure.canvas.draw()
            picture = figure.canvas.buffer_rgba()
        return np.asarray(picture)


def _action_space(spec: Any, mask: Any) -> tuple[spaces.Space, tuple[int, ...]]:
    """The space, and the sizes of the parts that it joins, if it does."""
    if not jnp.issubdtype(spec.dtype, jnp.integer):
        low, high = (np.broadcast_to(x, spec.shape) for x in (spec.minimum, spec.maximum))
        return spaces.Box(low, high), ()
    sizes = np.broadcast_to(spec.maximum + 1, spec.shape)
    if sizes.ndim == 0:
        return spaces.Discrete(int(sizes)), ()
    if mask is None:
        return spaces.MultiDiscrete(sizes), ()
    return masked_choices(sizes, mask.shape)


def _plain(observation: Any) -> PyTree:
    if isinstance(observation, jax.Array | np.ndarray | int | float):
        return jnp.asarray(observation)
    fields = observation._asdict() if hasattr(observation, "_asdict") else dict(observation)
    return {name: jnp.ravel(x) if name == _MASK else _plain(x) for name, x in fields.items()}


def _space(x: Any) -> spaces.Space:
    if x.dtype == bool and x.shape:
        return spaces.MultiBinary(x.shape)
    return spaces.Box(-np.inf, np.inf, x.shape)


def make(env: Any, score_wrappers: bool = False, **options: Any) -> Jumanji:
    if not isinstance(env, str):
        if options:
            raise ConfigError(
                "env_options cannot reach an environment that is built; pass them to it"
            )
        return Jumanji(env, score_wrappers=score_wrappers)
    try:
        return Jumanji(jumanji.make(env, **options), score_wrappers=score_wrappers)
    except OSError as error:
        raise ConfigError(
            f"its levels could not be downloaded ({one_line(error)}); run this once with a network"
        ) from error


names = jumanji.registered_environments
