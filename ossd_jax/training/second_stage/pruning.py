"""Initializes a small refiner from the most important channels of a larger one."""

import itertools
from typing import Any

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.inference.weights import Weights, flatten_tree, unflatten_tree
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Variables, init_variables


def _validate_architecture(source: ModelConfig, config: ModelConfig) -> None:
    sizes = itertools.zip_longest(config.widths + config.depths, source.widths + source.depths, fillvalue=-1)
    if len(config.widths) != len(source.widths) or any(size > source_size for size, source_size in sizes):
        raise InputError(
            f"refiner.widths and refiner.depths must be at most {source.widths} and {source.depths}, "
            f"those of refiner.init, got {config.widths} and {config.depths}"
        )


def _rank_channels(arrays: dict[str, Any], producers: list[str], consumer: str) -> np.ndarray:
    """Returns the channels of a stage, by descending product of their batch norm scales and outgoing weights."""
    scales = sum(np.abs(arrays[f"params/backbone/{layer}/norm/scale"]) for layer in producers)
    kernel = arrays[f"params/backbone/{consumer}/conv/kernel"]
    outgoing_norms = np.sqrt((kernel.reshape(-1, np.size(scales), kernel.shape[-1]) ** 2).sum(axis=(0, 2)))
    return np.argsort(-scales * outgoing_norms)


def prune_refiner(source: Weights, config: ModelConfig, *, seed: int) -> Variables:
    """Returns variables for `config` whose convolutional stages are a subset of those of the refiner `source`.

    The layers after them depend on the crop size and the classes, so they are initialized randomly from `seed`.
    """
    _validate_architecture(source.config, config)
    source_arrays = flatten_tree(source.network_variables)
    arrays = flatten_tree(init_variables(config, seed))
    entry_layers = ["stem", *(f"down{level}" for level in range(1, len(config.widths))), "whole"]
    input_channels: Any = slice(None)
    for level, (width, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
        layers = [entry_layers[level], *(f"block{level}_{block}" for block in range(depth))]
        channels = np.sort(_rank_channels(source_arrays, layers, entry_layers[level + 1])[:width])
        for layer in layers:
            for key in [key for key in arrays if f"/{layer}/" in key]:
                array = source_arrays[key][..., channels]
                arrays[key] = array[:, :, input_channels] if key.endswith("kernel") else array
            input_channels = channels
    return unflatten_tree(arrays)
