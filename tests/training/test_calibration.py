import dataclasses

import numpy as np
import pytest

from ossd_jax import Detector
from ossd_jax.evaluation.matches import match_detections
from ossd_jax.inference.front_calibration import calibrate_front_scores
from ossd_jax.inference.weights import load_weights
from ossd_jax.records import Detections, Labels
from ossd_jax.scenes import draw_scene
from ossd_jax.training.calibration import calibrate_scores, fit_front_calibration, select_score_threshold


def make_overconfident_matches(count=4000):
    """True positives score at least 0.6, false positives at most 0.3, and the front logits are twice the true ones."""
    rng = np.random.default_rng(0)
    ground_truth = np.column_stack([50.0 * np.arange(count), np.tile([0, 20, 10, 0], (count, 1))])
    logits = rng.uniform(0, 3, count)
    true_positives = ground_truth + np.outer(rng.random(count) > 1 / (1 + np.exp(-logits)), [0, 0, 0, 0, np.pi])
    scores = np.concatenate([rng.uniform(0.6, 1, count), rng.uniform(0.05, 0.3, count)])
    fronts = np.tile(1 / (1 + np.exp(-2 * logits)), 2)
    detections = Detections(
        np.concatenate([true_positives, ground_truth + np.array([0, 99, 0, 0, 0])]),
        scores,
        np.zeros(2 * count, int),
        fronts,
    )
    return match_detections(
        [Labels(ground_truth, np.zeros(count, int), np.ones(count, bool), np.zeros(count, bool))], [detections]
    )


def test_score_threshold_separates_true_and_false_positives():
    assert select_score_threshold(make_overconfident_matches()) == pytest.approx(0.45, abs=0.02)


def test_calibrate_scores_reduces_overconfident_fronts_and_keeps_boxes():
    weights = dataclasses.replace(load_weights("fast"), front_calibration=())
    image = draw_scene(3, size=(256, 256))[0]
    before, after = (
        Detector(candidate, "jax")(image, 0.2, min_score=0.5)
        for candidate in (weights, calibrate_scores(weights, make_overconfident_matches()))
    )
    np.testing.assert_allclose(after.boxes, before.boxes, atol=1e-4)
    odds = [detections.front_scores / (1 - detections.front_scores) for detections in (before, after)]
    assert np.median(np.log(odds[1]) / np.log(odds[0])) == pytest.approx(0.5, abs=0.06)


def test_front_calibration_recovers_each_class_probability():
    rng = np.random.default_rng(0)
    count = 12000
    classes = rng.integers(2, size=count)
    logits = rng.uniform(0, 4, count)
    expected = 1 / (1 + np.exp(-np.where(classes == 0, 1.2 * logits, 0.2 * logits**1.5)))
    boxes = np.column_stack([50.0 * np.arange(count), np.tile([0, 20, 10, 0], (count, 1))])
    labels = Labels(boxes, classes, np.ones(count, bool), np.zeros(count, bool))
    reversals = np.outer(rng.random(count) > expected, [0, 0, 0, 0, np.pi])
    detections = Detections(boxes + reversals, np.ones(count), classes, 1 / (1 + np.exp(-logits)))

    calibration = fit_front_calibration(match_detections([labels], [detections]), class_count=2)

    actual = calibrate_front_scores(detections.front_scores, classes, calibration)
    np.testing.assert_allclose(actual, expected, atol=0.03)
