"""What Brax and MuJoCo Playground share, since they have one interface."""

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl import extend
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import one_line
from jaxrl.envs.inner_rewards import InnerReward
from jaxrl.extend import ConfigError, TimeStep
from jaxrl.suites.placement import check_local
from jaxrl.suites.wrapping import swapped

# From a model and a batch of keys: the model with a batch in some arrays, and their axes.
Randomizer = Callable[[Any, Array], tuple[Any, Any]]

OPTIONS = (
    *("episode_length", "action_repeat", "reward_scale", "randomizer"),
    *("bootstrap_on_timeout", "score_wrappers"),
)

_PRIVILEGED = "privileged_state"
# Entries of `info` that the suites' wrappers keep, and that jaxrl does not.
_NOT_KEPT = ("episode_metrics", "first_obs", "first_pipeline_state")


class State(NamedTuple):
    arrays: dict[str, Array]  # of the suite's own state, by path
    model: dict[str, Array]  # those that were drawn for this episode
    terms: dict[str, Array]  # the suite's metrics, summed over the episode
    steps: Array


class Physics(extend.Env):
    """A simulated body, with actions between -1 and 1.

    `episode_length` counts the suite's steps, and each action lasts for `action_repeat` of those.
    The learner sees rewards times `reward_scale`, and the logs do not. With a `randomizer`, each
    episode has a model of its own. With `bootstrap_on_timeout`, an end at which the task sets
    `info["time_out"]` is a time limit. With `score_wrappers`, the logs have the reward of the
    outermost wrapper, and not of the task.
    """

    has_costly_reset = True
    _suite: str  # its prefix
    _model_name: str  # the attribute of the innermost environment
    _had_counter = False  # whether it came in the suite's wrapper that counts steps

    def __init__(
        self,
        env: Any,
        *,
        episode_length: int = 1000,
        action_repeat: int = 1,
        reward_scale: float = 1.0,
        randomizer: Randomizer | None = None,
        bootstrap_on_timeout: bool = False,
        score_wrappers: bool = False,
    ) -> None:
        count = {"kind": int, "at_least": 1, "at_most": 2**30}
        self._length = checked("episode_length", episode_length, **count)  # type: ignore[arg-type]
        self._repeat = checked("action_repeat", action_repeat, **count)  # type: ignore[arg-type]
        self._scale = checked("reward_scale", reward_scale, float, above=0)
        self._reads_time_out = checked("bootstrap_on_timeout", bootstrap_on_timeout, bool)
        self._scores_wrappers = checked("score_wrappers", score_wrappers, bool)
        check_local(env.unwrapped, self._suite)
        self.env, self._randomizer = env, randomizer
        self.time_limit = -(-self._length // self._repeat)
        self._trace()
        seen = jax.tree.map(lambda x: spaces.Box(-np.inf, np.inf, x.shape, x.dtype), self._like.obs)
        self.observation_space, self.action_space = seen, spaces.Box(-1, 1, (env.action_size,))
        if isinstance(seen, Mapping) and _PRIVILEGED in seen and len(seen) > 1:
            self.privileged = (_PRIVILEGED,)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        own, model = self._start(key)
        terms = {name: jnp.zeros((), jnp.float32) for name in _terms(own)}
        return State(self._packed(own), model, terms, jnp.zeros((), jnp.int32)), TimeStep(own.obs)

    def step(self, state: State, action: Array, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        def again(_: Array, loop: tuple[State, Any]) -> tuple[State, TimeStep]:
            state, after = self._advance(loop[0], action)
            sums = {"reward": loop[1].reward + after.reward, "score": loop[1].score + after.score}
            new = (state, after._replace(**sums))
            return jax.tree.map(lambda x, y: jnp.where(loop[1].last, x, y), loop, new)

        if self._repeat == 1:
            state, after = self._advance(state, action)
        else:
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._advance, state, action)[1])
            state, after = jax.lax.fori_loop(0, self._repeat, again, (state, nothing))
        return state, after._replace(reward=self._scale * after.reward, info=state.terms)

    def render(self, state: State) -> np.ndarray:
        try:
            return self._picture(self._unpacked(state.arrays))
        except Exception as error:
            raise ConfigError(
                f"env cannot be rendered ({one_line(error)}); MuJoCo draws with OpenGL, so on a "
                "machine with no screen set MUJOCO_GL=egl"
            ) from error

    @abc.abstractmethod
    def _picture(self, own: Any) -> np.ndarray: ...

    def _shared(self, path: str) -> Any:
        """The value of an array that a whole batch has only one of, and otherwise None."""
        return None

    def _adjusted(self) -> contextlib.AbstractContextManager[Any]:
        """What the task is traced within."""
        return contextlib.nullcontext()

    def _trace(self) -> None:
        """A simulator takes seconds to trace, so each of these is traced once."""
        for name in ("_start", "_advance"):
            method = functools.partial(getattr(type(self), name), self)
            setattr(self, name, jax.jit(method, inline=True))
        self._like = jax.eval_shape(self._start, jax.random.key(0))[0]

    def _start(self, key: PRNGKeyArray) -> tuple[Any, dict[str, Array]]:
        drawn = {}
        if self._randomizer is not None:
            keys = jax.random.key_data(extend.sibling_key(key))[None]
            models, axes = self._randomizer(getattr(self.env.unwrapped, self._model_name), keys)
            arrays = _by_path(models)
            drawn = {path: arrays[path].squeeze(axis) for path, axis in _by_path(axes).items()}
        return self._with_model(drawn, self.env.reset, jax.random.key_data(key)), drawn

    def _advance(self, state: State, action: Array) -> tuple[State, TimeStep]:
        own = self._counted(self._unpacked(state.arrays), state.steps)
        own, score = self._with_model(state.model, self._scored_step, own, action)
        terms, steps = jax.tree.map(jnp.add, state.terms, _terms(own)), state.steps + 1
        is_done, is_late = jnp.asarray(own.done, bool), self._timed_out(own)
        ends = (is_done & ~is_late, (is_done & is_late) | (steps >= self._length))
        timestep = TimeStep(own.obs, jnp.float32(own.reward), False, *ends, jnp.float32(score))
        return State(self._packed(own), state.model, terms, steps), timestep

    def _counted(self, own: Any, steps: Array) -> Any:
        """With what Brax's `EpisodeWrapper` would keep in `info`, which a task may read.

        A task that came without that wrapper keeps any entry of those names that is its own.
        """
        zero = jnp.zeros((), jnp.float32)
        before_action = jnp.float32(steps - steps % self._repeat)
        kept = {"steps": before_action, "truncation": zero, "episode_done": zero}
        return own.replace(info=own.info | kept if self._had_counter else kept | own.info)

    def _scored_step(self, own: Any, action: Array) -> tuple[Any, Any]:
        """The suite's next state, and the reward to report."""
        inner = InnerReward(self.env.unwrapped, {"step": lambda x: (x.reward, x.done)})
        is_wrapped = self.env is not self.env.unwrapped and not self._scores_wrappers
        try:
            with inner.listening() if is_wrapped else contextlib.nullcontext():
                own = self.env.step(own, action)
        except KeyError as error:
            if error.args and error.args[0] in _NOT_KEPT:
                raise ConfigError(
                    f"it reads info[{error}], which only the suite's own wrappers keep, and jaxrl "
                    "replaces those; have its reset and step keep that entry"
                ) from error
            raise
        score = inner.unless(own.reward)
        return own, own.reward if score is None else score

    def _timed_out(self, own: Any) -> Array:
        if self._reads_time_out and "time_out" not in own.info:
            raise ConfigError(
                "bootstrap_on_timeout is true, but the task sets no info['time_out']; leave it out"
            )
        return jnp.asarray(self._reads_time_out and own.info["time_out"], bool)

    def _with_model(self, drawn: dict[str, Array], function: Any, *arguments: Any) -> Any:
        with self._adjusted(), contextlib.ExitStack() as stack:
            if drawn:
                model = getattr(self.env.unwrapped, self._model_name)
                model = jax.tree.map_with_path(lambda path, x: drawn.get(_name(path), x), model)
                stack.enter_context(swapped(self.env.unwrapped, self._model_name, model))
            return function(*arguments)

    def _packed(self, own: Any) -> dict[str, Array]:
        """The arrays that belong to one environment, in the types that a reset gives them."""
        arrays, likes = _by_path(own), _by_path(self._like).items()
        kept = ((path, x) for path, x in likes if x.size and self._shared(path) is None)
        return {path: jnp.asarray(arrays[path], like.dtype) for path, like in kept}

    def _unpacked(self, arrays: dict[str, Array]) -> Any:
        def find(path: Any, like: Any) -> Array:
            if (name := _name(path)) in arrays:
                return arrays[name]
            return jnp.full(like.shape, self._shared(name) if like.size else 0, like.dtype)

        return jax.tree.map_with_path(find, self._like)


def _terms(own: Any) -> dict[str, Array]:
    return {name: jnp.float32(x) for name, x in own.metrics.items() if jnp.ndim(x) == 0}


def _by_path(tree: PyTree) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
