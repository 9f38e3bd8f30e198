"""Conversion rules for the layers that ONNX runs channels first: convolution, pooling, upsampling and quantization."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ossd_jax.inference.export.builder import GraphBuilder, Tensor
from ossd_jax.inference.export.errors import UnsupportedOperationError

# Quantizes every byte to itself. With exactly 1, OpenVINO drops the quantization and convolves the pixels as floats.
_PIXEL_SCALE = 1.001
# JAX's dimension numbers for NHWC inputs and outputs, and HWIO kernels.
_CHANNELS_LAST_SPECS = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


@dataclasses.dataclass(frozen=True)
class DeferredSpaceToDepth:
    """A pending space-to-depth, gain and shift of `image`, which the next convolution absorbs at no cost."""

    image: Tensor
    block_size: int
    gain: float = 1
    shift: float = 0

    def fold_operation(self, primitive: str, operand: Any = 1) -> "DeferredSpaceToDepth":
        """Returns this value after `primitive` with the scalar `operand`."""
        if primitive not in ("convert_element_type", "div", "sub") or isinstance(operand, Tensor) or np.ndim(operand):
            raise UnsupportedOperationError(f"{primitive} after space_to_depth")
        gain, shift = {"convert_element_type": (1, 0), "div": (1 / operand, 0), "sub": (1, -operand)}[primitive]
        return dataclasses.replace(self, gain=self.gain * gain, shift=self.shift * gain + shift)


def _quantize_kernel(kernel: Any, bits: int) -> tuple[Any, Any]:
    """Returns `kernel` [out, in, height, width] as int8, and the scale of each output channel."""
    scales = np.maximum(np.abs(kernel).max(axis=(1, 2, 3)) / (2 ** (bits - 1) - 1), np.float32(1e-12))
    return np.round(kernel / scales[:, None, None, None]).astype(np.int8), scales


def _add_quantized_kernel(graph: GraphBuilder, quantized: Any, scales: Any) -> Tensor:
    return graph.add_node("DequantizeLinear", quantized, scales, np.zeros(len(scales), np.int8), axis=0)


def _convert_stem_convolution(graph: GraphBuilder, x: DeferredSpaceToDepth, kernel: Any) -> Tensor:
    pixels = graph.add_elementwise("Cast", graph.to_layout(x.image, channels_first=True), to=onnx.TensorProto.FLOAT)
    kernel = (kernel * x.gain).reshape(x.block_size, x.block_size, -1, kernel.shape[-1]).transpose(3, 2, 0, 1)
    sums = kernel.sum(axis=(1, 2, 3))
    if graph.kernel_bits:
        quantized, scales = _quantize_kernel(kernel, graph.kernel_bits)
        sums = quantized.sum(axis=(1, 2, 3), dtype=np.float32) * scales
        pixels = _convert_activation_range(graph, None, pixels, 255 * _PIXEL_SCALE)
        kernel = _add_quantized_kernel(graph, quantized, scales / _PIXEL_SCALE)
    return graph.add_node(
        "Conv", pixels, kernel, sums * x.shift / x.gain, channels_first=True, strides=[x.block_size] * 2
    )


def _convert_convolution(graph: GraphBuilder, equation: Any, x: Any, kernel: Any) -> Tensor:
    params = equation.params
    is_channels_last = tuple(params["dimension_numbers"]) == _CHANNELS_LAST_SPECS
    if isinstance(kernel, Tensor) or not is_channels_last or max(params["lhs_dilation"]) > 1:
        raise UnsupportedOperationError("a convolution that is transposed, is not NHWC, or has a computed kernel")
    if isinstance(x, DeferredSpaceToDepth):
        if (*kernel.shape[:2], *params["window_strides"], params["feature_group_count"]) != (1,) * 5:
            raise UnsupportedOperationError("a convolution other than a dense 1 x 1 one after space_to_depth")
        return _convert_stem_convolution(graph, x, kernel)
    kernel = kernel.transpose(3, 2, 0, 1)
    return graph.add_node(
        "Conv",
        graph.to_layout(x, channels_first=True),
        _add_quantized_kernel(graph, *_quantize_kernel(kernel, graph.kernel_bits)) if graph.kernel_bits else kernel,
        channels_first=True,
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
        pads=np.array(params["padding"]).T.ravel().tolist(),
    )


def _add_pooling(graph: GraphBuilder, op: str, params: dict[str, Any], x: Any, **attributes: Any) -> Tensor:
    window = params["window_dimensions"]
    if len(window) != 4 or max(window[0], window[3], *params["base_dilation"], *params["window_dilation"]) > 1:
        raise UnsupportedOperationError("pooling that is dilated, or not over the height and width")
    return graph.add_node(
        op,
        graph.to_layout(x, channels_first=True),
        channels_first=True,
        kernel_shape=params["window_dimensions"][1:3],
        strides=params["window_strides"][1:3],
        pads=np.array(params["padding"][1:3]).T.ravel().tolist(),
        **attributes,
    )


def _convert_max_pool(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    return _add_pooling(graph, "MaxPool", equation.params, x)


def _convert_sum_pool(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    mean = _add_pooling(graph, "AveragePool", equation.params, x, count_include_pad=1)
    return graph.add_elementwise("Mul", mean, np.float32(math.prod(equation.params["window_dimensions"])))


def _convert_space_to_depth(graph: GraphBuilder, equation: Any, x: Any) -> DeferredSpaceToDepth:
    return DeferredSpaceToDepth(x, equation.invars[0].aval.shape[1] // equation.outvars[0].aval.shape[1])


def _convert_upsample_nearest(graph: GraphBuilder, equation: Any, x: Any) -> Tensor:
    scales = np.array([1, 1, 2, 2], np.float32)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add_node(
        "Resize", graph.to_layout(x, channels_first=True), None, scales, channels_first=True, **options
    )


def _convert_activation_range(graph: GraphBuilder, equation: Any, x: Any, max_activation: Any) -> Tensor:
    """Adds uint8 quantization and dequantization, which runtimes fuse with the adjacent convolutions."""
    scale = np.float32(max(max_activation, 1e-6) / 255)
    zero = np.uint8(0)
    quantized = graph.add_elementwise("QuantizeLinear", x, scale, zero)
    return graph.add_elementwise("DequantizeLinear", quantized, scale, zero)


LAYER_PRIMITIVE_RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convert_convolution,
    "reduce_window_max": _convert_max_pool,
    "reduce_window_sum": _convert_sum_pool,
}
LAYER_FUNCTION_RULES: dict[str, Callable[..., Any]] = {
    "mark_activation_range": _convert_activation_range,
    "space_to_depth": _convert_space_to_depth,
    "upsample_nearest": _convert_upsample_nearest,
}
