"""The backbones of the pretrained models.

They use only dense convolutions, because XLA runs depthwise ones a hundred times slower on a CPU. They start from
4 x 4 patches, because a convolution over three channels leaves most of the vector units idle.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Shaped, UInt8

from ossd_jax.models.backbones import FeatureMap
from ossd_jax.models.layers.convolution import (
    CHANNELS_LAST,
    convolve_float32,
    convolve_mixed_precision,
    create_conv_layer,
)

_BATCH_NORM_EPSILON = 1e-5


class ConvNorm(nn.Module):
    """A convolution and batch norm, plus the input if `residual`. At inference they fold into one convolution."""

    features: int
    kernel_size: int = 3
    stride: int = 1
    residual: bool = False
    mixed_precision: bool = False

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        if not train and not self.is_initializing():
            return self._apply_folded(x)
        conv = create_conv_layer(
            self.features,
            self.kernel_size,
            mixed_precision=self.mixed_precision,
            strides=self.stride,
            use_bias=False,
            name="conv",
        )
        norm = nn.BatchNorm(use_running_average=not train, momentum=0.98, epsilon=_BATCH_NORM_EPSILON, name="norm")
        y = norm(conv(x))
        return x + y if self.residual else y

    def _apply_folded(self, x: FeatureMap) -> FeatureMap:
        params = self.variables["params"]
        statistics = self.variables["batch_stats"]["norm"]
        scale = params["norm"]["scale"] * (statistics["var"] + _BATCH_NORM_EPSILON) ** -0.5
        kernel = params["conv"]["kernel"] * scale
        if self.residual:
            identity = np.eye(self.features, dtype=np.float32)[None, None]
            kernel += np.pad(identity, [(1, 1), (1, 1), (0, 0), (0, 0)])
        convolve: Any = convolve_mixed_precision if self.mixed_precision else convolve_float32
        y = convolve(x, kernel, (self.stride, self.stride), "SAME", dimension_numbers=CHANNELS_LAST)
        bias = params["norm"]["bias"] - statistics["mean"] * scale
        return y + bias


# The next three functions are jitted so that their names appear in the jaxpr, where the ONNX exporter matches them.
@jax.jit
def space_to_depth(
    images: Shaped[Array, "batch height width channels"],
) -> Shaped[Array, "batch height//4 width//4 16*channels"]:
    """Moves each 4 x 4 patch of `images` into the channel axis."""
    batch_size, height, width, channels = images.shape
    patches = images.reshape(batch_size, height // 4, 4, width // 4, 4 * channels)
    return patches.transpose(0, 1, 3, 2, 4).reshape(batch_size, height // 4, width // 4, 16 * channels)


@jax.jit
def upsample_nearest(x: Float[Array, "batch rows columns features"]) -> Float[Array, "batch 2*rows 2*columns features"]:
    """Doubles the height and width of `x` by nearest-neighbour interpolation."""
    return jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)


@jax.jit
def mark_activation_range(x: FeatureMap, max_value: Float[Array, ""]) -> FeatureMap:
    """Returns `x`, marked as ranging from 0 to about `max_value` so that an engine can quantize it to 8 bits."""
    return x


class CompactBackbone(nn.Module):
    """One feature map at stride 8, to which the coarser stages are added for context.

    The input height and width must be multiples of the coarsest stride.
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    mixed_precision: bool = False

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        conv_norm = functools.partial(ConvNorm, mixed_precision=self.mixed_precision)
        stage_outputs = self._apply_stages(images, train=train)
        x = stage_outputs[-1]
        for level in range(len(stage_outputs) - 2, 0, -1):
            context = conv_norm(self.widths[level], kernel_size=1, name=f"up{level}")(x, train=train)
            x = self._apply_relu(stage_outputs[level] + upsample_nearest(context), range_name=f"sum{level}")
        x = conv_norm(self.widths[1], residual=True, name="mix")(x, train=train)
        return [self._apply_relu(x, range_name="mixed")]

    def _apply_stages(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        """Returns the output of each stage, at strides 4, 8, 16 and so on."""
        conv_norm = functools.partial(ConvNorm, mixed_precision=self.mixed_precision)
        x = space_to_depth(images).astype(jnp.float32) / 64 - 2
        stage_outputs = []
        for level, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if level == 0:
                x = conv_norm(width, kernel_size=1, name="stem")(x, train=train)
            else:
                x = conv_norm(width, stride=2, name=f"down{level}")(x, train=train)
            x = self._apply_relu(x, range_name=f"entry{level}")
            for block in range(depth):
                x = conv_norm(width, residual=True, name=f"block{level}_{block}")(x, train=train)
                x = self._apply_relu(x, range_name=f"after{level}_{block}")
            stage_outputs.append(x)
        return stage_outputs

    def _apply_relu(self, x: FeatureMap, *, range_name: str) -> FeatureMap:
        """Applies ReLU. The activation range is `range_name` in the collection `peaks`.

        If that collection is mutable, it receives the maximum of each image. Otherwise a stored range marks the output.
        """
        x = nn.relu(x)
        if self.is_mutable_collection("peaks") and not self.is_initializing():
            self.put_variable("peaks", range_name, x.max(axis=(1, 2, 3)))
        elif self.has_variable("peaks", range_name):
            x = mark_activation_range(x, self.get_variable("peaks", range_name))
        return x


class RoiBackbone(CompactBackbone):
    """A 1 x 1 feature map of an RoI crop, from a fully connected layer over the last stage."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        x = self._apply_stages(images, train=train)[-1].reshape(len(images), 1, 1, -1)
        x = ConvNorm(self.widths[-1], kernel_size=1, name="whole")(x, train=train)
        return [self._apply_relu(x, range_name="seen")]
