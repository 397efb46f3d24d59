"""Some Gymnasium environments, stepped in turn. Imports no JAX, since subprocesses use it.

Gymnasium's `SyncVectorEnv` merges every `info`, which fails if its form varies, and reads
observations only after all have stepped, when a shared buffer holds just the last.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxrl.core.errors import ConfigError, EnvError
from jaxrl.envs.containers import plain_keys

Arrays = list[np.ndarray]  # one for each array of a space, in JAX's order, with a row per env

RESET = "reset:"  # before the name of an entry in the options of `reset`

_SPACES = ("observation_space", "action_space")


class Group:
    """Nothing that it returns or passes on is shared with an environment or the caller."""

    def __init__(self, build: Callable[[], gymnasium.Env], count: int) -> None:
        self.envs: list[gymnasium.Env] = []
        try:
            with exits_as_error():
                self.envs.extend(build() for _ in range(count))
            if len({id(getattr(x, "zoo_env", x.unwrapped)) for x in self.envs}) < count:
                raise shared_instance()
        except BaseException:
            self.close()
            raise
        self._seen = leaves_of(self.envs[0].observation_space)
        self._action_space = self.envs[0].action_space
        self._done = leaves_of(self._action_space)
        self._spaces = _own_spaces(self.envs)
        self._paid = [listen(env) for env in self.envs]
        self._ranges: dict[str, tuple[float, float]] = {}
        self._reset_options: list[dict[str, Any]] = [{} for _ in self.envs]

    def move(self, options: dict[str, Any], ranges: dict[str, tuple[float, float]]) -> None:
        """Set attributes now, or the options of later resets. `ranges` are drawn at each reset."""
        self._ranges |= ranges
        for index in range(len(self.envs)):
            self._set(index, options)

    def reset(self, seeds: Sequence[int]) -> Arrays:
        batch, self._chances = self._blank(), [np.random.default_rng([x, 1]) for x in seeds]
        with exits_as_error():
            for index, seed in enumerate(seeds):
                # With the environment's own seed, a space would draw the same numbers as it does.
                others = np.random.SeedSequence(seed).generate_state(len(self._spaces[index]))
                for space, other in zip(self._spaces[index], others.tolist(), strict=True):
                    space.seed(other)
                write_row(batch, self._seen, index, self._restart(index, seed=seed))
        return batch

    def step(
        self, actions: Arrays, restarts: np.ndarray, logged: Sequence[str] = ()
    ) -> tuple[Arrays, np.ndarray]:
        """Observations, and rows of reward, terminated, truncated, score and what is `logged`.

        The score is the reward from under all wrappers, and what is logged is 0 until an end. The
        environments of `restarts` reset instead.
        """
        batch, signals = self._blank(), np.zeros((len(self.envs), 4 + len(logged)))
        actions = [as_member(space, x) for (_, space), x in zip(self._done, actions, strict=True)]
        with exits_as_error():
            for index, env in enumerate(self.envs):
                if restarts[index]:
                    observation = self._restart(index)
                else:
                    (paid := self._paid[index]).clear()
                    result = env.step(action_of(self._action_space, iter(actions), index))
                    observation, signals[index, :3] = result[0], _signals(result)
                    signals[index, 3] = sum(paid) if paid else signals[index, 0]
                    if logged and signals[index, 1:3].any():
                        signals[index, 4:] = [_logged(result[4], name) for name in logged]
                write_row(batch, self._seen, index, observation)
        return batch, signals

    def render(self) -> list[Any]:
        return [env.render() for env in self.envs]

    def close(self) -> None:
        for env in self.envs:
            env.close()
            if isinstance(vars(env.unwrapped).get("step"), _Noting):  # a cycle, which holds memory
                del vars(env.unwrapped)["step"]

    def _set(self, index: int, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if name.startswith(RESET):
                self._reset_options[index][name.removeprefix(RESET)] = value
            else:
                setattr(holder_of(self.envs[index], name), name, value)

    def _restart(self, index: int, **arguments: Any) -> Any:
        self._set(index, {n: self._chances[index].uniform(*x) for n, x in self._ranges.items()})
        if options := self._reset_options[index]:
            arguments["options"] = dict(options)
        return self.envs[index].reset(**arguments)[0]

    def _blank(self) -> Arrays:
        return [np.empty((len(self.envs), *space.shape), space.dtype) for _, space in self._seen]


def write_row(batch: Arrays, leaves: list[Any], index: int, observation: Any) -> None:
    for rows, (path, space) in zip(batch, leaves, strict=True):
        try:
            x = observation
            for key in path:
                x = x[key]
            x = np.asarray(x)
            rows[index] = x if x.shape == space.shape else _reshaped(x, space.shape)
        except (LookupError, TypeError, ValueError) as error:
            name = "".join(f"[{key!r}]" for key in path)
            raise ConfigError(
                f"env's observation{name} is not in its space {space} ({error!r}); make them agree"
            ) from error


@contextlib.contextmanager
def exits_as_error() -> Iterator[None]:
    """An unfinished run must not end as a success."""
    try:
        yield
    except SystemExit as leaving:
        raise EnvError(
            f"env called sys.exit({leaving.code!r}); have it end its episode, or raise an error"
        ) from leaving


def shared_instance() -> ConfigError:
    return ConfigError(
        "env returns the same instance each time, but each of num_envs needs its own; build the "
        "environment inside the function, as in lambda: gymnasium.make('CartPole-v1')"
    )


def layers(env: Any) -> list[Any]:
    """`env`, and all that it wraps."""
    is_wrapper = isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    return [env, *layers(env.env)] if is_wrapper else [env]


def holder_of(env: gymnasium.Env, name: str) -> gymnasium.Env:
    """The innermost layer that has this attribute."""
    return next(x for x in reversed(layers(env)) if hasattr(x, name))


class _Noting:
    """A `step` that notes its rewards. Unlike a closure, it is copied with its environment."""

    def __init__(self, step: Any, read: Callable[[Any], Any]) -> None:
        self._step, self._read = step, read
        self.paid: list[Any] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = self._step(*arguments, **options)
        # Where a reward has several parts, the wrapper that makes one of them defines the task.
        with contextlib.suppress(TypeError, ValueError):
            self.paid.append(self._read(result[1]))
        return result


def listen(env: Any, read: Callable[[Any], Any] | None = None) -> list[Any]:
    """A list that gains each reward of the environment under `env`'s wrappers, if it has any."""
    noting = _Noting(env.unwrapped.step, read or _number)
    if env.unwrapped is not env:
        vars(env.unwrapped)["step"] = noting
    return noting.paid


def _own_spaces(envs: list[gymnasium.Env]) -> list[list[spaces.Space]]:
    """Each environment's spaces. One that several share, as a class's is, is copied for each."""
    for name in _SPACES:
        if len({id(getattr(env.unwrapped, name, None)) for env in envs}) < len(envs):
            for inner in (env.unwrapped for env in envs):
                with contextlib.suppress(AttributeError):  # It may be a property.
                    setattr(inner, name, copy.deepcopy(getattr(inner, name)))
    found = ([getattr(x, name, None) for x in layers(env) for name in _SPACES] for env in envs)
    return [
        list({id(x): x for x in each if isinstance(x, spaces.Space)}.values()) for each in found
    ]


def leaves_of(space: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(path, space)]
    keys = plain_keys(space).values() if isinstance(space, spaces.Dict) else range(len(space))
    parts: Any = space.spaces
    return [leaf for key in keys for leaf in leaves_of(parts[key], (*path, key))]


def as_member(space: Any, actions: np.ndarray) -> np.ndarray:
    """A copy in the space's own type, whose bounds may be finer than a float32's."""
    is_wider = isinstance(space, spaces.Box) and actions.dtype != space.dtype
    actions = actions.astype(space.dtype)
    return actions.clip(space.low, space.high) if is_wider else actions


def action_of(space: Any, arrays: Iterator[Any], index: int | None = None) -> Any:
    """One environment's, or without an `index` the whole arrays, in the containers of `space`."""
    if isinstance(space, spaces.Dict):
        parts = {key: action_of(space[key], arrays, index) for key in plain_keys(space).values()}
        return {key: parts[key] for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(action_of(part, arrays, index) for part in space)
    if index is None:
        return next(arrays)
    return next(arrays)[index if isinstance(space, spaces.Discrete) else (index, ...)]


def _signals(result: Any) -> tuple[float, bool, bool]:
    try:
        _, reward, terminated, truncated, _ = result
        return _number(reward), bool(terminated), bool(truncated)
    except (TypeError, ValueError):
        raise ConfigError(
            f"env's step returned {result[1:4]!r} after its observation, but must return one "
            "number as the reward, then terminated, truncated and info; sum a reward of several "
            "parts"
        ) from None


def _number(reward: Any) -> float:
    return float(reward if isinstance(reward, float | int) else np.asarray(reward).item())


def number_in(info: Any, name: str) -> float | None:
    x = np.asarray(info.get(name), object)
    return float(x.item()) if x.size == 1 and isinstance(x.item(), Real | np.bool_) else None


def _logged(info: Any, name: str) -> float:
    if (number := number_in(info, name)) is None:
        raise ConfigError(
            f"log_info has {name!r}, but an episode ended without that number in its info; check "
            "the name, or have env give it on every episode's last step"
        )
    return number


def _reshaped(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Only axes of length 1 may come or go, since any other change would scramble it."""
    if x.squeeze().shape != tuple(n for n in shape if n != 1):
        raise ValueError(f"its shape is {x.shape}")
    return x.reshape(shape)
