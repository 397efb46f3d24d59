"""Checking one recorded episode, and turning it into the rows of a buffer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import ConfigError, brief
from jaxrl.core.spaces import Box, Discrete, MultiDiscrete, Nested, Spec, arranged, narrowed
from jaxrl.envs.containers import plain_keys
from jaxrl.feeds.buffer import Rows

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")

_SLACK = 1e-5  # of a bound's size, for rounding


def fields_of(episode: Any) -> list[Any]:
    """Of a dict, or of one of Minari's episodes."""
    found = episode if isinstance(episode, Mapping) else getattr(episode, "__dict__", {})
    if missing := [name for name in FIELDS if name not in found]:
        raise ConfigError(f"it is {brief(episode)}, and lacks {missing}; give it all of {FIELDS}")
    return [found[name] for name in FIELDS]


def rows_of(episode: Any, spec: Spec) -> Rows:
    seen, taken, *signals = fields_of(episode)
    rewards, terminations, truncations = map(_numbers, FIELDS[2:], signals)
    if rewards.ndim != 1 or not (steps := len(rewards)):
        raise ConfigError(f"its rewards have shape {rewards.shape}; give one for each step")
    for name, x in zip(FIELDS[3:], (terminations, truncations), strict=True):
        if x.shape != rewards.shape:
            raise ConfigError(f"it has {steps} rewards, but {name} of shape {x.shape}; even them")
        if x[:-1].any():
            raise ConfigError(
                f"its {name} are true at step {np.flatnonzero(x)[0]} of {steps}, counting from 0, "
                "but only its last step can end it; split it there, or move the flag to that step"
            )
    seen = _each(spec.observation, seen, "observations", steps + 1, _observations)
    parts = jax.tree.leaves(_each(spec.action_parts, taken, "actions", steps, _actions))
    if isinstance(spec.action, Nested):  # Choices come first.
        parts = sorted((x.reshape(steps, -1) for x in parts), key=lambda x: x.dtype.kind == "f")
        parts = [np.concatenate(parts, 1, dtype=parts[-1].dtype)]
    each = (parts[0], rewards.astype(np.float32), terminations != 0)
    action, reward, terminated = (np.concatenate([x, np.zeros_like(x[:1])]) for x in each)
    return Rows(seen, action, reward, np.arange(steps + 1) == 0, terminated)  # type: ignore[arg-type]


def spec_from(episodes: Iterable[Any]) -> Spec:
    """The spaces that episodes seem to have. Their actions reach the bounds."""
    low = high = None
    for episode in episodes:
        seen, taken = map(_arrays, FIELDS, fields_of(episode)[:2])
        least, most = (jax.tree.map(lambda x, f=f: f(x, 0), taken) for f in (np.min, np.max))
        low = least if low is None else jax.tree.map(np.minimum, low, least)
        high = most if high is None else jax.tree.map(np.maximum, high, most)
    boxes = jax.tree.map(lambda x: Box.of_observations(x.shape[1:], x.dtype, 255, False), seen)
    return Spec(boxes, Nested.of(jax.tree.map(_action_space, low, high)))


def _action_space(low: np.ndarray, high: np.ndarray) -> Any:
    if low.dtype.kind == "f":
        return Box.of_actions(low.shape, low.dtype, low, high, False)
    start = np.minimum(low, 0).astype(int)
    if low.ndim:
        return MultiDiscrete.of(high - start + 1, low.dtype, start)
    return Discrete(int(high - start + 1), int(start), narrowed(low.dtype))


def _arrays(name: str, tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {new: _arrays(name, tree[key]) for new, key in plain_keys(tree).items()}
    return tuple(_arrays(name, x) for x in tree) if type(tree) is tuple else _numbers(name, tree)


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        x = np.asarray(values)
    except ValueError:
        x = np.array(None)
    if x.dtype.kind not in "biuf" or not x.size:
        raise ConfigError(
            f"its {name} are no array of numbers; stack the steps along a first axis, for each "
            "entry of a dict"
        )
    with np.errstate(over="ignore"):
        bad: Any = np.argwhere(~np.isfinite(np.float32(x))) if x.dtype.kind == "f" else ()
    if len(bad):
        raise ConfigError(
            f"its {name} have {x[*bad[0]]} at step {bad[0][0]}; correct that, or leave it out"
        )
    return x


def _each(spaces: Any, given: Any, name: str, count: int, convert: Callable[..., Any]) -> Any:
    def one(space: Any, values: Any) -> np.ndarray:
        x = _numbers(name, values)
        if x.ndim and name == FIELDS[0] and len(x) == count - 1:
            raise ConfigError(
                f"it has {len(x)} observations for as many steps, and so lacks the final one; add "
                "that, or leave out the last step"
            )
        if x.shape[:1] != (count,):
            raise ConfigError(f"its {name} have shape {x.shape}, but its rewards need {count} rows")
        if x[0].squeeze().shape != tuple(n for n in space.shape if n != 1):
            raise ConfigError(
                f"its {name} have shape {x.shape[1:]}, but their space has {space.shape}; use the "
                "env and env_options that it was recorded on"
            )
        return convert(space, _within(space, x.reshape(count, -1), name))

    return jax.tree.map(one, spaces, arranged(spaces, given, f"its {name}"))


def _within(space: Any, x: np.ndarray, name: str) -> np.ndarray:
    if isinstance(space, Box) and space.low:
        low, high = np.array([space.low, space.high])
        is_bad = (x < low - _SLACK * abs(low)) | (x > high + _SLACK * abs(high))
    elif isinstance(space, Discrete | MultiDiscrete):
        low = np.array(getattr(space, "starts", 0) or getattr(space, "start", 0))
        high = low + getattr(space, "sizes", space.size) - 1
        is_bad = (x < low) | (x > high) | (x != np.round(x))
    else:
        return x
    for step, entry in np.argwhere(is_bad)[:1]:
        low, high = (np.broadcast_to(end, x.shape[1:])[entry] for end in (low, high))
        raise ConfigError(
            f"its {name} have {x[step, entry]} at step {step}, outside their space, which is from "
            f"{low} to {high}; correct them, or use the env that it was recorded on"
        )
    return x


def _observations(space: Any, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f" and np.dtype(space.dtype).kind != "f" and (x != np.round(x)).any():
        raise ConfigError(
            f"its observations have fractions, but their space is of {space.dtype}; store them as "
            "the env gives them"
        )
    return x.astype(space.dtype) if space.shape else x[:, 0].astype(space.dtype)


def _actions(space: Any, x: np.ndarray) -> np.ndarray:
    """As a policy samples them."""
    if isinstance(space, Box):
        return x.clip(space.low, space.high).astype(np.float32)
    if isinstance(space, Discrete):
        return x[:, 0].astype(np.int32) - space.start
    return x.astype(np.int32) - np.array(space.starts or 0, np.int32)
