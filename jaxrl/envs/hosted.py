"""Environments that run outside JAX: how to start them, and a running pool of them."""

import abc
import copy
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import ConfigError, DivergedError, unknown_info
from jaxrl.core.records import UNENDED, TimeStep
from jaxrl.core.spaces import Spec
from jaxrl.envs.blow_ups import is_finite, screened


class Pool(abc.ABC):
    """`count` environments that step together as `vector`. It never writes an array twice."""

    # The environments whose timesteps the next step repeats, ignoring their actions, if any may.
    waiting: Any = None
    is_on_device = False  # whether it takes and gives JAX's arrays

    def __init__(self, vector: Any, spec: Spec, count: int, logged: tuple[str, ...]) -> None:
        self.vector, self.spec, self._logged = vector, spec, logged
        self._seen, self._structure = jax.tree.flatten(spec.observation)
        self._shapes = [(count, *x.shape) for x in jax.tree.leaves(spec.action_parts)]
        self._restarts: Any = np.ones(count, bool)

    def reset(self) -> TimeStep:
        self._restarts, no = np.ones_like(self._restarts), np.zeros_like(self._restarts)
        observation, info = self._reset()
        return self._timestep(observation, no, no, no, info)

    def step(self, action: Any) -> TimeStep:
        """Step each environment, or reset it where its previous timestep was the `last`."""
        actions = jax.tree.leaves(action)
        # envpool aborts the process on a wrong length.
        if (shapes := [x.shape for x in actions]) != self._shapes:
            raise ValueError(f"actions have shapes {shapes}, but must have {self._shapes}")
        now = self._timestep(*self._step(actions))
        if is_finite((now.observation, now.reward, now.score)):
            return now
        if ((now := screened(now, None, np)).reward == UNENDED).any():
            raise DivergedError(0, DivergedError.UNENDED)
        return now

    def move(self, options: Mapping[str, Any]) -> None:  # noqa: B027
        """Take other values of the options that its environment's `check_option` has passed."""

    def interrupt(self, which: np.ndarray) -> None:
        """Have the next step reset these environments too."""
        self._restarts = self._restarts | which

    def close(self) -> None:
        vector, self.vector = self.vector, None  # envpool's threads end with its last reference.
        vector.close()

    @abc.abstractmethod
    def reseed(self, seeds: list[int]) -> None:
        """Have the next reset start from these seeds, as a new pool would."""

    @abc.abstractmethod
    def _reset(self) -> tuple[list[np.ndarray], Any]:
        """The observation's arrays, and an `info`."""

    @abc.abstractmethod
    def _step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:
        """The arguments of `_timestep`. The environments of `_restarts` are reset."""

    def _timestep(
        self, arrays: list[np.ndarray], reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        first, self._restarts = self._restarts, terminated | truncated
        xp: Any = jnp if self.is_on_device else np
        typed = [xp.asarray(x, space.dtype) for space, x in zip(self._seen, arrays, strict=True)]
        observation = jax.tree.unflatten(self._structure, typed)
        reward = np.float32(reward)
        timestep = TimeStep(observation, reward, first, terminated, truncated & ~terminated)
        if not self._logged:
            return timestep
        columns = [np.ravel(info[name]) for name in self._logged]
        return timestep._replace(info=np.stack(columns, -1, dtype=np.float32))


class HostEnv(abc.ABC):
    """How to start environments that run outside JAX. It holds none itself."""

    spec: Spec
    may_blow_up = True
    may_wait = False  # as `Pool.waiting` says
    only_count = 0  # of the environments in a pool, if it cannot be chosen
    bytes_per_env: int = 0
    time_limit: int = 0  # if known
    frame_stack: int = 1  # as in `Context`
    logged: tuple[str, ...] = ()  # the names along the last axis of a timestep's `info`
    render_mode: str | None = None  # for the environments that `open` starts
    renders_what_it_shows = False  # whether a rendering covers just what an image observation does

    def check_count(self, count: int) -> None:  # noqa: B027
        """Refuse, if one host cannot run this many."""

    def logging(self, names: tuple[str, ...]) -> Self:
        known = self.info_numbers()
        for name in names:
            if known is not None and name not in known:
                raise unknown_info(name, known)
        env = copy.copy(self)
        env.logged = (*self.logged, *names)
        return env

    def info_numbers(self) -> list[str] | None:
        """The names of the single numbers in a last step's `info`, if those can be found out."""
        return []

    @abc.abstractmethod
    def open(self, seeds: list[int]) -> Pool:
        """Start one environment per seed."""


def refuse_tracing(name: str, *arguments: Any) -> None:
    # Within a jit, even a new array is traced. That shows one whose arguments are all concrete.
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((arguments, jnp.asarray(0)))):
        raise ConfigError(
            f"{name} cannot be traced by jit, vmap or pmap on this env: envpool and Gymnasium "
            "step in Python, outside any JAX program; call it directly, in a loop over seeds or "
            "settings, or use a gymnax environment"
        )
