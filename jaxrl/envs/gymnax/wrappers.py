"""Wrapped gymnax environments, with the observations, rewards and state that `step` gives.

gymnax resets within an episode's last step. It puts the final observation in `info`, where most
wrappers leave it as the innermost environment made it. So each step is also taken by a twin of
the wrappers, around an environment that never ends, and the twin's observation is the final one.
"""

import contextlib
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from jaxrl.core.config.options import OPTION, Spans
from jaxrl.core.errors import ConfigError, lost_statistics
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.envs.gymnax.adapter import GymnaxEnv, OneGymnax
from jaxrl.envs.gymnax.spaces import plain
from jaxrl.envs.inner_rewards import InnerReward
from jaxrl.ops.kernels.sparse import select

# `step` calls these on the innermost environment, never on a wrapper.
_INNER_METHODS = ("step_env", "reset_env", "get_obs", "observe", "is_truncated", "is_terminated")
_READERS = {
    "step": lambda x: (x[2], jnp.logical_or(x[3], x[4])),
    "step_env": lambda x: (x[2], x[3]),
}
_SPREADS = ("var", "variance", "std", "m2")  # one of which is beside a running `mean`


class _State(NamedTuple):
    wrapped: PyTree
    observation: PyTree  # as `step` gave it, which after an episode's end opens the next
    has_restarted: Bool[Array, ""]  # in the latest step


class WrappedEnv(GymnaxEnv):
    def step(
        self, state: PyTree, last: Array, action: Array, keys: PRNGKeyArray, drawn: PyTree = None
    ) -> tuple[PyTree, TimeStep]:
        """A wrapper's state lasts through the episodes that gymnax itself starts."""
        opens, no = last & state.has_restarted, jnp.zeros_like(last)
        stepped = super().step(state, last & ~opens, action, keys, drawn)
        blank = jax.tree.map(jnp.zeros_like, stepped[1])
        opened = blank._replace(observation=state.observation, first=~no, info=stepped[1].info)
        return select(opens, self._typed(state._replace(has_restarted=no), opened), stepped)

    def drawing(self, ranges: Spans) -> Self:
        for name in ranges:
            raise ConfigError(
                f"{OPTION}{name} is drawn for each episode, but a wrapped gymnax env starts its "
                "episodes itself; take its wrappers off, or give the option a schedule"
            )
        return self


class OneWrapped(OneGymnax):
    def __init__(self, env: Any, params: Any, reading: Reading) -> None:
        self._calls: set[str] = set()  # that tracing the twin has made on the innermost environment
        self._twin = self._endless(env)
        super().__init__(env, params, reading, self._core)

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, opened = super().reset(key)
        if _statistics_in(state) and not self.reading.allow_running_statistics:
            own = jax.eval_shape(lambda: self._core.reset(key, self.params)[1])
            if _statistics_in(state) > _statistics_in(own):
                settings = "normalize_observations or normalize_returns"
                raise lost_statistics(f"{type(self.env).__name__}, or one within it,", settings)
        return _State(state, opened.observation, jnp.array(False)), opened

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        arguments = (key, state.wrapped, action, self.params)
        inner = InnerReward(
            self._core, {n: x for n, x in _READERS.items() if hasattr(self._core, n)}
        )
        with contextlib.nullcontext() if self.reading.score_wrappers else inner.listening():
            shown, wrapped, reward, terminated, truncated, told = self.env.step(*arguments)
        final, _, _, *ends, info = self._twin.step(*arguments)
        # If the twin ends too, the end is a wrapper's, and the environment may still be mid-way.
        is_wrappers = jnp.logical_or(*ends).reshape(())
        if self._calls != {"step_env"}:
            final = select(is_wrappers, self._reported(info, shown), plain(final))
        timestep = self._timestep(final, reward, terminated, truncated, told)
        timestep = timestep._replace(
            observation=select(timestep.last, timestep.observation, plain(shown)),
            score=inner.unless(reward),
        )
        return _State(wrapped, plain(shown), timestep.last & ~is_wrappers), timestep

    def _reported(self, info: Any, shown: PyTree) -> PyTree:
        """Only `info` has the final observation of an episode that a wrapper itself restarts."""
        final, shown = plain(info.get("final_observation")), plain(shown)
        if jax.tree.map(jnp.shape, final) != jax.tree.map(jnp.shape, shown):
            raise ConfigError(
                f"env's {type(self.env).__name__} restarts episodes itself, or wraps something "
                "that does, but its info['final_observation'] is unlike its observations; have "
                "each wrapper change that entry as it changes them"
            )
        return final

    def _endless(self, env: Any) -> Any:
        twin = object.__new__(type(env))  # A wrapper's `__getattr__` sends `copy` round in circles.
        vars(twin).update(vars(env))
        self._core = env
        inner = [name for name, x in vars(env).items() if _is_env(x)]
        if isinstance(env, Environment) and (not inner or type(env).step is Environment.step):
            twin.step_env = lambda *x, **y: _unended(*self._call(env, "step_env", *x, **y))
            twin.is_truncated = lambda *_, **__: jnp.array(False)
            twin.reset = partial(self._call, env, "reset")
            return twin
        _refuse_unreachable(env)
        vars(twin).update({name: self._endless(getattr(env, name)) for name in inner})
        return twin

    def _call(self, env: Any, method: str, *arguments: Any, **options: Any) -> Any:
        self._calls.add(method)
        return getattr(env, method)(*arguments, **options)


def _is_env(x: Any) -> bool:
    return not isinstance(x, type) and all(hasattr(x, n) for n in ("step", "default_params"))


def _statistics_in(state: PyTree) -> int:
    """How many of a state's records hold both a mean and a spread."""
    paths = {
        jax.tree_util.keystr(path, simple=True, separator=".").lower()
        for path, _ in jax.tree.leaves_with_path(state)
    }
    starts = (path.removesuffix("mean") for path in paths if path.endswith("mean"))
    return sum(any(start + name in paths for name in _SPREADS) for start in starts)


def _unended(observation: Any, state: Any, reward: Any, _: Any, info: Any) -> tuple[Any, ...]:
    return observation, state, reward, jnp.array(False), info


def _refuse_unreachable(wrapper: Any) -> None:
    own = [name for name in _INNER_METHODS if hasattr(type(wrapper), name)]
    if own and not (hasattr(type(wrapper), "step") or hasattr(type(wrapper), "reset")):
        raise ConfigError(
            f"env's wrapper {type(wrapper).__name__} defines {own[0]}, which gymnax never calls on "
            "a wrapper; define step and reset instead, or subclass the environment"
        )
