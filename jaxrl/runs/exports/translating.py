"""From a traced program to ONNX nodes. All that follows from constants is worked out here."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxrl.runs.exports.graph import Graph, Tensor
from jaxrl.runs.exports.rules import REWRITES, RULES, take

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat2")
_DRAWS = ("_normal", "_gumbel", "_uniform")  # the jitted functions within `jax.random`
# Those that only pick entries, so that running them on the entries' numbers shows which.
_PICKS = ("gather", "dynamic_slice", "rev", "tile")
_LONGEST_LOOP = 1024


class Missing(NamedTuple):
    """In place of a result that cannot be had, which matters only if an output needs it."""

    cause: str


class Translator:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.noises: list[str] = []  # the inputs that stand for random draws

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The leaves of `function(*arguments)`, for tensors and constants."""
        like = [jax.ShapeDtypeStruct(x.shape, _narrow(x.dtype)) for x in arguments]
        return self.run(jax.make_jaxpr(function)(*like), *arguments)

    def run(self, traced: Any, *arguments: Any) -> list[Any]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(x: Any) -> Any:
            return np.asarray(x.val, x.aval.dtype) if isinstance(x, Literal) else values[x]  # type: ignore[attr-defined]

        for step in jaxpr.eqns:
            try:
                results = self._step(step, *map(read, step.invars))
            except NotImplementedError as error:
                results = [Missing(f"{step.primitive.name} {error}".strip())] * len(step.outvars)
            values.update(zip(step.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _step(self, step: Any, *operands: Any) -> list[Any]:
        name, options, likes = step.primitive.name, step.params, [x.aval for x in step.outvars]
        if options.get("name") in _DRAWS:
            return [self._noise(options["name"][1:], likes[0], *operands[1:])]
        if name in _CALLS:
            inner = (options.get(x) for x in ("jaxpr", "call_jaxpr", "call"))
            return self.run(
                next(filter(None, inner), None) or next(jaxprs_in_params(options)), *operands
            )
        if missing := [x for x in operands if isinstance(x, Missing)]:
            return missing[:1] * len(likes)
        if not any(isinstance(x, Tensor) for x in operands):
            return _bound(step, *operands)
        if all(math.prod(x.shape) == 0 for x in likes):
            return [np.zeros(x.shape, x.dtype) for x in likes]
        if name in RULES:
            return [RULES[name](self._graph, likes[0], *operands, **options)]
        if name in REWRITES:
            return self.call(partial(REWRITES[name], **options), *operands)
        if name in _PICKS:
            return [take(self._graph, operands[0], self._places(step, *operands))]
        if name == "scan" and options["length"] <= _LONGEST_LOOP:
            return self._scan(options, *operands)
        if name == "cond":
            each = zip(*(self.run(x, *operands[1:]) for x in options["branches"]), strict=True)
            return [self._chosen(operands[0], cases) for cases in each]
        raise NotImplementedError

    def _noise(self, kind: str, like: Any, *ends: Any) -> Any:
        count = sum(name.startswith(kind) for name in self.noises)
        self.noises.append(f"{kind}_noise{f'_{count}' * bool(count)}")
        noise = self._graph.input(self.noises[-1], like)
        if kind != "uniform":
            return noise
        return self.call(lambda x, low, high: low + x * (high - low), noise, *ends)[0]

    def _places(self, step: Any, x: Any, *indices: Any) -> Any:
        """Where each entry of the result lies in the flat `x`. Indices are kept within bounds."""
        numbers = np.arange(math.prod(x.shape), dtype=np.int32).reshape(x.shape)
        zeros = (np.zeros(x.aval.shape, x.aval.dtype) for x in step.invars[1:])
        options, sizes = step.params, step.params.get("slice_sizes")
        (first,) = _bound(step, numbers, *zeros, **{"fill_value": 0} if "mode" in options else {})
        layout = options.get("dimension_numbers")

        def places(*indices: Any) -> Any:
            found, axes = first, range(len(indices))
            if layout:
                axes = layout.start_index_map
                indices = tuple(indices[0][..., i] for i in range(len(axes)))
            for axis, index in zip(axes, indices, strict=True):
                start = jnp.clip(index.astype(jnp.int32), 0, x.shape[axis] - sizes[axis])
                start = jnp.expand_dims(start, layout.offset_dims) if layout else start
                found = found + start * math.prod(x.shape[axis + 1 :])
            return found

        return self.call(places, *indices)[0]

    def _scan(self, options: Any, *operands: Any) -> list[Any]:
        first, last = options["num_consts"], options["num_consts"] + options["num_carry"]
        carry, rows, order = operands[first:last], [], -1 if options["reverse"] else 1
        for index in range(options["length"])[::order]:
            row = self.call(lambda *xs, i=index: [x[i] for x in xs], *operands[last:])
            results = self.run(options["jaxpr"], *operands[:first], *carry, *row)
            carry = tuple(results[: last - first])
            rows.append(results[last - first :])
        stacked = (self._if_found(jnp.stack, x) for x in zip(*rows[::order], strict=True))
        return [*carry, *stacked]

    def _chosen(self, index: Any, cases: tuple[Any, ...]) -> Any:
        return self._if_found(lambda x: jax.lax.select_n(*x), (index, *cases))

    def _if_found(self, function: Callable[..., Any], parts: tuple[Any, ...]) -> Any:
        missing = [x for x in parts if isinstance(x, Missing)]
        return missing[0] if missing else self.call(lambda *x: function(x), *parts)[0]


def _bound(step: Any, *operands: Any, **changes: Any) -> list[Any]:
    result = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params | changes))
    return result if step.primitive.multiple_results else [result]


def _narrow(dtype: Any) -> Any:
    return np.int32 if dtype == np.int64 else dtype
