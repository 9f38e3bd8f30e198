"""The second stage of Tang's baseline: a classifier of eight directions, based on Zeiler and Fergus's network."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, UInt8

from ossd_jax.geometry.angles import ANGLE_ENCODINGS
from ossd_jax.models.layers.pooling import max_pool

DIRECTION_ENCODING = ANGLE_ENCODINGS["bins"]
CROP_SIZE = 96


class _ConvSpec(NamedTuple):
    features: int
    """At `_REFERENCE_WIDTH`."""
    kernel_size: int
    stride: int = 1
    has_pooling: bool = False


_REFERENCE_WIDTH = 96
_CONV_LAYERS = (
    _ConvSpec(96, kernel_size=7, stride=2, has_pooling=True),
    _ConvSpec(256, kernel_size=5, stride=2, has_pooling=True),
    _ConvSpec(384, kernel_size=3),
    _ConvSpec(384, kernel_size=3),
    _ConvSpec(256, kernel_size=3, has_pooling=True),
)
_DENSE_FEATURES = 1024


class DirectionClassifier(nn.Module):
    """Maps RGB crops of `CROP_SIZE` pixels to direction logits, which `DIRECTION_ENCODING` decodes."""

    width: int = _REFERENCE_WIDTH
    """Channels of the first layer. The other layers scale in proportion."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch size size 3"], *, train: bool = False) -> Float[Array, "batch 8"]:
        kernel_init = nn.initializers.he_normal()
        x = images.astype(jnp.float32) / 64 - 2
        for index, spec in enumerate(_CONV_LAYERS, start=1):
            conv = nn.Conv(
                self.width * spec.features // _REFERENCE_WIDTH,
                kernel_size=(spec.kernel_size,) * 2,
                strides=spec.stride,
                kernel_init=kernel_init,
                name=f"conv{index}",
            )
            x = nn.relu(conv(x))
            if spec.has_pooling:
                x = max_pool(x, window=3, stride=2, train=train)
        x = x.reshape(len(x), -1)
        dense_features = self.width * _DENSE_FEATURES // _REFERENCE_WIDTH
        for name in ("fc6", "fc7"):
            x = nn.relu(nn.Dense(dense_features, kernel_init=kernel_init, name=name)(x))
        return nn.Dense(DIRECTION_ENCODING.size, kernel_init=nn.initializers.normal(0.01), name="head")(x)
