import numpy as np
import pytest

from ossd_jax.geometry.boxes import box_corners, transform_boxes
from ossd_jax.imaging.warping import extract_rotated_crops, resample_image, warp_image

IMAGE = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)


@pytest.mark.parametrize("scale_factors", [(1, 1), (0.65, 0.65), (0.15, 0.15), (0.4, 1.3), (2.1, 2.1)])
def test_resample_image_returns_the_exact_inverse_transform(scale_factors):
    y, x = np.mgrid[:601, :803] + 0.5
    spot = (255 * np.exp(-((x - 700.3) ** 2 + (y - 500.8) ** 2) / 600)).astype(np.uint8)
    resampled, to_image = resample_image(np.dstack([spot] * 3), scale_factors)
    rows, columns = np.mgrid[: resampled.shape[0], : resampled.shape[1]] + 0.5
    centre = [np.average(coordinates, weights=resampled[..., 0]) for coordinates in (columns, rows)]
    np.testing.assert_allclose(transform_boxes(np.array([*centre, 1, 1, 0]), to_image)[:2], [700.3, 500.8], atol=0.1)
    np.testing.assert_allclose(1 / to_image.diagonal(), scale_factors, rtol=0.01)


@pytest.mark.parametrize("cubic", [False, True])
@pytest.mark.parametrize("quarter_rotations", range(4))
def test_rotated_crop_at_a_right_angle_equals_rot90(quarter_rotations, cubic):
    corners = box_corners(np.array([[15, 25, 10, 10, quarter_rotations * np.pi / 2]]))
    (crop,) = extract_rotated_crops(IMAGE, corners, (10, 10), cubic=cubic)
    np.testing.assert_array_equal(crop, np.rot90(IMAGE[20:30, 10:20], quarter_rotations))


def test_warp_image_puts_integer_coordinates_at_pixel_corners():
    flip_matrix = np.array([[-1.0, 0, 40], [0, 1, 0]])
    np.testing.assert_array_equal(warp_image(IMAGE, flip_matrix, 40), IMAGE[:, ::-1])
