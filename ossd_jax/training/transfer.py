"""Initializes a model from pretrained weights."""

import dataclasses
import fnmatch

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import normalize_class_name
from ossd_jax.inference.weights import Weights, flatten_tree, unflatten_tree
from ossd_jax.models.backbones import vgg
from ossd_jax.models.backbones.imagenet import load_timm_tensors
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Variables, create_backbone

# The fields of `ModelConfig` that may differ from those of the pretrained weights.
_TRANSFERABLE_KEYS = ("class_names", "gsd", "nms_threshold")


def transfer_variables(source: Weights, config: ModelConfig) -> Variables:
    """Returns the variables of `source`, with heads for the classes of `config`, which are matched by name."""
    for name, value in dataclasses.asdict(source.config).items():
        if name not in _TRANSFERABLE_KEYS and getattr(config, name) != value:
            raise InputError(f"model.{name} is {getattr(config, name)!r}, but the starting weights have {value!r}")
    source_names = [normalize_class_name(name) for name in source.config.class_names]
    target_names = [normalize_class_name(name) for name in config.class_names]
    first_class_channel = config.channels - len(config.class_names)
    arrays = flatten_tree(source.network_variables)
    for key in [key for key in arrays if key.startswith("params/head")]:
        leading_shape = arrays[key].shape[:-1]
        head = arrays[key].reshape(*leading_shape, -1, source.config.channels)
        source_classes = head[..., first_class_channel:]
        # Under a softmax the class logits also determine the score, so a new class starts from their mean.
        new_class = source_classes.mean(axis=-1)
        target_classes = [
            source_classes[..., source_names.index(name)] if name in source_names else new_class
            for name in target_names
        ]
        head = np.concatenate([head[..., :first_class_channel], np.stack(target_classes, axis=-1)], axis=-1)
        arrays[key] = head.reshape(*leading_shape, -1)
    return unflatten_tree(arrays)


def find_dropped_classes(source: ModelConfig, target: ModelConfig) -> list[str]:
    """Returns the class names of `source` that `target` lacks, in any spelling."""
    target_keys = {normalize_class_name(name) for name in target.class_names}
    return [name for name in source.class_names if normalize_class_name(name) not in target_keys]


def select_frozen_layers(variables: Variables, patterns: str) -> list[str]:
    """Returns the backbone layers in `variables` that match any of the comma-separated glob `patterns`."""
    layer_names = sorted(variables["params"]["backbone"])
    frozen_layers = []
    for pattern in filter(None, map(str.strip, patterns.split(","))):
        matching_layers = fnmatch.filter(layer_names, pattern)
        if not matching_layers:
            raise InputError(f"frozen has {pattern!r}, which matches none of the layers: {', '.join(layer_names)}")
        frozen_layers += matching_layers
    return frozen_layers


def load_imagenet_weights(variables: Variables, config: ModelConfig, source: str) -> Variables:
    """Returns the `variables` of `config`, with pretrained weights in the backbone layers that `source` covers.

    `source` is a Hugging Face name or a .safetensors file, which the backbone's `convert_pretrained_tensors` converts.
    """
    backbone = create_backbone(config)
    if not hasattr(backbone, "convert_pretrained_tensors"):
        raise InputError(f"model.backbone={config.backbone} takes no pretrained weights; pass --config.imagenet=''")
    if config.backbone == "vgg16" and config.depths != vgg.DEPTHS:
        raise InputError("ImageNet weights fit only the vgg16 backbone at its full depth; pass --config.imagenet=''")
    tensors = load_timm_tensors(source)
    try:
        collections = backbone.convert_pretrained_tensors(tensors)
    except (KeyError, IndexError, ValueError):
        collections = {}
    pretrained = flatten_tree({name: {"backbone": tree} for name, tree in collections.items()})
    if not pretrained:
        raise InputError(f"{source}: not pretrained weights for model.backbone={config.backbone}")
    arrays = flatten_tree(variables)
    for key, array in pretrained.items():
        if key not in arrays or arrays[key].shape != array.shape:
            raise InputError(
                f"{source}: does not fit model.backbone={config.backbone}, which has no {key} of shape {array.shape}; "
                "pass --config.imagenet=''"
            )
    return unflatten_tree(arrays | pretrained)
