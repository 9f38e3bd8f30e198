import jax
import numpy as np
import pytest
import shapely
from shapely import affinity

from ossd_jax.geometry.boxes import box_corners
from ossd_jax.geometry.iou_loss import paired_rotated_iou, rotated_diou_loss

compute_gradients = jax.jit(jax.grad(lambda predictions, targets: rotated_diou_loss(predictions, targets).sum()))


def make_boxes(seed, *, x=0):
    return np.random.default_rng(seed).uniform([x, 0, 2, 1, -4], [x + 8, 8, 9, 4, 4], (100, 5))


@pytest.mark.parametrize("origin", [0, 5e6])
def test_iou_and_loss_match_shapely(origin):
    predictions, targets = make_boxes(0), make_boxes(1)
    first, second = shapely.polygons(box_corners(predictions)), shapely.polygons(box_corners(targets))
    unions = shapely.union(first, second)
    iou = shapely.area(shapely.intersection(first, second)) / shapely.area(unions)
    aligned = [affinity.rotate(union, -box[4], use_radians=True) for union, box in zip(unions, targets, strict=True)]
    bounds = shapely.bounds(aligned)
    penalty = ((predictions - targets)[:, :2] ** 2).sum(axis=1) / ((bounds[:, 2:] - bounds[:, :2]) ** 2).sum(axis=1)
    assert 20 < (iou > 0).sum() < 80

    shift = [origin, origin, 0, 0, 0]
    np.testing.assert_allclose(paired_rotated_iou(predictions + shift, targets + shift), iou, atol=1e-4)
    np.testing.assert_allclose(rotated_diou_loss(predictions + shift, targets + shift), 1 - iou + penalty, atol=1e-4)


def test_loss_gradient_moves_disjoint_boxes_towards_their_targets():
    predictions, targets = make_boxes(0, x=30), make_boxes(1)
    offsets = (predictions - targets)[:, :2]
    assert ((compute_gradients(predictions, targets)[:, :2] * offsets).sum(axis=1) > 0).all()


def test_loss_gradient_is_finite_for_padding_and_equal_boxes():
    predictions, targets = make_boxes(0), make_boxes(0)
    targets[0] = np.nan
    targets[1:3] = 0
    predictions[2] = 0
    assert np.isfinite(compute_gradients(predictions, targets)).all()
    np.testing.assert_allclose(rotated_diou_loss(predictions, targets)[3:], 0, atol=1e-4)


def test_paired_iou_rejects_other_shapes():
    with pytest.raises(ValueError, match=r"got \[3, 4\]"):
        paired_rotated_iou(np.zeros((3, 4)), np.zeros((3, 5)))
