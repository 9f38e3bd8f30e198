"""Mixed-precision convolution: products in bfloat16, with float32 weights, inputs and outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
# With fewer output features, im2col costs a CPU more time than the faster matrix product saves.
_MIN_IM2COL_FEATURES = 96

type _Input = Float[Array, "batch height width in_features"]
type _Kernel = Float[Array, "kernel_height kernel_width in_features out_features"]
type _Output = Float[Array, "batch rows columns out_features"]
type _Patches = Float[Array, "batch rows columns patch_size"]
type _Padding = Sequence[tuple[int, int]]
type _Residuals = tuple[_Input, _Kernel, _Patches]


def _multiply_in_bfloat16(a: Float[Array, "n k"], b: Float[Array, "k m"]) -> Float[Array, "n m"]:
    return jnp.dot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _extract_patches(
    x: _Input, *, kernel_size: Sequence[int], strides: Sequence[int], padding: _Padding, dilation: Sequence[int]
) -> _Patches:
    """Returns the values of `x` under the kernel at each output position (im2col)."""
    # The barrier keeps XLA from repeating the bounds check of the padding for every tap.
    x = jax.lax.optimization_barrier(jnp.pad(x, [(0, 0), *padding, (0, 0)]))
    row_slices, column_slices = (
        [slice(tap * rate, size - (tap_count - 1 - tap) * rate, stride) for tap in range(tap_count)]
        for size, tap_count, stride, rate in zip(x.shape[1:3], kernel_size, strides, dilation, strict=True)
    )
    return jnp.concatenate([x[:, rows, columns] for rows in row_slices for columns in column_slices], axis=-1)


def _compute_dilated_size(kernel: _Kernel, dilation: Sequence[int]) -> list[int]:
    """Returns the height and width of the input window that `kernel` covers at `dilation`."""
    return [(tap_count - 1) * rate + 1 for tap_count, rate in zip(kernel.shape[:2], dilation, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _convolve_im2col(
    x: _Input, kernel: _Kernel, strides: Sequence[int], padding: _Padding, dilation: Sequence[int]
) -> _Output:
    """Convolves by a matrix product, which on a CPU is faster in bfloat16. XLA's convolution is not."""
    y, _ = _convolve_im2col_fwd(x, kernel, strides, padding, dilation)
    return y


def _convolve_im2col_fwd(
    x: _Input, kernel: _Kernel, strides: Sequence[int], padding: _Padding, dilation: Sequence[int]
) -> tuple[_Output, _Residuals]:
    patches = _extract_patches(
        x.astype(jnp.bfloat16), kernel_size=kernel.shape[:2], strides=strides, padding=padding, dilation=dilation
    )
    patch_size = patches.shape[-1]
    y = _multiply_in_bfloat16(patches.reshape(-1, patch_size), kernel.reshape(patch_size, -1))
    return y.reshape(*patches.shape[:-1], -1), (x, kernel, patches)


def _convolve_im2col_bwd(
    strides: Sequence[int], padding: _Padding, dilation: Sequence[int], residuals: _Residuals, dy: _Output
) -> tuple[_Input, _Kernel]:
    x, kernel, patches = residuals
    flat_dy = dy.reshape(-1, dy.shape[-1])
    # Without the barrier XLA would transpose `patches` instead, which is nine times as large.
    transposed_dy = jax.lax.optimization_barrier(flat_dy.astype(jnp.bfloat16).T)
    transposed_dkernel = _multiply_in_bfloat16(transposed_dy, patches.reshape(len(flat_dy), -1))
    if strides == (1, 1):
        transposed_padding = tuple(
            (size - 1 - before, size - 1 - after)
            for size, (before, after) in zip(_compute_dilated_size(kernel, dilation), padding, strict=True)
        )
        dx = _convolve_im2col(dy, kernel[::-1, ::-1].swapaxes(2, 3), strides, transposed_padding, dilation)
    else:
        extract_patches = functools.partial(
            _extract_patches, kernel_size=kernel.shape[:2], strides=strides, padding=padding, dilation=dilation
        )
        _, scatter_patches = jax.vjp(extract_patches, x)
        dpatches = _multiply_in_bfloat16(flat_dy, kernel.reshape(-1, flat_dy.shape[-1]).T)
        (dx,) = scatter_patches(dpatches.reshape(patches.shape))
    return dx, transposed_dkernel.T.reshape(kernel.shape)


_convolve_im2col.defvjp(_convolve_im2col_fwd, _convolve_im2col_bwd)


def convolve_mixed_precision(
    x: _Input,
    kernel: _Kernel,
    strides: Sequence[int],
    padding: Any,
    *,
    rhs_dilation: Sequence[int] = (1, 1),
    **options: Any,
) -> _Output:
    """Convolves `x` with `kernel` in bfloat16, where that is faster than float32.

    The arguments are those of `jax.lax.conv_general_dilated`, limited to `CHANNELS_LAST` and one feature group.
    """
    convolve_xla: Any = functools.partial(
        jax.lax.conv_general_dilated, window_strides=strides, padding=padding, rhs_dilation=rhs_dilation, **options
    )
    if jax.default_backend() != "cpu":
        return convolve_xla(x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)).astype(jnp.float32)
    if kernel.shape[-1] < _MIN_IM2COL_FEATURES:
        return convolve_xla(x, kernel)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], _compute_dilated_size(kernel, rhs_dilation), strides, padding)
    return _convolve_im2col(x, kernel, tuple(strides), tuple(map(tuple, padding)), tuple(rhs_dilation))


def convolve_float32(x: Array, kernel: _Kernel, strides: Sequence[int], padding: Any, **options: Any) -> Array:
    """Convolves `x` with `kernel`. The arguments are those of `convolve_mixed_precision`.

    On a CPU, XLA takes twenty times as long on a feature map smaller than its kernel, so that becomes a product.
    """
    is_small = min(x.shape[1:3]) < kernel.shape[0] and tuple(options.get("rhs_dilation") or (1, 1)) == (1, 1)

    def convolve_xla(x: Array, kernel: _Kernel) -> Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    if not is_small or padding != "SAME" or options.get("feature_group_count", 1) > 1:
        return convolve_xla(x, kernel)

    def multiply_patches(x: Array, kernel: _Kernel) -> Array:
        pads = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
        patches = _extract_patches(x, kernel_size=kernel.shape[:2], strides=strides, padding=pads, dilation=(1, 1))
        return patches @ kernel.reshape(-1, kernel.shape[-1])

    # The trace holds both branches, and the ONNX export takes the default one.
    return jax.lax.platform_dependent(x, kernel, cpu=multiply_patches, default=convolve_xla)


def create_conv_layer(features: int, kernel_size: int, *, mixed_precision: bool, **options: Any) -> nn.Conv:
    """Creates a square convolution layer.

    Args:
        features: The number of output channels.
        kernel_size: The kernel height and width.
        mixed_precision: Whether to use `convolve_mixed_precision`. The parameters are the same either way.
        **options: Passed to `nn.Conv`.
    """
    convolve = convolve_mixed_precision if mixed_precision else convolve_float32
    return nn.Conv(features, (kernel_size, kernel_size), conv_general_dilated=convolve, **options)


def resolve_mixed_precision(setting: bool | None = None) -> bool:
    """Returns `setting`, or if it is None, True on accelerators only: a CPU without bfloat16 units would be slower."""
    return jax.default_backend() != "cpu" if setting is None else setting
