"""ONNX nodes for JAX's primitives. A rule takes the graph, the result's type and the operands."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.runs.exports.graph import Graph, Tensor, working

_ELEMENTWISE = """abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max
min mul neg pow sign sin sinh sqrt sub tan tanh"""
_RENAMED = {"logistic": "Sigmoid", "add_any": "Add", "eq": "Equal", "lt": "Less", "gt": "Greater"}
_RENAMED |= {"le": "LessOrEqual", "ge": "GreaterOrEqual", "round": "Round"}


def _each(kind: str, graph: Graph, like: Any, *operands: Any, **attributes: Any) -> Tensor:
    """Booleans compare as numbers. A tensor that is one number needs the others' rank."""
    is_logic = kind in ("And", "Or", "Xor", "Not")
    if is_logic and like.dtype != np.bool_:
        raise NotImplementedError("of whole numbers")
    operands = tuple(graph.reshape(x, x.shape or [1] * len(like.shape)) for x in operands)
    typed = (x if is_logic else _number(graph, x) for x in operands)
    return graph.op(kind, like, *typed, **{"fmod": 1} if kind == "Mod" else {})


def _number(graph: Graph, x: Any) -> Any:
    return graph.cast(x, np.int64 if x.dtype == np.bool_ else None)


def _moving(kind: str, graph: Graph, like: Any, *inputs: Any, **attributes: Any) -> Tensor:
    """For a node that may lack a form for booleans, whose operands have been made numbers."""
    number = jax.ShapeDtypeStruct(like.shape, np.int32 if like.dtype == np.bool_ else like.dtype)
    return graph.cast(graph.op(kind, number, *inputs, **attributes), working(like.dtype))


def _select(graph: Graph, like: Any, which: Any, *cases: Any) -> Any:
    if not isinstance(which, Tensor) and np.ptp(np.int32(which)) == 0:
        return cases[int(np.ravel(which)[0])]
    which, found = graph.reshape(which, which.shape or [1] * len(like.shape)), cases[0]
    for number, case in enumerate(cases[1:], 1):
        flags = jax.ShapeDtypeStruct(which.shape, bool)
        is_it = (
            which if which.dtype == bool else _each("Equal", graph, flags, which, np.int64(number))
        )
        found = _moving("Where", graph, like, is_it, _number(graph, case), _number(graph, found))
    return found


def _broadcast(graph: Graph, like: Any, x: Any, *, broadcast_dimensions: Any, **_: Any) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(like.shape))])
    return x if x.shape == like.shape else graph.op("Expand", like, graph.cast(x), [1, *like.shape])


def _reshape(graph: Graph, like: Any, x: Any, *, dimensions: Any = None, **_: Any) -> Tensor:
    return graph.reshape(graph.transpose(x, dimensions) if dimensions else x, like.shape)


def _slice(graph: Graph, like: Any, x: Any, **at: Any) -> Tensor:
    if x.shape == like.shape:
        return x
    axes, steps = list(range(1, len(x.shape) + 1)), at.get("strides") or [1] * len(x.shape)
    ends = (list(at[name]) for name in ("start_indices", "limit_indices"))
    return graph.op("Slice", like, graph.cast(x), *ends, axes, list(steps))


def _concatenate(graph: Graph, like: Any, *parts: Any, dimension: int) -> Tensor:
    tensors = [graph.cast(graph.batched(x)) for x in parts if math.prod(x.shape)]
    return graph.op("Concat", like, *tensors, axis=dimension + 1) if tensors[1:] else tensors[0]


def _pad(graph: Graph, like: Any, x: Any, value: Any, *, padding_config: Any) -> Tensor:
    low, high, between = zip(*padding_config, strict=True)
    if any(between) or isinstance(value, Tensor):
        raise NotImplementedError("between entries, or with a value that varies")
    pads = [0, *low, 0, *high]
    return _moving("Pad", graph, like, _number(graph, x), pads, _number(graph, value))


def _reduce(kind: str, graph: Graph, like: Any, x: Any, *, axes: Any, **_: Any) -> Tensor:
    x, axes = _number(graph, x), [int(axis) + 1 for axis in axes]
    if not axes:
        return graph.cast(x, working(like.dtype))
    if kind == "ReduceSum":
        return graph.op(kind, like, x, axes, keepdims=0)
    if kind.startswith("Arg"):
        return graph.op(kind, like, graph.cast(x, np.float32), axis=axes[0], keepdims=0)
    return _moving(kind, graph, like, x, axes=axes, keepdims=0)


def _product(graph: Graph, like: Any, left: Any, right: Any, **options: Any) -> Tensor:
    def matrices(x: Any, inner: Any, batch: Any, is_left: bool) -> Any:
        free = [axis for axis in range(len(x.shape)) if axis not in (*inner, *batch)]
        groups = [batch, free, inner] if is_left else [batch, inner, free]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        x = graph.transpose(
            graph.cast(x, working(like.dtype)), [a for group in groups for a in group]
        )
        return graph.reshape(x, sizes if batch else sizes[1:])

    inner, batch = options["dimension_numbers"]
    left, right = map(matrices, (left, right), inner, batch, (True, False))
    shape = (*left.shape[:-1], right.shape[-1])
    if shape[:-1] == (1,) and not isinstance(right, Tensor):  # which a runtime does as one product
        left, shape = graph.reshape(left, left.shape[1:]), shape[1:]
    return graph.reshape(graph.op("MatMul", like.update(shape=shape), left, right), like.shape)


def _on_images(graph: Graph, like: Any, x: Any, order: Any, back: Any, node: Any) -> Tensor:
    """`order` makes `x` `[N, C, ...]`, and `back` is that of the result. `N` joins the batch."""
    x = graph.transpose(graph.cast(graph.batched(x)), order)
    name = node(graph.node("Reshape", x.name, [-1, *x.shape[1:]]))
    result = Tensor(name, x.dtype, tuple(like.shape[axis] for axis in back), None)
    return graph.transpose(result, np.argsort(back).tolist())


def _convolve(graph: Graph, like: Any, x: Any, kernel: Any, **options: Any) -> Tensor:
    if (
        isinstance(kernel, Tensor)
        or max(*options["lhs_dilation"], options["batch_group_count"]) > 1
    ):
        raise NotImplementedError("when it is transposed, or its kernel varies")
    order, of_kernel, back = options["dimension_numbers"]
    attributes = {
        "strides": options["window_strides"],
        "dilations": options["rhs_dilation"],
        "pads": np.transpose(options["padding"]).ravel().tolist(),
        "group": options["feature_group_count"],
    }
    kernel = graph.transpose(graph.cast(kernel), of_kernel)
    return _on_images(
        graph, like, x, order, back, lambda x: graph.node("Conv", x, kernel, **attributes)
    )


def _pool(kind: str, graph: Graph, like: Any, x: Any, **options: Any) -> Tensor:
    window, strides, pads = (options[n] for n in ("window_dimensions", "window_strides", "padding"))
    axes = [i for i in range(len(window)) if (window[i], strides[i], *pads[i]) != (1, 1, 0, 0)]
    order = [*(i for i in range(len(window)) if i not in axes), *axes]
    if (
        len(order) != len(axes) + 2
        or max(*options["base_dilation"], *options["window_dilation"]) > 1
    ):
        raise NotImplementedError("unless it is a plain pool of images with channels")
    attributes: Any = {
        "kernel_shape": [window[i] for i in axes],
        "strides": [strides[i] for i in axes],
    }
    attributes["pads"] = [pads[i][side] for side in (0, 1) for i in axes]

    def node(images: str) -> str:
        if kind == "MaxPool":
            return graph.node(kind, images, **attributes)
        means = graph.node(kind, images, count_include_pad=1, **attributes)
        return graph.node("Mul", means, np.float32(math.prod(window)))

    return _on_images(graph, like, x, order, order, node)


def take(graph: Graph, x: Any, places: Any) -> Tensor:
    """The entries at these `places` of `x` when that is flat."""
    x, like = (
        graph.cast(graph.reshape(x, [math.prod(x.shape)])),
        jax.ShapeDtypeStruct(places.shape, x.dtype),
    )
    places = graph.cast(places)
    if not (isinstance(x, Tensor) and isinstance(places, Tensor)):
        return graph.op("Gather", like, x, places, axis=int(isinstance(x, Tensor)))
    flat = graph.reshape(places, [math.prod(places.shape)])
    taken = graph.op("GatherElements", like.update(shape=flat.shape), x, flat, axis=1)
    return graph.reshape(taken, places.shape)


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_each, name.title()) for name in (*_ELEMENTWISE.split(), "and", "or", "xor")},
    **{
        name: partial(_each, kind)
        for name, kind in (_RENAMED | {"not": "Not", "rem": "Mod"}).items()
    },
    **{
        f"reduce_{x}": partial(_reduce, f"Reduce{x.title()}") for x in ("sum", "max", "min", "prod")
    },
    "reduce_or": partial(_reduce, "ReduceMax"),
    "reduce_and": partial(_reduce, "ReduceMin"),
    "argmax": partial(_reduce, "ArgMax"),
    "argmin": partial(_reduce, "ArgMin"),
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_sum": partial(_pool, "AveragePool"),
    "select_n": _select,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "concatenate": _concatenate,
    "pad": _pad,
    "dot_general": _product,
    "conv_general_dilated": _convolve,
    "squeeze": lambda graph, like, x, **_: graph.reshape(x, like.shape),
    "transpose": lambda graph, _, x, permutation: graph.transpose(x, permutation),
    "convert_element_type": lambda graph, like, x, **_: graph.cast(x, working(like.dtype)),
    "cumsum": lambda graph, like, x, axis, reverse: graph.op(
        "CumSum", like, graph.cast(x), np.int64(axis + 1), reverse=int(reverse)
    ),
}


def _split(x: Any, *, sizes: Any, axis: int) -> list[Any]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - n, end, axis=axis) for n, end in zip(sizes, ends, strict=True)
    ]


def _power(x: Any, *, y: int) -> Any:
    product = math.prod([x] * abs(y), start=jnp.ones((), x.dtype))
    return 1 / product if y < 0 else product


def _angle(y: Any, x: Any) -> Any:
    plain = jnp.arctan(y / jnp.where((x == 0) & (y == 0), 1, x))
    return plain + jnp.where(x < 0, jnp.where(y < 0, -jnp.pi, jnp.pi), 0)


# Primitives that are written with others.
REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("stop_gradient", "copy", "copy_p", "name"), lambda x, **_: x),
    "ne": lambda x, y: ~(x == y),
    "square": lambda x: x * x,
    "integer_pow": _power,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "exp2": lambda x, **_: jnp.exp(x * math.log(2)),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "erfc": lambda x: 1 - lax.erf(x),
    "atan2": _angle,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "split": _split,
    "stack": lambda *parts, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in parts], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}
