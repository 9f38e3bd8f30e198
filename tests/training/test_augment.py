import cv2
import numpy as np
import pytest

from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import Labels
from ossd_jax.training.augment import AugmentConfig, Example, sample_training_crop


def make_labels(boxes):
    count = len(boxes)
    return Labels(np.array(boxes, float), np.zeros(count, int), np.ones(count, bool), np.zeros(count, bool))


@pytest.mark.parametrize("seed", range(12))
def test_training_crop_labels_match_its_pixels(seed):
    """The vehicle's front half is red and its back half green."""
    rng = np.random.default_rng(seed)
    image = np.zeros((300, 300, 3), np.uint8)
    angle = rng.uniform(-np.pi, np.pi)
    for colour, offset in [((255, 0, 0), 10), ((0, 255, 0), -10)]:
        half = np.array([150 + offset * np.cos(angle), 150 + offset * np.sin(angle), 20, 16, angle])
        cv2.fillConvexPoly(image, np.round((box_corners(half) - 0.5) * 16).astype(np.int32), colour, cv2.LINE_AA, 4)
    example = Example(image, make_labels([[150, 150, 40, 16, angle]]), 0.1)
    crop = sample_training_crop(example, rng, gsd=0.2, config=AugmentConfig(restyle=0, near_vehicle=1))
    colours = crop["image"].astype(float) - crop["image"][..., 2:]
    front, back = ([np.average(p, weights=colours[..., c]) for p in np.mgrid[:160, :160][::-1] + 0.5] for c in (0, 1))
    x, y, length, _, crop_angle = crop["boxes"][0]
    np.testing.assert_allclose(np.add(front, back) / 2, [x, y], atol=0.3)
    np.testing.assert_allclose(
        np.subtract(front, back), length / 2 * np.array([np.cos(crop_angle), np.sin(crop_angle)]), atol=0.6
    )
    assert crop["valid"].sum() == 1


def test_training_crop_keeps_the_size_and_angle_of_a_truncated_box():
    example = Example(np.zeros((64, 64, 3), np.uint8), make_labels([[60, 30, 40, 16, 0.5]]), 0.2)
    config = AugmentConfig(crop_size=64, zoom=1, turn=False, near_vehicle=1)
    crop = sample_training_crop(example, np.random.default_rng(0), gsd=0.2, config=config)
    np.testing.assert_allclose(crop["boxes"][0, 2:], [40, 16, 0.5], rtol=1e-6)


def test_training_crop_masks_out_vehicles_beyond_max_labels():
    example = Example(np.full((64, 64, 3), 255, np.uint8), make_labels([[32, 20, 20, 8, 0], [32, 44, 20, 8, 0]]), 0.2)
    config = AugmentConfig(crop_size=64, zoom=1, turn=False, restyle=0, max_labels=1)
    crop = sample_training_crop(example, np.random.default_rng(0), gsd=0.2, config=config)
    x, y = crop["boxes"][0, :2].astype(int)
    assert (crop["image"][y, x, 0], crop["image"][y + 24, x, 0]) == (255, 128)


def test_training_crop_oversamples_hard_examples():
    image = np.full((900, 900, 3), 60, np.uint8)
    rng = np.random.default_rng(0)
    image[195:205, 695:705] = (0, 255, 0)
    example = Example(image, Labels.empty(), 0.2, np.array([[700.0, 200]]))

    def measure_visible_fraction(near_mistake):
        config = AugmentConfig(crop_size=64, near_mistake=near_mistake, restyle=0)
        crops = [sample_training_crop(example, rng, gsd=0.2, config=config)["image"] for _ in range(40)]
        return np.mean([(crop == (0, 255, 0)).all(axis=-1).any() for crop in crops])

    assert measure_visible_fraction(1.0) == 1 and measure_visible_fraction(0.0) < 0.1
