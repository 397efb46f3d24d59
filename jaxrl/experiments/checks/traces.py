"""Counting what a program does from its trace, which needs no compiler."""

from collections import Counter
from typing import Any

from jax.extend.core import jaxprs_in_params

from jaxrl.training.runners.playing import ROLLOUT_SCOPE

TRIP = Counter(host_trips=1)

_COLLECTIVES = ("psum", "pmax", "pmin", "all_gather", "all_to_all", "ppermute")


def count(jaxpr: Any) -> Counter[str]:
    """As `hlo.count`, without `kernels`."""
    return sum(map(_of_equation, jaxpr.eqns), Counter())


def _of_equation(equation: Any) -> Counter[str]:
    name, options = equation.primitive.name, equation.params
    total = sum(map(count, jaxprs_in_params(options)), Counter[str]())
    if name == "scan":
        total = times(total, options["length"])
    elif name == "while" or (name == "cond" and not options.get("branches_platforms")):
        total += TRIP
    elif name in _COLLECTIVES:
        total["bytes_exchanged"] += sum(
            x.aval.size * x.aval.dtype.itemsize for x in equation.outvars
        )
    return in_scope(total, str(equation.source_info.name_stack))


def times(counts: Counter[str], passes: int) -> Counter[str]:
    return Counter({name: passes * x for name, x in counts.items()})


def in_scope(counts: Counter[str], origin: str) -> Counter[str]:
    """Every trip of an operation that comes from a rollout's steps is one of `rollout_trips`."""
    return counts | Counter(rollout_trips=counts["host_trips"] * (ROLLOUT_SCOPE in origin))
