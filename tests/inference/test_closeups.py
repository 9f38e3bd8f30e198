import numpy as np
import pytest

from ossd_jax.geometry.boxes import compute_heading_error, transform_boxes
from ossd_jax.inference.closeups import closeups, placed_in, seen_from
from tests.raster_fixtures import draw_boxes_image

MARGINS = (36, 26)
SHAPE = (40, 80)


def make_coordinate_image(height, width):
    """Red and green hold each pixel's column and row."""
    y, x = np.mgrid[:height, :width]
    return np.stack([x, y, x * 0], axis=-1).astype(np.uint8)


@pytest.mark.parametrize("scale", [(1, 1), (1.5, 0.8)])
@pytest.mark.parametrize("angle", [0, 0.6, 2.5, -1.9])
def test_roi_crop_samples_the_expected_positions(angle, scale):
    box = np.array([[90.3, 120.6, 30, 12, angle]])
    (crop,) = closeups(make_coordinate_image(250, 250), np.array(scale), box, SHAPE)
    rows, columns = np.mgrid[:40, :80] + 0.5
    local = (columns / 80 - 0.5) * (30 + MARGINS[0]) + 1j * (rows / 40 - 0.5) * (12 + MARGINS[1])
    positions = complex(*box[0, :2]) + local * np.exp(1j * angle)
    error = crop[..., :2] + 0.5 - np.stack([positions.real, positions.imag], axis=-1) * scale
    assert np.abs(error).max() < 0.6 and np.abs(error.mean(axis=(0, 1))).max() < 0.35


def test_roi_crop_faces_right_in_a_very_wide_image():
    box = np.array([[39_990.0, 30, 30, 12, 2.0]])
    image = np.pad(draw_boxes_image((100, 60), box - [39_900, 0, 0, 0, 0]), [(0, 0), (39_900, 0), (0, 0)])
    crop, outside = closeups(image, np.ones(2), np.concatenate([box, [[-500, -500, 30, 12, 0]]]), SHAPE)
    assert crop[20, 48].tolist() == [255, 255, 0] and crop[20, 32].tolist() == [255, 0, 0]
    assert (outside == 128).all()


def test_roi_frame_is_a_rotation_and_translation():
    proposals, boxes = np.random.default_rng(0).uniform([0, 0, 5, 5, -3], [90, 90, 40, 20, 3], (2, 20, 5))
    local = seen_from(proposals, boxes)
    np.testing.assert_allclose(placed_in(proposals, local), boxes, atol=1e-9)
    for (x, y, _, _, angle), roi_box, box in zip(proposals, local, boxes, strict=True):
        actual = transform_boxes(
            roi_box, np.array([[np.cos(angle), -np.sin(angle), x], [np.sin(angle), np.cos(angle), y]])
        )
        assert np.allclose(actual[:4], box[:4]) and compute_heading_error(actual[4], box[4]) < 1e-9
