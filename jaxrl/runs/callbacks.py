"""What a callback sees of a run, and what a run will log."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.criteria import Criterion, evaluation_names
from jaxrl.core.errors import ConfigError
from jaxrl.core.fingerprints import fingerprint
from jaxrl.core.records import CompiledEnv, Row, UserObjects
from jaxrl.networks.policy import Policy
from jaxrl.training.runners.base import Runner, report


@dataclasses.dataclass
class RunView:
    """The second argument of a callback that takes two. It holds for the length of that call."""

    run_dir: Path
    config: Any
    _get_policy: Callable[[], Policy] = dataclasses.field(repr=False)
    _is_stopped: bool = dataclasses.field(default=False, repr=False)

    @property
    def policy(self) -> Policy:
        """A copy of the policy as it is now, which you may keep."""
        return self._get_policy()

    def stop(self) -> None:
        """End this run here, with a checkpoint. In a sweep, the other members go on."""
        self._is_stopped = True


Callback = Callable[[Row, RunView], object]


def checked_callback(callback: Any) -> Callback | None:
    """Only one that needs a second argument gets it, so `print` and `wandb.log` can serve."""
    if callback is None:
        return None
    if not callable(callback):
        raise ConfigError(f"callback is {callback!r}, but must be a function of one dict")
    if _takes(callback, 1):
        return lambda row, _: callback(row)
    if not _takes(callback, 2):
        raise ConfigError("callback must take (row) or (row, run); give other arguments defaults")
    return callback


def guarded(callback: Callback | None, runner: Runner, own: UserObjects) -> Callback | None:
    """Refuse a callback's change to a compiled environment, which training would never see."""
    if callback is None or runner.is_on_host or not own.compiled_envs:
        return callback

    def programs() -> list[str]:
        return [_program_text(env) for env in runner.envs if env is not None]

    compiled = programs()

    def call(row: Row, run: RunView) -> None:
        before = fingerprint(own.compiled_envs)
        callback(row, run)
        if fingerprint(own.compiled_envs) != before and programs() != compiled:
            raise ConfigError(
                "callback changed env, whose values were fixed when training was compiled; call "
                "run.stop() in the callback, and then fit again with the changed env"
            )

    return call


def _program_text(env: CompiledEnv) -> str:
    def first_step(keys: jax.Array) -> Any:
        state, now = env.reset(keys)
        action = jax.tree.map(lambda x: np.zeros((1, *x.shape), x.dtype), env.spec.action_parts)
        return env.step(state, now.last, action, keys)

    return jax.jit(first_step).lower(jax.random.key(0)[None]).as_text()


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A built-in may have no signature.
        pass
    return True


def check_logged(criterion: Criterion, runner: Runner) -> None:
    evaluated = evaluation_names(runner.config.log_info)
    if criterion.metric not in evaluated:
        logged = report(*jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), runner.like.logged))
        criterion.check([*evaluated, *logged, *runner.phases])
