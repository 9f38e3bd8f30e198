import dataclasses

import numpy as np
import pytest

from ossd_jax import InputError
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Network, init_variables
from ossd_jax.training.second_stage.pruning import prune_refiner

LARGE = ModelConfig(backbone="closeup", widths=(6, 8), depths=(1, 1), gsd=None, input_size=16)
SMALL = dataclasses.replace(LARGE, widths=(4, 5))


def compute_last_block(config, variables, images):
    _, state = Network(config).apply(variables, images, capture_intermediates=True)
    return state["intermediates"]["backbone"]["block1_0"]["__call__"][0]


def test_pruning_dead_channels_preserves_the_features():
    variables = init_variables(LARGE, 0)
    dead_channels = {"stem": [0, 3], "block0_0": [0, 3], "down1": [1, 2, 6], "block1_0": [1, 2, 6]}
    for layer, channels in dead_channels.items():
        norm = variables["params"]["backbone"][layer]["norm"]
        norm["scale"] = norm["scale"].at[np.array(channels)].set(0)
    images = np.random.default_rng(0).integers(256, size=(2, 8, 16, 3), dtype=np.uint8)

    pruned = prune_refiner(Weights(LARGE, variables), SMALL, seed=1)

    expected = compute_last_block(LARGE, variables, images)[..., np.array([0, 3, 4, 5, 7])]
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(compute_last_block(SMALL, pruned, images), expected, atol=1e-5)


def test_pruning_rejects_a_wider_network():
    with pytest.raises(InputError, match=r"at most \(4, 5\)"):
        prune_refiner(Weights(SMALL, {}), LARGE, seed=0)
