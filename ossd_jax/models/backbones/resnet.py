"""ResNets (He et al.) without their classifier. Layer names and padding match timm's, so that its weights load."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from flax import traverse_util
from jax import Array
from jaxtyping import UInt8

from ossd_jax.models.backbones import FeatureMap
from ossd_jax.models.backbones.imagenet import load_timm_tensors, normalize_images
from ossd_jax.models.layers.convolution import create_conv_layer
from ossd_jax.models.layers.pooling import max_pool

HUB_NAME = "timm/resnet18.a1_in1k"

_FLAX_NAMES = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}
"""The Flax collection and name of each PyTorch batch norm tensor."""


def _apply_batch_norm(x: FeatureMap, *, name: str, train: bool) -> FeatureMap:
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, name=name)(x)


class ResNet18(nn.Module):
    """Maps RGB images to the feature map of each stage, at strides 4, 8, 16 and 32."""

    width: int = 64
    """Channels of the first stage. Each later stage doubles them."""
    stage_count: int = 4
    mixed_precision: bool = False
    block_counts: tuple[int, ...] = (2, 2, 2, 2)
    """Residual blocks in each stage."""
    has_bottlenecks: bool = False
    """Whether the blocks are those of ResNet-50, which output four times the stage's channels."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        return self._apply_stages(images, train=train)

    def _apply_stages(self, images: UInt8[Array, "batch height width 3"], *, train: bool) -> list[FeatureMap]:
        x = self._apply_conv(normalize_images(images), self.width, kernel_size=7, stride=2, name="conv1")
        x = nn.relu(_apply_batch_norm(x, name="bn1", train=train))
        x = max_pool(x, window=3, stride=2, padding=1, train=train)
        feature_maps = []
        for stage in range(self.stage_count):
            features = self.width * 2**stage
            for block in range(self.block_counts[stage]):
                stride = 2 if stage and not block else 1
                x = self._apply_block(x, features, stride=stride, name=f"layer{stage + 1}.{block}", train=train)
            feature_maps.append(x)
        return feature_maps

    def _apply_conv(self, x: FeatureMap, features: int, *, kernel_size: int, stride: int, name: str) -> FeatureMap:
        conv = create_conv_layer(
            features,
            kernel_size,
            mixed_precision=self.mixed_precision,
            strides=stride,
            padding=kernel_size // 2,
            use_bias=False,
            kernel_init=nn.initializers.he_normal(),
            name=name,
        )
        return conv(x)

    def _apply_block(self, x: FeatureMap, features: int, *, stride: int, name: str, train: bool) -> FeatureMap:
        # Each layer is (output channels, kernel size, stride).
        if self.has_bottlenecks:
            layers = [(features, 1, 1), (features, 3, stride), (4 * features, 1, 1)]
        else:
            layers = [(features, 3, stride), (features, 3, 1)]
        y = x
        for index, (channels, kernel_size, layer_stride) in enumerate(layers, start=1):
            y = self._apply_conv(y, channels, kernel_size=kernel_size, stride=layer_stride, name=f"{name}.conv{index}")
            y = _apply_batch_norm(y, name=f"{name}.bn{index}", train=train)
            y = nn.relu(y) if index < len(layers) else y
        if x.shape != y.shape:
            x = self._apply_conv(x, y.shape[-1], kernel_size=1, stride=stride, name=f"{name}.downsample.0")
            x = _apply_batch_norm(x, name=f"{name}.downsample.1", train=train)
        return nn.relu(x + y)


def convert_timm_tensors(tensors: Mapping[str, Any], *, stage_count: int = 4) -> dict[str, Any]:
    """Converts the `tensors` of a timm ResNet to the `params` and `batch_stats` of a `ResNet18` with `stage_count`."""
    included_modules = {"conv1", "bn1", *(f"layer{stage + 1}" for stage in range(stage_count))}
    flat_variables = {}
    for key, tensor in tensors.items():
        layer_name, tensor_name = key.rsplit(".", 1)
        if key.split(".")[0] not in included_modules or tensor_name not in _FLAX_NAMES:
            continue
        if tensor.ndim == 4:
            flat_variables["params", layer_name, "kernel"] = tensor.transpose(2, 3, 1, 0).copy()
        else:
            collection, variable_name = _FLAX_NAMES[tensor_name]
            flat_variables[collection, layer_name, variable_name] = tensor.copy()
    return dict(traverse_util.unflatten_dict(flat_variables))


def load_imagenet_variables(*, stage_count: int = 4) -> dict[str, Any]:
    """Returns the ImageNet variables of the first `stage_count` stages, downloading them on first use."""
    return convert_timm_tensors(load_timm_tensors(HUB_NAME), stage_count=stage_count)
