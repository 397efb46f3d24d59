"""Moving an option after an environment has been built, and checking that it will follow."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.options import OPTION
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, unknown


def moved(env: Any, options: Mapping[str, Any] | None) -> Any:
    """A compiled `env` with these values."""
    return env.moved(options) if options else env


def with_attributes(owner: Any, values: Mapping[str, Any]) -> Any:
    if values:
        vars(owner := copy.copy(owner)).update(values)
    return owner


def with_checked_attributes(env: Any, options: Mapping[str, Any]) -> Any:
    for name in options:
        if name not in numbers_of(env):
            raise ConfigError(
                f"{OPTION}{name} is not among the numbers {numbers_of(env)} that "
                f"{type(env).__name__} has as attributes; pass it to the constructor"
            )
        checked(OPTION + name, options[name], float, inf_is_off=True)
    return with_attributes(env, options)


def check_movable(env: Any, names: Iterable[str]) -> None:
    """For an adapted `env`."""
    for name in names:
        if not hasattr(env, "check_option"):
            raise ConfigError(
                f"{OPTION}{name} cannot move, since this env takes its options only when it is "
                "built; give it one number. gymnax's, an extend.Env and a gymnasium.Env can move"
            )
        _check(env, name)


@functools.lru_cache(maxsize=256)
def _check(env: Any, name: str) -> None:
    with jax.core.eval_context():
        env.check_option(name)


def numbers_of(owner: Any) -> list[str]:
    """The attributes that hold one number."""
    found = {name: x for source in (type(owner), owner) for name, x in vars(source).items()}
    return [name for name, x in found.items() if isinstance(x, Real) and not isinstance(x, bool)]


def check_known(name: str, known: list[str]) -> None:
    if name not in known:
        error = unknown("number for a moving option,", name, known or ["none"])
        raise ConfigError(f"{OPTION}{name} must name a number that env reads as it steps: {error}")


def refuse_derived(build: Callable[..., Any], name: str, value: float) -> None:
    """`build(**options)` must keep `name` only in the attribute of that name."""

    def numbers(value: float) -> dict[str, Any]:
        found = vars(build(**{name: value})).items()
        return {n: np.asarray(x) for n, x in found if isinstance(x, Real) or hasattr(x, "ndim")}

    one, again, other = map(numbers, (value, value, 1.01 * value or 0.01))
    for derived, x in one.items():
        is_steady = derived != name and np.array_equal(x, again.get(derived, ()))
        if is_steady and not np.array_equal(x, other.get(derived, ()), x.dtype.kind == "f"):
            raise ConfigError(
                f"{OPTION}{name} cannot move, since env's constructor works out {derived!r} from "
                "it; work that out in step and reset"
            )
