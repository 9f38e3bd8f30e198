"""Converts a traced JAX function to ONNX, so that no model is written twice.

The function is traced on a batch of one. Its first axis stays free in the graph, and so does the size of an image
wherever no constant depends on them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core

from ossd_jax.inference.export.builder import IMAGES, GraphBuilder, Tensor
from ossd_jax.inference.export.errors import UnsupportedOperationError
from ossd_jax.inference.export.layer_rules import DeferredSpaceToDepth
from ossd_jax.inference.export.rules import FUNCTION_RULES, PRIMITIVE_RULES


def _convert_jaxpr(graph: GraphBuilder, closed_jaxpr: core.ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
    jaxpr = closed_jaxpr.jaxpr
    constants = map(np.asarray, closed_jaxpr.consts)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def get_value(atom: Any) -> Any:
        return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for equation in jaxpr.eqns:
        results = _convert_equation(graph, equation, list(map(get_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return [get_value(atom) for atom in jaxpr.outvars]


def _convert_equation(graph: GraphBuilder, equation: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    params = equation.params
    name = equation.primitive.name
    is_constant = all(isinstance(value, np.ndarray) for value in inputs)
    if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        if not is_constant and params.get("name") in FUNCTION_RULES:
            return [FUNCTION_RULES[params["name"]](graph, equation, *inputs)]
        return _convert_jaxpr(graph, params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "cond" and None in (params.get("branches_platforms") or ()):
        default_branch = params["branches"][params["branches_platforms"].index(None)]
        return _convert_jaxpr(graph, default_branch, inputs[1:])
    if is_constant:
        return [np.asarray(result) for result in jax.tree.leaves(equation.primitive.bind(*inputs, **params))]
    if isinstance(inputs[0], DeferredSpaceToDepth) and name != "conv_general_dilated":
        return [inputs[0].fold_operation(name, *inputs[1:2])]
    if name not in PRIMITIVE_RULES:
        raise UnsupportedOperationError(f"the operation {name}")
    return [PRIMITIVE_RULES[name](graph, equation, *inputs)]


def _convert_trace(graph: GraphBuilder, closed_jaxpr: core.ClosedJaxpr, inputs: Sequence[Tensor]) -> list[Tensor]:
    graph.batch_reference = inputs[0]
    return [graph.to_batched(value) for value in _convert_jaxpr(graph, closed_jaxpr, inputs)]


def add_function(
    graph: GraphBuilder, function: Callable[..., Any], *inputs: tuple[Tensor, Sequence[int]], dtype: Any = np.float32
) -> Any:
    """Traces `function`, adds it to `graph`, and returns its result or results as tensors.

    Args:
        graph: Receives the nodes.
        function: Treats each row, along the first axis of its arguments, independently.
        *inputs: For each argument, the tensor and the shape of one row.
        dtype: The dtype of every argument.
    """
    arguments = [jax.ShapeDtypeStruct((1, *shape), dtype) for _, shape in inputs]
    closed_jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _convert_trace(graph, closed_jaxpr, [tensor for tensor, _ in inputs])
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def convert_to_onnx(
    function: Callable[[Any], Mapping[str, Any]],
    height: int,
    width: int,
    *,
    batch_size: int = 1,
    dynamic_size: bool = False,
    kernel_bits: int | None = None,
) -> onnx.ModelProto:
    """Traces `function` and converts it to an ONNX model.

    Args:
        function: Maps uint8 `images` [batch, height, width, 3] to named arrays [batch, priors, ...], in output order.
        height: The height of the traced input.
        width: The width of the traced input.
        batch_size: The batch size of the traced input.
        dynamic_size: Whether the model accepts other heights and widths.
        kernel_bits: Quantizes the kernels to this many bits, at most 8. `function` must then bound the inputs of its
            convolutions with `mark_activation_range`.
    """
    names: list[str] = []

    def compute_outputs(images: Any) -> list[Any]:
        outputs = function(images)  # JAX would sort a dict by its keys.
        names.extend(outputs)
        return list(outputs.values())

    closed_jaxpr = jax.make_jaxpr(compute_outputs)(jax.ShapeDtypeStruct((batch_size, height, width, 3), np.uint8))
    graph = GraphBuilder(kernel_bits=kernel_bits)
    results = _convert_trace(graph, closed_jaxpr, [IMAGES])
    for name, result, array in zip(names, results, closed_jaxpr.out_avals, strict=True):
        shape = ["batch", "priors" if dynamic_size else array.shape[1], *array.shape[2:]]
        graph.add_output(name, result, array.dtype, shape)
    return graph.build_model(["batch", "height", "width", 3] if dynamic_size else ["batch", height, width, 3])
