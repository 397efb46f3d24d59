"""An environment's `compute_reward` and `compute_terminated`, for use within a program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrl.core.errors import ConfigError, blaming
from jaxrl.core.records import Goals
from jaxrl.core.spaces import ACHIEVED, DESIRED, Box
from jaxrl.envs.hosted import HostEnv
from jaxrl.ops.kernels.callbacks import call_host

_METHODS = ("compute_reward", "compute_terminated")


def goals_of(env: Any) -> Goals:
    """For an adapted `env`."""
    seen = env.spec.observation if isinstance(env.spec.observation, dict) else {}
    space, other = seen.get(ACHIEVED), seen.get(DESIRED)
    if space is None or other is None or space.shape != other.shape or not space.shape:
        raise ConfigError(
            f"hindsight_goals needs a dict observation with {ACHIEVED} and {DESIRED}, as arrays of "
            f"one shape, but env gives {env.spec.observation}; leave it out"
        )
    pay, ends = env.methods(*_METHODS) if hasattr(env, "methods") else (None, None)
    if pay is None:
        raise ConfigError(
            "hindsight_goals needs env's compute_reward(achieved_goal, desired_goal, info); add "
            "that method to your extend.Env or gymnasium.Env"
        )
    adapt = _on_host if isinstance(env, HostEnv) else _compiled
    with blaming("env's compute_reward or compute_terminated"), jax.core.eval_context():
        zeros = np.zeros(space.shape, space.dtype)
        return Goals(adapt(pay, ends, space), float(np.asarray(pay(zeros, zeros, {})).item()))


def _compiled(pay: Any, ends: Any, space: Box) -> Callable[..., Any]:
    def one(achieved: Array, desired: Array) -> tuple[Array, Array | None]:
        pair = [x.reshape(space.shape).astype(space.dtype) for x in (achieved, desired)]
        paid = jnp.asarray(pay(*pair, {}), jnp.float32).reshape(())
        return paid, ends and jnp.asarray(ends(*pair, {}), bool).reshape(())

    jax.eval_shape(one, space, space)
    return lambda achieved, desired, _: jax.vmap(one)(achieved, desired)


def _on_host(pay: Any, ends: Any, space: Box) -> Callable[..., Any]:
    methods = [(_batched(x, space), kind) for x, kind in ((pay, np.float32), (ends, bool)) if x]

    def call(achieved: np.ndarray, desired: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        pair = [x[rows].reshape(-1, *space.shape) for x in (achieved, desired)]
        results = [np.zeros(rows.shape, kind) for _, kind in methods]
        for result, (method, _) in zip(results, methods, strict=True):
            result[rows] = method(*pair) if rows.any() else 0
        return results

    def judge(achieved: Array, desired: Array, needed: Array) -> tuple[Array, Array | None]:
        like = [jax.ShapeDtypeStruct(needed.shape, kind) for _, kind in methods]
        paid, *others = call_host(call, like, achieved, desired, needed)
        return paid, others[0] if others else None

    return judge


def _batched(method: Any, space: Box) -> Callable[[np.ndarray, np.ndarray], Any]:
    """Many take only one pair, and some of those give a wrong answer for a batch, and no error."""

    def each(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.ravel([method(*pair, {}) for pair in zip(achieved, desired, strict=True)])

    def together(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.ravel(method(achieved, desired, [{}] * len(achieved)))

    shape, draw = (7, *space.shape), np.random.default_rng(0).integers
    achieved, desired = (draw(0, 2, shape).astype(space.dtype) for _ in range(2))
    desired[::2] = achieved[::2]
    wanted = each(achieved, desired)
    try:
        return together if np.allclose(together(achieved, desired), wanted) else each
    except Exception:
        return each
