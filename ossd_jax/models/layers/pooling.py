"""Max pooling. Training uses slices, because on a CPU the gradient of XLA's pooling costs several convolutions."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def _max_pool_axis(
    x: Float[Array, "..."], *, axis: int, window: int, stride: int, padding: tuple[int, int]
) -> Float[Array, "..."]:
    """Pools `x` along `axis` in groups of `stride`, so that each tap is an unstrided slice whose gradient is a pad."""
    output_size = (x.shape[axis] + sum(padding) - window) // stride + 1
    group_count = output_size + (window - 1) // stride
    padding_config = [(0, 0, 0)] * x.ndim
    padding_config[axis] = (padding[0], group_count * stride - x.shape[axis] - padding[0], 0)
    x = jax.lax.pad(x, jnp.array(-jnp.inf, x.dtype), padding_config)
    x = x.reshape(*x.shape[:axis], group_count, stride, *x.shape[axis + 1 :])
    phases = jnp.unstack(x, axis=axis + 1)
    taps = []
    for tap_index in range(window):
        group, phase = divmod(tap_index, stride)
        taps.append(jax.lax.slice_in_dim(phases[phase], group, group + output_size, axis=axis))
    return functools.reduce(lambda maximum, tap: jnp.where(tap > maximum, tap, maximum), taps)


def max_pool(
    x: Float[Array, "batch height width channels"], *, window: int, stride: int, padding: int | None = None, train: bool
) -> Float[Array, "batch rows columns channels"]:
    """Applies max pooling over square windows.

    Args:
        x: The feature map.
        window: The window height and width.
        stride: The distance between windows.
        padding: The padding on each side, or None for XLA's SAME.
        train: Whether to use the implementation with the faster gradient. The values are the same.
    """
    if padding is None:
        axis_padding = jax.lax.padtype_to_pads(x.shape[1:3], (window, window), (stride, stride), "SAME")
    else:
        axis_padding = [(padding, padding)] * 2
    if not train:
        return jnp.asarray(nn.max_pool(x, (window, window), (stride, stride), axis_padding))
    x = _max_pool_axis(x, axis=1, window=window, stride=stride, padding=axis_padding[0])
    return _max_pool_axis(x, axis=2, window=window, stride=stride, padding=axis_padding[1])
