import jax.numpy as jnp
import numpy as np
import pytest

from ossd_jax.geometry.boxes import (
    box_corners,
    boxes_from_corners,
    compute_axis_aligned_boxes,
    compute_heading_error,
    transform_boxes,
)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("degrees", "scales", "expected"),
    [(30, (-1, 1), 150), (30, (1, -1), -30), (30, (-1, -1), -150), (45, (2, 1), 26.565)],
)
def test_transform_boxes_updates_heading_after_flip_and_scaling(xp, degrees, scales, expected):
    matrix = xp.asarray([[scales[0], 0, 0], [0, scales[1], 0]], float)
    transformed = transform_boxes(xp.asarray([10, 20, 40, 16, np.radians(degrees)]), matrix)
    assert np.degrees(transformed[4]) == pytest.approx(expected, abs=1e-3)


def test_transform_boxes_matches_transformed_corners():
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 10, 4, -np.pi], [99, 99, 40, 9, np.pi], (50, 5))
    for angle, scale, flip_sign in zip(rng.uniform(0, 7, 8), rng.uniform(0.3, 3, 8), [1, -1] * 4, strict=True):
        linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [flip_sign, 1]
        corners = box_corners(boxes) @ linear.T + [5, -7]
        transformed = transform_boxes(boxes, np.column_stack([linear, [5, -7]]))
        np.testing.assert_allclose(
            box_corners(transformed), corners[:, [0, 1, 2, 3] if flip_sign > 0 else [1, 0, 3, 2]]
        )


def test_box_corners_start_with_front_edge():
    facing_down = np.array([10, 20, 8, 4, np.pi / 2])
    np.testing.assert_allclose(box_corners(facing_down), [[12, 24], [8, 24], [8, 16], [12, 16]])
    np.testing.assert_allclose(compute_axis_aligned_boxes(facing_down), [10, 20, 4, 8, 0])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90, 33])
def test_boxes_from_corners_inverts_box_corners(degrees):
    box = np.array([10, 20, 40, 16, np.radians(degrees)])
    restored = boxes_from_corners(box_corners(box))
    np.testing.assert_allclose(restored[:4], box[:4])
    assert compute_heading_error(restored[4], box[4]) < 1e-9


@pytest.mark.parametrize(("a", "b", "expected"), [(10, 190, 180), (350, 10, 20), (-179, 179, 2)])
def test_heading_error_wraps_around(a, b, expected):
    assert np.degrees(compute_heading_error(np.radians(a), np.radians(b))) == pytest.approx(expected)
