import functools
import math

import jax
import numpy as np
import pytest

from ossd_jax.geometry.angles import ANGLE_ENCODINGS
from ossd_jax.models.config import ModelConfig
from ossd_jax.training.losses import (
    LossConfig,
    compute_detection_losses,
    compute_heading_losses,
    compute_smooth_l1_loss,
    mine_hard_negatives,
)
from ossd_jax.training.matching import Targets

TANG_MODEL = ModelConfig(("car",), heading="raw", scoring="softmax")
TANG_LOSS = LossConfig(
    matching="tang",
    force_best=False,
    confidence="mined",
    negatives_per_positive=3,
    smooth_below=1.0,
    confidence_weight=1.0,
    box_weight=1.0,
    overlap_weight=0.0,
    heading_weight=1.0,
    front_weight=0.0,
    class_weight=1.0,
)
PRIORS = np.array([(100 * i, 0, 20, 10) for i in range(6)], np.float32)


def make_targets(*boxes, ignore=False, valid=True):
    flags = (np.broadcast_to(flag, (1, len(boxes))) for flag in (True, ignore, valid))
    return Targets(np.array([boxes], np.float32), np.zeros((1, len(boxes)), int), *flags)


def make_outputs(probabilities):
    """Returns outputs with zero offsets and angles, and the given vehicle `probabilities`."""
    raw = np.zeros((1, len(probabilities), 7), np.float32)
    raw[0, :, 5] = np.log1p(-np.array(probabilities))
    raw[0, :, 6] = np.log(probabilities)
    return raw


@functools.partial(jax.jit, static_argnums=(2, 3))
@jax.value_and_grad
def compute_loss_and_gradient(raw, targets, model=TANG_MODEL, config=TANG_LOSS):
    return sum(compute_detection_losses(raw, PRIORS, targets, model, config).values())


def test_smooth_l1_loss_matches_equation_10():
    assert compute_smooth_l1_loss(np.array([0.5, -1, 3]), beta=1).tolist() == [0.125, 0.5, 2.5]


def test_detection_loss_matches_equations_9_to_11():
    # Targets 0.1, -0.1, log 1.25, log 0.8 and 2.5 rad. Of five negatives, those at 0.9, 0.5 and 0.3 are mined.
    location = 0.1**2 / 2 + 0.1**2 / 2 + math.log(1.25) ** 2 / 2 + math.log(0.8) ** 2 / 2 + (2.5 - 0.5)
    confidence = -math.log(0.6) - math.log(0.1) - math.log(0.5) - math.log(0.7)
    loss, _ = compute_loss_and_gradient(
        make_outputs([0.6, 0.1, 0.9, 0.2, 0.5, 0.3]), make_targets((2, -1, 25, 8, 2.5)), TANG_MODEL, TANG_LOSS
    )
    assert loss == pytest.approx(location + confidence, rel=1e-5)


def test_detection_loss_is_divided_by_the_positive_count():
    targets = make_targets((0, 0, 20, 10, 0), (100, 0, 20, 10, 0))
    assert compute_loss_and_gradient(make_outputs([0.5] * 6), targets, TANG_MODEL, TANG_LOSS)[0] == pytest.approx(
        6 * math.log(2) / 2, rel=1e-5
    )


def test_hard_negative_mining_skips_ignored_labels():
    targets = make_targets((0, 0, 20, 10, 0), (100, 0, 20, 10, 0), ignore=[False, True])
    loss, gradient = compute_loss_and_gradient(
        make_outputs([0.5, 0.99, 0.5, 0.5, 0.5, 0.1]), targets, TANG_MODEL, TANG_LOSS
    )
    assert loss == pytest.approx(4 * math.log(2), rel=1e-5)
    assert np.abs(gradient[0]).sum(axis=1).astype(bool).tolist() == [True, False, True, True, True, False]


def test_detection_loss_equals_softmax_loss_for_several_classes():
    raw = np.zeros((1, 6, 8), np.float32)
    raw[..., 5:] = np.log([0.5, 0.2, 0.3])
    model = ModelConfig(("a", "b"), heading="raw", scoring="softmax")
    loss, _ = compute_loss_and_gradient(raw, make_targets((0, 0, 20, 10, 0)), model, TANG_LOSS)
    assert loss == pytest.approx(-math.log(0.2) - 3 * math.log(0.5), rel=1e-5)


def test_box_loss_without_heading_targets_the_axis_aligned_box():
    model = ModelConfig(("car",), heading="none", scoring="softmax")
    config = LossConfig(matching="overlap", smooth_below=1.0)
    terms = jax.jit(compute_detection_losses, static_argnums=(3, 4))(
        np.zeros((1, 6, 6)), PRIORS, make_targets((0, 0, 10, 30, np.pi / 2)), model, config
    )
    assert terms["box"] == pytest.approx(math.log(30 / 20) ** 2 / 2, rel=1e-4)


def test_mined_loss_is_zero_for_an_empty_image():
    loss, gradient = compute_loss_and_gradient(
        make_outputs([0.9] * 6), make_targets((0, 0, 0, 0, 0), valid=False), TANG_MODEL, TANG_LOSS
    )
    assert loss == 0
    assert not np.any(gradient)


def test_focal_loss_trains_background_on_an_empty_image():
    model = ModelConfig()
    loss, gradient = compute_loss_and_gradient(
        np.zeros((1, 6, model.channels)),
        make_targets((0, 0, 0, 0, 0), valid=False),
        model,
        LossConfig(confidence_weight=1.0),
    )
    assert loss == pytest.approx(6 * math.log(2) * 0.5**2, rel=1e-5)
    assert np.isfinite(gradient).all()
    assert (gradient[..., 8] > 0).all()


def test_hard_negative_mining_matches_sorting():
    rng = np.random.default_rng(0)
    loss = rng.random((4, 30))
    is_negative = rng.random((4, 30)) < 0.5
    counts = np.array([0, 3, 9, 99])
    for row, is_mined in enumerate(mine_hard_negatives(loss, is_negative, count=counts)):
        expected = sorted(np.flatnonzero(is_negative[row]), key=lambda i: -loss[row, i])[: counts[row]]
        assert set(np.flatnonzero(is_mined)) == set(expected)


@pytest.mark.parametrize("name", ["raw", "cos_sin", "bins", "axis_front"])
def test_heading_loss_penalizes_reversal_only_if_the_front_is_known(name):
    angle_encoding = ANGLE_ENCODINGS[name]
    angle = np.array([0.8, 0.8 - np.pi] * 2, np.float32)
    prediction = angle_encoding.encode(np.full(4, 0.8, np.float32))
    losses = jax.jit(functools.partial(compute_heading_losses, angle_encoding=angle_encoding, smooth_l1_beta=1.0))
    forwards, backwards, unknown, unknown_backwards = sum(
        losses(prediction, angle, np.array([True, True, False, False]))
    ).tolist()
    assert backwards > forwards + 0.5
    assert unknown == pytest.approx(unknown_backwards, abs=1e-5)
    assert unknown <= forwards + 1e-5


def test_class_loss_skips_labels_with_an_unknown_class():
    model = ModelConfig(("car", "bus"), heading="raw")
    compute_losses = jax.jit(functools.partial(compute_detection_losses, model=model, config=LossConfig()))
    raw = np.zeros((1, len(PRIORS), model.channels), np.float32)
    targets = make_targets((0, 0, 20, 10, 0))
    known, unknown = (
        compute_losses(raw, PRIORS, targets._replace(class_known=np.full((1, 1), flag))) for flag in (True, False)
    )
    assert known.pop("class") == pytest.approx(0.3 * math.log(2))
    assert unknown.pop("class") == 0 and known == unknown
