import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy

from ossd_jax.errors import InputError
from ossd_jax.models.backbones import vgg
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Network
from ossd_jax.models.priors import generate_prior_boxes
from ossd_jax.training.transfer import load_imagenet_weights


def make_tang_config(size):
    options = {"head_kernel": 3, "priors": "ssd_cells", "heading": "raw", "scoring": "softmax"}
    return ModelConfig(("car",), "vgg16", vgg.WIDTHS, vgg.DEPTHS, gsd=None, input_size=size, **options)


def trace_network_shapes(size):
    images = jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)
    return jax.eval_shape(Network(make_tang_config(size)).init_with_output, jax.random.key(0), images)


@pytest.mark.parametrize("size", [257, 300, 512])
def test_vgg_network_has_seven_outputs_per_prior(size):
    assert trace_network_shapes(size)[0].shape == (
        1,
        len(generate_prior_boxes(make_tang_config(size), size, size)),
        2 + 5,
    )


def test_vgg_layers_match_vgg16_and_ssd():
    params = trace_network_shapes(300)[1]["params"]
    conv_layers = [
        params["backbone"][f"conv{s}_{n + 1}"] for s, depth in enumerate([2, 2, 3, 3, 3], 1) for n in range(depth)
    ]
    assert sum(leaf.size for leaf in jax.tree.leaves(conv_layers)) == 14_714_688  # VGG-16 without its dense layers.
    heads = [params[f"head{level}"]["kernel"].shape for level in range(6)]
    assert heads == [(3, 3, channels, 42) for channels in (512, 1024, 512, 256, 256, 256)]


def test_timm_tensors_initialize_every_layer_up_to_fc7(tmp_path):
    # A VGG-16 of one eighth the width, with timm's names.
    rng = np.random.default_rng(0)
    widths = [3] + [8] * 2 + [16] * 2 + [32] * 3 + [64] * 6
    timm_indices = [0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28]
    layers = {f"features.{timm_index}": (widths[i + 1], widths[i], 3, 3) for i, timm_index in enumerate(timm_indices)}
    layers |= {"pre_logits.fc1": (512, 64, 7, 7), "pre_logits.fc2": (512, 512, 1, 1)}
    tensors = {f"{name}.weight": rng.random(shape) for name, shape in layers.items()}
    tensors |= {f"{name}.bias": rng.random(shape[0]) for name, shape in layers.items()}
    path = tmp_path / "vgg.safetensors"
    safetensors.numpy.save_file(tensors, path)

    config = dataclasses.replace(make_tang_config(300), widths=(8, 16, 32, 64, 64))
    initial_variables = jax.eval_shape(Network(config).init, jax.random.key(0), np.zeros((1, 300, 300, 3), np.uint8))
    pretrained_variables = load_imagenet_weights(initial_variables, config, str(path))
    loaded = pretrained_variables["params"]["backbone"]
    assert jax.tree.map(np.shape, pretrained_variables) == jax.tree.map(np.shape, initial_variables)
    assert sum(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(pretrained_variables)) == 2 * 15
    assert loaded["conv4_1"]["kernel"][0, 2, 5, 7] == tensors["features.17.weight"][7, 5, 0, 2]
    assert loaded["fc6"]["kernel"][1, 2, 5, 7] == tensors["pre_logits.fc1.weight"][28, 5, 3, 6]
    assert loaded["fc7"]["kernel"][0, 0, 5, 7] == tensors["pre_logits.fc2.weight"][28, 20, 0, 0]

    with pytest.raises(InputError, match="does not fit"):
        load_imagenet_weights(trace_network_shapes(300)[1], make_tang_config(300), str(path))
    path.write_bytes(b"truncated")
    with pytest.raises(InputError, match="corrupt"):
        load_imagenet_weights(initial_variables, config, str(path))


def test_config_rejects_input_too_small_for_six_feature_maps():
    with pytest.raises(InputError, match="257"):
        make_tang_config(256)
