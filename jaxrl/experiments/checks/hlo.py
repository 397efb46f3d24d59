"""Counting what a compiled program does, from the text of its optimised HLO."""

import math
import re
from collections import Counter
from functools import cache

from jaxrl.experiments.checks.traces import TRIP, in_scope, times

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*\{\n((?:.+\n)*?)\}", re.M)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%[\w.-]+ = (.*?) ([a-z][\w-]*)\((.*)", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|condition|to_apply|calls|(?:true|false)_computation)=%([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{(.*?)\}")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_NO_KERNEL |= {"opt-barrier", "add-dependency"}


def count(text: str) -> Counter[str]:
    """`kernels`, `bytes_exchanged`, `host_trips` and of those the `rollout_trips`, in one run.

    Loop counts are multiplied in. A loop of unknown length counts as one pass, and a conditional
    as its largest branch.
    """
    found = _COMPUTATION.findall(text)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    @cache
    def of_computation(name: str) -> Counter[str]:
        return sum((of_instruction(*parts) for parts in bodies[name]), Counter())

    def of_instruction(shape: str, opcode: str, rest: str) -> Counter[str]:
        names = _CALLED.findall(rest) + re.findall(r"%([\w.-]+)", "".join(_BRANCHES.findall(rest)))
        if opcode == "conditional":
            total = max(map(of_computation, names), key=lambda x: x["kernels"]) + TRIP
        elif opcode == "while":
            test, body = map(of_computation, names)
            known = _TRIPS.search(rest)
            total = times(body, int(known[1])) if known else test + body + TRIP
        elif opcode in ("call", "async-start"):
            total = of_computation(names[0])
        elif opcode.removesuffix("-done") in _COLLECTIVES:
            total = Counter(kernels=1, bytes_exchanged=_bytes_of(shape))
        else:
            is_half = opcode.endswith(("-start", "-done"))  # of an operation that is counted above
            total = Counter(kernels=opcode not in _NO_KERNEL and not is_half)
        return in_scope(total, rest)

    return of_computation(next(name for is_entry, name, _ in found if is_entry))


def _bytes_of(shape: str) -> int:
    return sum(
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8
        for bits, sizes in _ARRAY.findall(shape)
    )
