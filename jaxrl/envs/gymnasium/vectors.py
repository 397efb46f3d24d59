"""Simulators that are batched already, as a Gymnasium `VectorEnv`, on the host or on a device.

jaxrl shows an episode's final observation and the next one's first on rows of their own. Unless a
simulator resets on the next step too, it gives both at once. The ended environments then take one
more row, and the others wait, without a step of the simulator.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxrl.core.errors import ConfigError, unknown_info
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.envs.gymnasium.adapter import built
from jaxrl.envs.gymnasium.group import action_of, as_member, exits_as_error, leaves_of, listen
from jaxrl.envs.gymnasium.spaces import spec_of
from jaxrl.envs.hosted import HostEnv, Pool


class Vectors(HostEnv):
    """`build` makes one, such as `sample`. If it `is_sized`, it takes `num_envs`."""

    def __init__(
        self, build: partial[Any], sample: VectorEnv, is_sized: bool, reading: Reading
    ) -> None:
        spaces = (sample.single_observation_space, sample.single_action_space)
        self._build, self.spec = build, spec_of(*spaces, reading.plain_spaces)
        self.only_count = 0 if is_sized else sample.num_envs
        self.may_wait = _mode_of(sample) != AutoresetMode.NEXT_STEP
        self._scores_wrappers = reading.score_wrappers
        self._spare = [sample]  # A simulator may take minutes to start.
        weakref.finalize(self, _close, self._spare)

    def check_count(self, count: int) -> None:
        if self.only_count not in (0, count):
            raise ConfigError(
                f"env builds {self.only_count} environments, but {count} must step together; set "
                f"num_envs = {self.only_count}, or give the function an argument num_envs"
            )

    def info_numbers(self) -> None:
        return None

    def open(self, seeds: list[int]) -> Pool:
        self.check_count(len(seeds))
        if not (self._spare and self._spare[0].num_envs == len(seeds)):
            _close(self._spare)
            size = {} if self.only_count else {"num_envs": len(seeds)}
            self._spare.append(built(partial(self._build, **size)))
        if (vector := self._spare.pop()).num_envs != len(seeds):
            vector.close()
            raise ConfigError(
                f"env built {vector.num_envs} environments for num_envs = {len(seeds)}; have the "
                "function pass that argument on"
            )
        return _Pool(vector, self, seeds)


class _Pool(Pool):
    def __init__(self, vector: VectorEnv, env: Vectors, seeds: list[int]) -> None:
        super().__init__(vector, env.spec, len(seeds), env.logged)
        self._mode, self._seed, self._may_wait = _mode_of(vector), seeds[0], env.may_wait
        self._paid = [] if env._scores_wrappers else listen(vector, _on_host)
        self._paths = [path for path, _ in leaves_of(vector.single_observation_space)]
        self._done = [space for _, space in leaves_of(vector.single_action_space)]

    @property
    def waiting(self) -> np.ndarray | None:
        if self._mode == AutoresetMode.NEXT_STEP:
            return None
        return ~self._restarts & (self._may_wait and self._restarts.any())

    def reseed(self, seeds: list[int]) -> None:
        """Whole episodes follow, and nothing after an end is used."""
        self._seed, self._may_wait = seeds[0], False

    def reset(self) -> TimeStep:
        self._now = super().reset()
        return self._now

    def step(self, action: Any) -> TimeStep:
        if self._mode != AutoresetMode.NEXT_STEP and (restarts := self._restarts).any():
            self._restart(restarts & ~self._has_restarted)
            no = np.zeros_like(restarts)
            opened = self._timestep(self._shown, no, no, no, self._no_info)
            if self._may_wait:
                self._now = jax.tree.map(partial(_where, restarts), opened, self._now)
                return self._now
        self._now = super().step(action)
        return self._now

    def _reset(self) -> tuple[list[Any], Any]:
        with exits_as_error():
            self._shown = self._arrays(observation := self.vector.reset(seed=self._seed)[0])
        self._send = _sender(_at(observation, self._paths[0]))
        self.is_on_device = isinstance(self._shown[0], jax.Array)
        self._has_restarted, self._scores = np.zeros((2, len(self._restarts)), bool)
        self._no_info = dict.fromkeys(self._logged, self._scores)
        return self._shown, self._no_info

    def _step(self, actions: list[Any]) -> tuple[Any, ...]:
        sent = map(self._send, self._done, actions)
        self._paid.clear()
        with exits_as_error():
            result = self.vector.step(action_of(self.vector.single_action_space, sent))
        self._shown, info = self._arrays(result[0]), result[4]
        signals = [_on_host(x).reshape(-1) for x in result[1:4]]
        signals.append(np.ravel(sum(self._paid or signals[:1])))
        if {len(x) for x in signals} != {len(self._restarts)}:
            raise ConfigError(
                f"env's step gave {[len(x) for x in signals[:3]]} rewards, terminations and "
                f"truncations, but must give {len(self._restarts)} of each"
            )
        self._restart(self._restarts & ~self._has_restarted)
        reward, terminated, truncated, self._scores = (
            np.where(self._restarts, 0, x) for x in signals
        )
        terminated, truncated = terminated != 0, truncated != 0
        arrays, ends = self._shown, terminated | truncated
        self._has_restarted = ends & (self._mode != AutoresetMode.DISABLED)
        if self._mode == AutoresetMode.SAME_STEP and ends.any():
            arrays, info = self._finals(info, ends, truncated), info.get("final_info", info)
        for name in (x for x in self._logged if ends.any() and x not in info):
            raise unknown_info(name, (x for x in info if not x.startswith("_")))
        numbers = {name: _on_host(info[name]) for name in self._logged if ends.any()}
        return arrays, reward, terminated, truncated, self._no_info | numbers

    def _timestep(self, arrays: Any, reward: Any, *others: Any) -> TimeStep:
        timestep = super()._timestep(arrays, reward, *others)
        return timestep._replace(score=np.float32(np.where(timestep.first, 0, self._scores)))  # type: ignore[arg-type]

    def _restart(self, which: np.ndarray) -> None:
        if which.any():
            with exits_as_error():
                new = self._arrays(self.vector.reset(options={"reset_mask": which.copy()})[0])
            self._shown = list(map(partial(_where, which), new, self._shown))

    def _finals(self, info: Any, ends: np.ndarray, truncated: np.ndarray) -> list[Any]:
        """What is shown, with the final observations of the episodes that have ended."""
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:
            if truncated.any():
                raise ConfigError(
                    "env met a time limit and reset in the same step, but its info has no "
                    "'final_obs' to bootstrap from; have it give that"
                )
            return self._shown
        if getattr(final, "dtype", None) != np.dtype(object):
            return list(map(partial(_where, ends), self._arrays(final), self._shown))
        rows = np.flatnonzero(ends)
        arrays = []
        for x, path in zip(self._shown, self._paths, strict=True):
            new = [_taken(_at(final[row], path)) for row in rows]
            if isinstance(x, jax.Array):
                x = x.at[rows].set(jnp.stack(new).reshape(-1, *x.shape[1:]))
            else:
                (x := x.copy())[rows] = np.reshape(new, (-1, *x.shape[1:]))
            arrays.append(x)
        return arrays

    def _arrays(self, observation: Any) -> list[Any]:
        arrays = [_taken(_at(observation, path)) for path in self._paths]
        wanted = [(len(self._restarts), *space.shape) for space in self._seen]
        if (shapes := [x.shape for x in arrays]) != wanted:
            raise ConfigError(
                f"env's observations have shapes {shapes}, but single_observation_space makes them "
                f"{wanted}; make them agree"
            )
        return arrays


def _mode_of(vector: VectorEnv) -> AutoresetMode:
    try:
        return AutoresetMode(vector.metadata["autoreset_mode"])
    except (KeyError, ValueError):
        raise ConfigError(
            f"env's {type(vector).__name__} does not say when it resets; set its "
            "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode"
        ) from None


def _close(vectors: list[VectorEnv]) -> None:
    while vectors:
        vectors.pop().close()


def _at(observation: Any, path: tuple[Any, ...]) -> Any:
    return _at(observation[path[0]], path[1:]) if path else observation


def _is_foreign(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)


def _taken(x: Any) -> Any:
    """A copy on the same device, since a simulator writes over its arrays."""
    return jnp.array(jnp.from_dlpack(x)) if _is_foreign(x) else np.array(x)


def _on_host(x: Any) -> np.ndarray:
    return np.array(jnp.from_dlpack(x) if _is_foreign(x) else x)


def _where(rows: np.ndarray, chosen: Any, other: Any) -> Any:
    where = jnp.where if isinstance(other, jax.Array) else np.where
    return where(rows.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)


def _sender(like: Any) -> Callable[[Any, Any], Any]:
    """From a space and its actions, to an array of the library that `like` is from."""
    if not _is_foreign(like):
        return as_member
    library = sys.modules[type(like).__module__.partition(".")[0]]
    convert = getattr(library, "from_dlpack", lambda x: x)
    return lambda _, actions: convert(jnp.array(actions))
