import itertools

import numpy as np
import pytest
import shapely

from ossd_jax.formats.labels.common.polygons import (
    compute_visible_fraction,
    convert_outlines_to_boxes,
    convert_quads_to_boxes,
    normalize_to_long_edge,
)


def test_convert_quads_to_boxes_ignores_corner_order(compute_corners):
    quads = np.array(list(itertools.permutations(compute_corners(50, 60, 40, 16, 25))))
    boxes = normalize_to_long_edge(convert_quads_to_boxes(quads))
    boxes[:, 4] = np.degrees(boxes[:, 4]) % 180
    np.testing.assert_allclose(boxes, np.tile([50, 60, 40, 16, 25], (24, 1)), atol=1e-6)


def test_convert_outlines_to_boxes_accepts_degenerate_outlines():
    points = np.array([[0, 0], [5, 0], [10, 0], [3, 3], [3, 3], [3, 3]], float)
    np.testing.assert_allclose(
        normalize_to_long_edge(convert_outlines_to_boxes(points, [3, 3]))[:, :4], [[5, 0, 10, 0], [3, 3, 0, 0]]
    )


def test_compute_visible_fraction_agrees_with_shapely(compute_corners):
    boxes = np.random.default_rng(0).uniform([-30, -30, 5, 2, -180], [130, 80, 60, 20, 180], (300, 5))
    shapes = [shapely.Polygon(compute_corners(*box)) for box in boxes]
    expected = [shape.intersection(shapely.box(0, 0, 100, 50)).area / shape.area for shape in shapes]
    boxes[:, 4] = np.radians(boxes[:, 4])
    assert compute_visible_fraction(boxes, 100, 50) == pytest.approx(expected)
