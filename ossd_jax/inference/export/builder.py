"""Collects the nodes and constants of an ONNX graph."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
_TO_CHANNELS_LAST = (0, 2, 3, 1)


class Tensor(NamedTuple):
    """A value in the graph. ONNX convolves channels first, so feature maps stay that way until a step needs JAX's."""

    name: str
    channels_first: bool = False


IMAGES = Tensor("images")


def get_onnx_type(dtype: Any) -> int:
    """Returns the ONNX element type of the NumPy `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def describe_tensor(name: str, dtype: Any, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    """Returns the declaration of the input or output `name`, with `dtype` and `shape`."""
    return helper.make_tensor_value_info(name, get_onnx_type(dtype), shape)


class GraphBuilder:
    """Collects ONNX nodes. Values are `Tensor`s, or NumPy arrays if they do not depend on the input."""

    def __init__(self, *, kernel_bits: int | None = None) -> None:
        self.kernel_bits = kernel_bits
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.batch_reference = IMAGES
        """The tensor whose first axis gives the batch size of the function being converted."""
        self._names = (f"t{index}" for index in itertools.count())

    def create_tensor(self, *, channels_first: bool = False) -> Tensor:
        """Returns a tensor with a new name, and the layout that `channels_first` states."""
        return Tensor(next(self._names), channels_first)

    def add_node(self, op: str, *inputs: Any, channels_first: bool = False, **attributes: Any) -> Tensor:
        """Adds the operator `op` on `inputs`, with `attributes`. `channels_first` is the layout of its result."""
        names = [self._register_value(value) for value in inputs]
        result = self.create_tensor(channels_first=channels_first)
        self.nodes.append(helper.make_node(op, names, [result.name], **attributes))
        return result

    def _register_value(self, value: Any) -> str:
        if value is None or isinstance(value, Tensor):
            return value.name if value else ""
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self.constants[-1].name

    def to_layout(self, value: Any, *, channels_first: bool) -> Any:
        """Returns `value`, transposed if necessary to the layout that `channels_first` selects."""
        if not isinstance(value, Tensor):
            return value.transpose(_TO_CHANNELS_FIRST) if channels_first and value.ndim else value
        if value.channels_first == channels_first:
            return value
        return self.add_node(
            "Transpose",
            value,
            channels_first=channels_first,
            perm=_TO_CHANNELS_FIRST if channels_first else _TO_CHANNELS_LAST,
        )

    def to_batched(self, value: Any) -> Tensor:
        """Returns `value` in JAX's layout. A constant is repeated for each image of the batch."""
        if isinstance(value, Tensor):
            return self.to_layout(value, channels_first=False)
        batch_size = self.add_node("Shape", self.batch_reference, end=1)
        shape = self.add_node("Concat", batch_size, np.array(value.shape[1:], np.int64), axis=0)
        return self.add_node("Expand", value, shape)

    def add_elementwise(self, op: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Adds the elementwise `op` with `attributes`, after bringing its `inputs` to one layout."""
        channels_first = any(isinstance(value, Tensor) and value.channels_first for value in inputs)
        return self.add_node(
            op,
            *(self.to_layout(value, channels_first=channels_first) for value in inputs),
            channels_first=channels_first,
            **attributes,
        )

    def add_output(self, name: str, value: Tensor, dtype: Any, shape: Sequence[int | str | None]) -> None:
        """Makes `value` the next output of the graph, under `name` and declared with `dtype` and `shape`."""
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(describe_tensor(name, dtype, shape))

    def create_subgraph(self) -> Self:
        """Returns a builder for the body of a loop, which can read this graph's tensors and shares its constants."""
        subgraph = copy.copy(self)
        subgraph.nodes = []
        subgraph.outputs = []
        return subgraph

    def build_model(self, image_shape: Sequence[int | str]) -> onnx.ModelProto:
        """Returns the model whose input `IMAGES` has `image_shape`."""
        images = describe_tensor(IMAGES.name, np.uint8, image_shape)
        body = helper.make_graph(self.nodes, "ossd_jax", [images], self.outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model_gen_version(body, opset_imports=opsets, producer_name="ossd-jax")
