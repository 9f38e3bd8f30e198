"""The backbone of Tang's models: VGG-16 without its classifier, and the extra layers of Liu's SSD."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from jax import Array
from jaxtyping import UInt8

from ossd_jax.models.backbones import FeatureMap
from ossd_jax.models.backbones.imagenet import normalize_images
from ossd_jax.models.layers.convolution import create_conv_layer
from ossd_jax.models.layers.pooling import max_pool

WIDTHS = (64, 128, 256, 512, 512)
DEPTHS = (2, 2, 3, 3, 3)
HUB_NAME = "timm/vgg16.tv_in1k"


class Vgg(nn.Module):
    """Six feature maps: conv4_3, fc7, and conv8_2 to conv11_2. The extra layers scale with the last of `widths`."""

    widths: tuple[int, ...] = WIDTHS
    depths: tuple[int, ...] = DEPTHS
    mixed_precision: bool = False

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        x = normalize_images(images)
        feature_maps = []
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True), start=1):
            for layer in range(1, depth + 1):
                x = self._apply_conv_relu(x, width, name=f"conv{stage}_{layer}")
            if stage == 4:
                # L2 normalization, because these activations are far larger than those of the later feature maps.
                scale = self.param("conv4_scale", nn.initializers.constant(20.0), (width,))
                feature_maps.append(x * jax.lax.rsqrt((x**2).sum(axis=-1, keepdims=True) + 1e-10) * scale)
            window, stride = (2, 2) if stage < 5 else (3, 1)
            x = max_pool(x, window=window, stride=stride, train=train)

        width = self.widths[-1]
        x = self._apply_conv_relu(x, 2 * width, kernel_dilation=6, name="fc6")
        x = self._apply_conv_relu(x, 2 * width, kernel_size=1, name="fc7")
        feature_maps.append(x)
        for stage, features, stride in [(8, width, 2), (9, width // 2, 2), (10, width // 2, 1), (11, width // 2, 1)]:
            x = self._apply_conv_relu(x, features // 2, kernel_size=1, name=f"conv{stage}_1")
            x = self._apply_conv_relu(x, features, strides=stride, padding=stride - 1, name=f"conv{stage}_2")
            feature_maps.append(x)
        return feature_maps

    def _apply_conv_relu(self, x: FeatureMap, features: int, *, kernel_size: int = 3, **options: Any) -> FeatureMap:
        kernel_init = nn.initializers.he_normal()
        conv = create_conv_layer(
            features, kernel_size, mixed_precision=self.mixed_precision, kernel_init=kernel_init, **options
        )
        return nn.relu(conv(x))

    @nn.nowrap
    def convert_pretrained_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the variables up to fc7, from the `tensors` of timm's VGG-16."""
        return {"params": convert_timm_tensors(tensors)}


def convert_timm_tensors(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Converts the `tensors` of timm's VGG-16 to the parameters of `Vgg` up to fc7.

    As in Liu's SSD, the two dense layers become convolutions by keeping every fourth unit, and every third tap of fc6.
    """
    layers = {}
    timm_index = 0
    for stage, depth in enumerate(DEPTHS, start=1):
        for layer in range(1, depth + 1):
            prefix = f"features.{timm_index}"
            layers[f"conv{stage}_{layer}"] = tensors[f"{prefix}.weight"], tensors[f"{prefix}.bias"]
            timm_index += 2  # timm also numbers the ReLU and pooling layers.
        timm_index += 1
    layers["fc6"] = tensors["pre_logits.fc1.weight"][::4, :, ::3, ::3], tensors["pre_logits.fc1.bias"][::4]
    layers["fc7"] = tensors["pre_logits.fc2.weight"][::4, ::4], tensors["pre_logits.fc2.bias"][::4]
    return {
        name: {"kernel": kernel.transpose(2, 3, 1, 0).copy(), "bias": bias.copy()}
        for name, (kernel, bias) in layers.items()
    }
