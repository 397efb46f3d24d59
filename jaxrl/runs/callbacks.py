"""What a callback sees of a run, and what a run will log."""

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.options import OPTION, value_of
from jaxrl.core.config.schedules import Schedule
from jaxrl.core.config.settings import checked, settings_of
from jaxrl.core.criteria import Criterion, evaluation_names
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.fingerprints import fingerprint
from jaxrl.core.records import CompiledEnv, Row, UserObjects
from jaxrl.networks.policy import Policy
from jaxrl.training.floats import checked_floats
from jaxrl.training.runners.base import Runner, report


@dataclasses.dataclass
class RunView:
    """The second argument of a callback that takes two. It holds for the length of that call."""

    run_dir: Path
    config: Any
    _get_policy: Callable[[], Policy] = dataclasses.field(repr=False)
    _runner: Runner = dataclasses.field(repr=False)
    values: dict[str, float]  # of all that is `movable`, by its dotted name
    _is_stopped: bool = dataclasses.field(default=False, repr=False)

    @property
    def policy(self) -> Policy:
        """A copy of the policy as it is now, which you may keep."""
        return self._get_policy()

    def set(self, **values: Any) -> None:
        """Change float settings, or a dict of `env_options`, from the next update on.

        Each must be among `fit`'s `movable`. The change is stored, and needs no compile.
        """
        for name, x in checked_floats(self._runner, values).items():
            if name not in self.values:
                raise ConfigError(
                    f"{name} was fixed when training was compiled; give fit movable=[{name!r}]"
                )
            self.values[name] = float(str(x))

    def stop(self) -> None:
        """End this run here, with a checkpoint. In a sweep, the other members go on."""
        self._is_stopped = True


Callback = Callable[[Row, RunView], object]


def checked_callback(callback: Any) -> Callback | None:
    """Only one that needs a second argument gets it, so `print` and `wandb.log` can serve."""
    if callback is None:
        return None
    if isinstance(callback, list | tuple):
        each = [checked_callback(x) for x in callback]
        return lambda row, run: [call(dict(row), run) for call in each if call]
    if not callable(callback):
        raise ConfigError(f"callback is {callback!r}, but must be a function of one dict")
    if _takes(callback, 1):
        return lambda row, _: callback(row)
    if not _takes(callback, 2):
        raise ConfigError("callback must take (row) or (row, run); give other arguments defaults")
    return callback


def checked_movable(movable: Any, runner: Runner) -> list[str]:
    names = checked("movable", movable, tuple, items=(str, ...))
    for name in names:
        if name.startswith(OPTION) and name.removeprefix(OPTION) not in runner.config.env_options:
            raise ConfigError(f"movable has {name}, which has no first value; set it in the config")
        if not (name.startswith(OPTION) or hasattr(runner.config, name)):
            raise unknown("movable setting", name, settings_of(type(runner.config)))
        if isinstance(first := value_of(runner.config, name), Schedule):
            raise ConfigError(f"movable has {name}, which follows {first}; give it one number")
        checked_floats(runner, {name: 0.0 if isinstance(first, str) else first})
        if not (name.startswith(OPTION) or settings_of(type(runner.config))[name].takes_schedule):
            raise ConfigError(f"movable has {name}, which cannot change during a run; leave it out")
    return list(names)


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
                "run.set(env_options={...}) in its place"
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
    if criterion.is_evaluated and runner.scored_env is None:
        raise ConfigError(
            f"{criterion.metric} needs an env to play; set one, or do without evaluations and give "
            "rank_by = 'min:loss'"
        )
    if criterion.metric not in evaluated:
        logged = report(*jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), runner.like.logged))
        criterion.check([*evaluated, *logged, *runner.phases])
