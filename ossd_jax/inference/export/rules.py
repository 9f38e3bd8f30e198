"""The rules that convert one JAX equation to ONNX nodes. Each takes the builder, the equation and its inputs."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ossd_jax.inference.export.builder import GraphBuilder, Tensor, get_onnx_type
from ossd_jax.inference.export.errors import UnsupportedOperationError
from ossd_jax.inference.export.layer_rules import LAYER_FUNCTION_RULES, LAYER_PRIMITIVE_RULES

type _Rule = Callable[..., Any]

_ELEMENTWISE = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "copy": "Identity",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "round": "Round",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _collapse_uniform_constant(value: Any) -> Any:
    is_uniform = isinstance(value, np.ndarray) and value.size and (value == value.flat[0]).all()
    return np.asarray(value.flat[0]) if is_uniform else value


def _add_elementwise(graph: GraphBuilder, equation: Any, op: str, *inputs: Any) -> Tensor:
    """JAX broadcasts scalars to the traced shape. They become scalars again, so that the graph accepts any shape."""
    output_shape = equation.outvars[0].aval.shape
    operands = zip(inputs, equation.invars, strict=True)
    if any(isinstance(value, Tensor) and atom.aval.shape == output_shape for value, atom in operands):
        inputs = tuple(map(_collapse_uniform_constant, inputs))
    if op == "Where":
        condition, if_false, if_true = inputs
        inputs = (condition, if_true, if_false)
    return graph.add_elementwise(op, *inputs)


def _create_elementwise_rule(op: str) -> _Rule:
    return lambda graph, equation, *inputs: _add_elementwise(graph, equation, op, *inputs)


def _convert_gather_rows(graph: GraphBuilder, equation: Any, x: Any, rows: Any) -> Tensor:
    return graph.add_node("Gather", graph.to_batched(x), rows, axis=1)


def _convert_reshape(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    """Copies the leading axes that do not change (0), and infers the next (-1), so that their sizes stay free."""
    input_shape = equation.invars[0].aval.shape
    shape = equation.outvars[0].aval.shape
    size_pairs = zip(input_shape, shape[:-1], strict=False)
    copied_count = len(list(itertools.takewhile(lambda sizes: sizes[0] == sizes[1], size_pairs)))
    target = np.array([*[0] * copied_count, -1, *shape[copied_count + 1 :]])
    return graph.add_node("Reshape", graph.to_batched(x), target)


def _convert_broadcast(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    shape = np.array(equation.outvars[0].aval.shape)
    source_axes = np.array(equation.params["broadcast_dimensions"], int)
    new_axes = np.setdiff1d(np.arange(len(shape)), source_axes)
    repeats = shape.copy()
    repeats[source_axes] //= np.array(equation.invars[0].aval.shape, int)
    x = graph.to_batched(x)
    x = graph.add_node("Unsqueeze", x, new_axes) if len(new_axes) else x
    return graph.add_node("Expand", x, repeats) if repeats.max() > 1 else x


def _convert_slice(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    starts = np.array(equation.params["start_indices"])
    stops = np.array(equation.params["limit_indices"])
    steps = np.array(equation.params["strides"] or [1] * len(starts))
    axes = np.flatnonzero((stops - starts != equation.invars[0].aval.shape) | (steps > 1))
    if not len(axes):
        return x
    return graph.add_node("Slice", graph.to_batched(x), starts[axes], stops[axes], axes, steps[axes])


def _convert_reverse(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    axes = np.array(equation.params["dimensions"])
    minus_ones = np.full_like(axes, -1)
    stops = np.full_like(axes, np.iinfo(np.int64).min)
    return graph.add_node("Slice", graph.to_batched(x), minus_ones, stops, axes, minus_ones)


def _convert_pad(graph: GraphBuilder, equation: Any, x: Any, fill_value: Any) -> Tensor:
    before, after, interior = np.array(equation.params["padding_config"]).T
    if interior.any():
        raise UnsupportedOperationError("interior padding")
    return graph.add_node("Pad", graph.to_batched(x), np.concatenate([before, after]), fill_value)


def _convert_dot(graph: GraphBuilder, equation: Any, x: Any, matrix: Any) -> Tensor:
    dense_dimensions = (((equation.invars[0].aval.ndim - 1,), (0,)), ((), ()))
    if isinstance(matrix, Tensor) or matrix.ndim != 2 or equation.params["dimension_numbers"] != dense_dimensions:
        raise UnsupportedOperationError("a matrix product other than a dense layer")
    return graph.add_node("MatMul", graph.to_batched(x), matrix)


def _create_reduction_rule(op: str) -> Callable[..., Tensor]:
    def convert_reduction(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
        x = graph.to_layout(x, channels_first=False)
        axes = equation.params["axes"]
        if op == "ReduceSum":
            return graph.add_node(op, x, np.array(axes), keepdims=0)
        if op == "ArgMax":
            return graph.add_node("Cast", graph.add_node(op, x, axis=axes[0], keepdims=0), to=onnx.TensorProto.INT32)
        return graph.add_node(op, x, axes=axes, keepdims=0)

    return convert_reduction


def _convert_atan2(graph: GraphBuilder, equation: Any, y: Any, x: Any) -> Tensor:
    zero = np.float32(0)
    pi = np.float32(np.pi)
    slope = graph.add_node("Div", y, graph.add_node("Where", graph.add_node("Equal", x, zero), np.float32(1e-30), x))
    offset = graph.add_node("Where", graph.add_node("Less", y, zero), -pi, pi)
    return graph.add_node(
        "Add", graph.add_node("Atan", slope), graph.add_node("Where", graph.add_node("Less", x, zero), offset, zero)
    )


def _convert_remainder(graph: GraphBuilder, equation: Any, x: Any, y: Any) -> Tensor:
    y = y.astype(np.float32)
    quotient = graph.add_elementwise("Floor", graph.add_elementwise("Div", x, y))
    return graph.add_elementwise("Sub", x, graph.add_elementwise("Mul", quotient, y))


def _convert_stack(graph: GraphBuilder, equation: Any, *parts: Any) -> Tensor:
    axis = equation.params["axis"]
    return graph.add_node(
        "Concat", *(graph.add_node("Unsqueeze", graph.to_batched(part), np.array([axis])) for part in parts), axis=axis
    )


PRIMITIVE_RULES: dict[str, _Rule] = {
    **{name: _create_elementwise_rule(op) for name, op in _ELEMENTWISE.items()},
    **LAYER_PRIMITIVE_RULES,
    "argmax": _create_reduction_rule("ArgMax"),
    "atan2": _convert_atan2,
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": lambda graph, equation, *parts: graph.add_node(
        "Concat", *map(graph.to_batched, parts), axis=equation.params["dimension"]
    ),
    "convert_element_type": lambda graph, equation, x: graph.add_elementwise(
        "Cast", x, to=get_onnx_type(equation.params["new_dtype"])
    ),
    "dot_general": _convert_dot,
    "erfc": lambda graph, _, x: graph.add_elementwise("Sub", np.float32(1), graph.add_elementwise("Erf", x)),
    "integer_pow": lambda graph, equation, x: graph.add_elementwise("Pow", x, np.float32(equation.params["y"])),
    "pad": _convert_pad,
    "reduce_max": _create_reduction_rule("ReduceMax"),
    "reduce_sum": _create_reduction_rule("ReduceSum"),
    "reshape": _convert_reshape,
    "rev": _convert_reverse,
    "rsqrt": lambda graph, _, x: graph.add_elementwise("Reciprocal", graph.add_elementwise("Sqrt", x)),
    "select_n": _create_elementwise_rule("Where"),
    "slice": _convert_slice,
    "square": lambda graph, _, x: graph.add_elementwise("Mul", x, x),
    "squeeze": lambda graph, equation, x: graph.add_node(
        "Squeeze", graph.to_batched(x), np.array(equation.params["dimensions"])
    ),
    "stack": _convert_stack,
    "transpose": lambda graph, equation, x: graph.add_node(
        "Transpose", graph.to_batched(x), perm=equation.params["permutation"]
    ),
}
"""By the name of the primitive."""
FUNCTION_RULES: dict[str, _Rule] = {
    **LAYER_FUNCTION_RULES,
    "gather_rows": _convert_gather_rows,
    "relu": _create_elementwise_rule("Relu"),
    "remainder": _convert_remainder,
}
"""By the name of a jitted function. Every other function is inlined."""
