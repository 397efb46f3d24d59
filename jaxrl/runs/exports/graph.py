"""An ONNX graph in the making, whose tensors all have a first axis for the batch.

Shapes here leave that axis out, so the program to translate is that of one observation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPSET, _IR_VERSION = 17, 8  # which every recent runtime has


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Whatever is not a `Tensor` is a constant array."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    held: tuple[int, ...] | None  # the shape of `name`, since a row of reshapes needs only the last


def working(dtype: Any) -> np.dtype:
    """The type to compute in. Runtimes lack many operations on narrower ones."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32 if is_float else bool if dtype == np.bool_ else np.int64)


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, like: Any) -> Tensor:
        self._inputs.append(_described(name, like))
        return Tensor(name, np.dtype(like.dtype), like.shape, like.shape)

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """It takes names, tensors, arrays, and lists of whole numbers."""
        names = [self._name(x) for x in inputs]
        self._nodes.append(helper.make_node(kind, names, [f"/{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def op(self, kind: str, like: Any, *inputs: Any, **attributes: Any) -> Tensor:
        """A node whose result has the shape of `like`, and its working type."""
        return Tensor(
            self.node(kind, *inputs, **attributes), working(like.dtype), *[like.shape] * 2
        )

    def cast(self, x: Any, dtype: Any = None) -> Any:
        dtype = working(x.dtype) if dtype is None else np.dtype(dtype)
        if not isinstance(x, Tensor):
            return np.asarray(x).astype(dtype)
        if x.dtype == dtype:
            return x
        name = self.node("Cast", x.name, to=helper.np_dtype_to_tensor_dtype(dtype))
        return dataclasses.replace(x, name=name, dtype=dtype)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        is_tensor = isinstance(x, Tensor)
        return dataclasses.replace(x, shape=tuple(shape)) if is_tensor else np.reshape(x, shape)

    def transpose(self, x: Any, order: Sequence[int]) -> Any:
        if not isinstance(x, Tensor):
            return np.transpose(x, order)
        shape, moved = tuple(x.shape[i] for i in order), [i for i in order if x.shape[i] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        name = self.node("Transpose", x, perm=[0, *(i + 1 for i in order)])
        return Tensor(name, x.dtype, shape, shape)

    def batched(self, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x
        x, size = self.cast(x), self.node("Shape", self._inputs[0].name, end=1)
        return self.op("Expand", x, x[None], self.node("Concat", size, [*x.shape], axis=0))

    def model(self, outputs: dict[str, tuple[Any, Any]], about: dict[str, str]) -> onnx.ModelProto:
        """From each output's value and type. What none of them needs is left out."""
        for name, (x, like) in outputs.items():
            self.node("Identity", self.cast(self.batched(x), like.dtype))
            self._nodes[-1].output[0] = name
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        ends = [_described(name, like) for name, (_, like) in outputs.items()]
        constants = [x for x in self._constants if x.name in needed]
        graph = helper.make_graph(nodes[::-1], "policy", self._inputs, ends, constants)
        versions = {"opset_imports": [helper.make_opsetid("", _OPSET)], "ir_version": _IR_VERSION}
        model = helper.make_model(graph, producer_name="jaxrl", **versions)
        helper.set_model_props(model, about)
        return model

    def _name(self, x: Any) -> str:
        if isinstance(x, Tensor):
            return x.name if x.shape == x.held else self.node("Reshape", x.name, [-1, *x.shape])
        if isinstance(x, str):
            return x
        array = np.array(x, np.int64) if isinstance(x, list) else np.asarray(x)
        self._constants.append(numpy_helper.from_array(array, f"/c{len(self._constants)}"))
        return self._constants[-1].name


def _described(name: str, like: Any) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(like.dtype))
    return helper.make_tensor_value_info(name, kind, ["batch", *like.shape])
