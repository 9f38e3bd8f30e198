import numpy as np
import pytest

from ossd_jax.models.config import ModelConfig
from ossd_jax.models.priors import compute_feature_map_sizes, generate_prior_boxes


def make_ssd_config(size, priors="ssd_cells"):
    return ModelConfig(backbone="vgg16", widths=(8,) * 5, depths=(1,) * 5, priors=priors, gsd=None, input_size=size)


def test_ssd300_has_published_feature_maps_and_six_priors_per_cell():
    assert compute_feature_map_sizes(make_ssd_config(300), 300) == [38, 19, 10, 5, 3, 1]
    assert generate_prior_boxes(make_ssd_config(300), 300, 300).shape == (6 * (1444 + 361 + 100 + 25 + 9 + 1), 4)


def test_prior_centres_follow_equation_2():
    # Column 3 of row 2 on the 64 x 64 map, then the first cell of the 32 x 32 map.
    priors = generate_prior_boxes(make_ssd_config(512), 512, 512)
    assert priors[6 * (2 * 64 + 3) :][:6, :2].tolist() == [[28, 20]] * 6
    assert priors[6 * 64 * 64, :2].tolist() == [8, 8]
    assert generate_prior_boxes(make_ssd_config(300), 300, 300)[-1, :2].tolist() == [150, 150]


def test_ssd_cells_priors_have_scale_of_one_and_a_half_cells():
    # 12 px, multiplied and divided by sqrt(2) and sqrt(3); the sixth size is sqrt(12 * 24).
    expected = [[12, 12], [16.971, 8.485], [20.785, 6.928], [8.485, 16.971], [6.928, 20.785], [16.971, 16.971]]
    np.testing.assert_allclose(generate_prior_boxes(make_ssd_config(512), 512, 512)[:6, 2:], expected, atol=1e-3)


def test_ssd_scales_priors_follow_equation_1():
    priors = generate_prior_boxes(make_ssd_config(300, "ssd_scales"), 300, 300)
    level_starts = 6 * np.cumsum([0, 1444, 361, 100, 25, 9])
    assert priors[level_starts, 2] == pytest.approx([60, 102, 144, 186, 228, 270])
    assert priors[5, 2:] == pytest.approx([78.230, 78.230], abs=1e-3)  # sqrt(60 * 102).


def test_single_priors_are_in_row_major_order():
    priors = generate_prior_boxes(ModelConfig(), 32, 64)
    assert len(priors) == 4 * 8
    assert priors[[0, 1, 8]].tolist() == [[4, 4, 16, 16], [12, 4, 16, 16], [4, 12, 16, 16]]
