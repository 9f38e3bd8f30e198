"""The oracle is ResNet-18 implemented in NumPy, in PyTorch's layout and with timm's tensor names."""

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ossd_jax.models.backbones.resnet import ResNet18, convert_timm_tensors
from ossd_jax.models.backbones.resnet_fpn import ResNet18Fpn, ResNet50Fpn


class ReferenceResNet:
    """Generates random tensors during the forward pass, and records them in `tensors`."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.tensors = {"fc.weight": np.zeros((1000, 32)), "bn1.num_batches_tracked": np.array(7)}

    def apply_conv(self, x, name, features, kernel_size, stride):
        weight = self.rng.normal(0, 1 / kernel_size / len(x) ** 0.5, (features, len(x), kernel_size, kernel_size))
        self.tensors[f"{name}.weight"] = weight.astype(np.float32)
        return np.einsum("chwij,fcij->fhw", extract_windows(x, kernel_size, stride), weight)

    def apply_norm(self, x, name):
        values = self.rng.uniform(0.5, 1.5, (4, len(x))).astype(np.float32)
        for tensor_name, value in zip(["weight", "bias", "running_mean", "running_var"], values, strict=True):
            self.tensors[f"{name}.{tensor_name}"] = value
        weight, bias, mean, variance = values[..., None, None]
        return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias

    def apply_stem(self, image):
        x = ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
        return extract_windows(self.apply_norm(self.apply_conv(x, "conv1", 4, 7, 2), "bn1").clip(0), 3, 2).max(
            axis=(-2, -1)
        )

    def __call__(self, image):
        x = self.apply_stem(image)
        for layer, features in enumerate([4, 8, 16, 32], start=1):
            for block in range(2):
                name = f"layer{layer}.{block}"
                stride = 1 if len(x) == features else 2
                y = self.apply_norm(self.apply_conv(x, f"{name}.conv1", features, 3, stride), f"{name}.bn1").clip(0)
                y = self.apply_norm(self.apply_conv(y, f"{name}.conv2", features, 3, 1), f"{name}.bn2")
                if stride == 2:
                    x = self.apply_norm(
                        self.apply_conv(x, f"{name}.downsample.0", features, 1, 2), f"{name}.downsample.1"
                    )
                x = (x + y).clip(0)
            yield x.transpose(1, 2, 0)


def extract_windows(x, kernel_size, stride):
    padded = np.pad(x, [(0, 0), (kernel_size // 2,) * 2, (kernel_size // 2,) * 2])
    return sliding_window_view(padded, (kernel_size, kernel_size), axis=(1, 2))[:, ::stride, ::stride]


@pytest.mark.parametrize("stage_count", [3, 4])
def test_resnet_matches_numpy_reference_with_timm_tensors(stage_count):
    image = np.random.default_rng(1).integers(0, 256, (64, 45, 3), np.uint8)
    reference = ReferenceResNet()
    expected = list(reference(image))[:stage_count]
    variables = convert_timm_tensors(reference.tensors, stage_count=stage_count)
    network = ResNet18(width=4, stage_count=stage_count)
    expected_variables = jax.eval_shape(lambda: network.init(jax.random.key(0), image[None], train=False))
    assert jax.tree.structure(variables) == jax.tree.structure(expected_variables)
    feature_maps = jax.jit(lambda variables: network.apply(variables, image[None], train=False))(variables)
    for actual_map, expected_map in zip(feature_maps, expected, strict=True):
        np.testing.assert_allclose(actual_map[0], expected_map, rtol=1e-3, atol=1e-3)


def test_bottleneck_block_matches_numpy_reference():
    """timm's ResNet-50 has the stride on the 3 x 3 convolution, and projects the shortcut of the first stage too."""
    image = np.random.default_rng(1).integers(0, 256, (32, 32, 3), np.uint8)
    reference = ReferenceResNet()
    x = reference.apply_stem(image)
    for name, features, stride in [("layer1.0", 4, 1), ("layer2.0", 8, 2)]:
        y = reference.apply_norm(reference.apply_conv(x, f"{name}.conv1", features, 1, 1), f"{name}.bn1").clip(0)
        y = reference.apply_norm(reference.apply_conv(y, f"{name}.conv2", features, 3, stride), f"{name}.bn2").clip(0)
        y = reference.apply_norm(reference.apply_conv(y, f"{name}.conv3", 4 * features, 1, 1), f"{name}.bn3")
        shortcut = reference.apply_conv(x, f"{name}.downsample.0", 4 * features, 1, stride)
        x = (y + reference.apply_norm(shortcut, f"{name}.downsample.1")).clip(0)
    network = ResNet18(width=4, stage_count=2, block_counts=(1, 1), has_bottlenecks=True)
    variables = convert_timm_tensors(reference.tensors)
    actual = jax.jit(lambda variables: network.apply(variables, image[None], train=False))(variables)[-1]
    np.testing.assert_allclose(actual[0], x.transpose(1, 2, 0), rtol=1e-3, atol=1e-3)


# torchvision's parameter counts, less the classifier's weights and biases.
@pytest.mark.parametrize(
    ("network", "expected_count"), [(ResNet18Fpn(), 11_689_512 - 513_000), (ResNet50Fpn(), 25_557_032 - 2_049_000)]
)
def test_resnet_pyramid_has_published_parameter_count_and_stride_8(network, expected_count):
    images = np.zeros((1, 96, 128, 3), np.uint8)
    feature_maps, shapes = jax.eval_shape(lambda: network.init_with_output(jax.random.key(0), images, train=False))
    layers = [layer for name, layer in shapes["params"].items() if not name.startswith(("lateral", "output"))]
    assert sum(leaf.size for leaf in jax.tree.leaves(layers)) == expected_count
    assert [feature_map.shape[1:3] for feature_map in feature_maps] == [(12, 16)]
