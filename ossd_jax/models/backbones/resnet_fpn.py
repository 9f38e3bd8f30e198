"""ResNet-18 and ResNet-50 with the top-down pathway of a feature pyramid network (FPN; Lin et al., 2017)."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from jax import Array
from jaxtyping import UInt8

from ossd_jax.models.backbones import FeatureMap
from ossd_jax.models.backbones.compact import ConvNorm, upsample_nearest
from ossd_jax.models.backbones.resnet import ResNet18, convert_timm_tensors


class ResNet18Fpn(ResNet18):
    """The finest level of the pyramid, at stride 8. At a known gsd vehicles vary little in size, so one is enough."""

    pyramid_width: int = 128

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        def apply_conv_norm(x: FeatureMap, *, kernel_size: int, name: str) -> FeatureMap:
            layer = ConvNorm(self.pyramid_width, kernel_size, mixed_precision=self.mixed_precision, name=name)
            return layer(x, train=train)

        stage_outputs = self._apply_stages(images, train=train)
        x = apply_conv_norm(stage_outputs[-1], kernel_size=1, name=f"lateral{self.stage_count}")
        for stage in range(self.stage_count - 1, 1, -1):
            x = apply_conv_norm(stage_outputs[stage - 1], kernel_size=1, name=f"lateral{stage}") + upsample_nearest(x)
        return [nn.relu(apply_conv_norm(x, kernel_size=3, name="output"))]

    @nn.nowrap
    def convert_pretrained_tensors(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the variables of the ResNet's layers, from the `tensors` of timm's model."""
        return convert_timm_tensors(tensors, stage_count=self.stage_count)


class ResNet50Fpn(ResNet18Fpn):
    """The same pyramid on ResNet-50."""

    block_counts: tuple[int, ...] = (3, 4, 6, 3)
    has_bottlenecks: bool = True
    pyramid_width: int = 256
