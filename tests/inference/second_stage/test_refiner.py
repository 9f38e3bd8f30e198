import dataclasses

import numpy as np
import pytest

from ossd_jax import Detector
from ossd_jax.evaluation.metrics import score
from ossd_jax.geometry.boxes import compute_heading_error, transform_boxes
from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.inference.gsd_estimation import estimate_gsd
from ossd_jax.inference.second_stage.refiner import Refiner
from ossd_jax.records import Detections
from ossd_jax.scenes import draw_scene

GSD = 0.15


@pytest.fixture(scope="module")
def detector():
    return Detector.load("accurate")


@pytest.fixture(scope="module")
def refiner(detector):
    return Refiner(detector.weights.refiner, "jax")


@pytest.fixture(scope="module")
def scene():
    return draw_scene(3, size=(700, 500), gsd=GSD)


def make_proposals(boxes):
    return Detections(boxes, np.full(len(boxes), 0.5), np.zeros(len(boxes), int), np.full(len(boxes), 0.5))


def test_refiner_improves_iou_and_lowers_background_scores(refiner, scene):
    image, ground_truth = scene[0], scene[1].boxes[~scene[1].ignore][:30]
    noisy_boxes = ground_truth + np.random.default_rng(0).normal(0, [1.5, 1.5, 3, 1, 0.1], ground_truth.shape)
    refined = refiner(image, np.ones(2), make_proposals(noisy_boxes), tta=False)
    assert (
        compute_paired_iou(refined.boxes, ground_truth).mean()
        > compute_paired_iou(noisy_boxes, ground_truth).mean() + 0.03
    )
    background = refiner(np.full_like(image, 110), np.ones(2), make_proposals(noisy_boxes[:4]), tta=False)
    assert np.median(refined.scores) > 0.5 > background.scores.max()


def test_refiner_with_tta_is_invariant_to_reversal_and_flip(refiner, scene):
    image, boxes = scene[0], scene[1].boxes[~scene[1].ignore][:8]
    flip_matrix = np.array([[-1, 0, image.shape[1]], [0, 1, 0]])
    expected = refiner(image, np.ones(2), make_proposals(boxes), tta=True)
    reversed_boxes = boxes + np.array([0, 0, 0, 0, np.pi])
    flipped = refiner(
        image[:, ::-1], np.ones(2), make_proposals(transform_boxes(reversed_boxes, flip_matrix)), tta=True
    )
    restored_boxes = transform_boxes(flipped.boxes, flip_matrix)
    np.testing.assert_allclose(restored_boxes[:, :4], expected.boxes[:, :4], atol=0.05)
    np.testing.assert_allclose(flipped.scores, expected.scores, atol=0.01)
    assert compute_heading_error(restored_boxes[:, 4], expected.boxes[:, 4])[expected.front_scores > 0.52].max() < 0.01


def test_refiner_keeps_a_confident_first_stage_front(refiner, scene):
    boxes = scene[1].boxes[~scene[1].ignore][:8]
    for proposed in (boxes, boxes + np.array([0, 0, 0, 0, np.pi])):
        proposals = dataclasses.replace(make_proposals(proposed), front_scores=np.ones(len(boxes)))
        refined = refiner(np.full_like(scene[0], 110), np.ones(2), proposals, tta=False)
        assert compute_heading_error(refined.boxes[:, 4], proposed[:, 4]).max() < 1 and refined.front_scores.min() > 0.9


@pytest.mark.parametrize("gsd", [(0.04, 0.04), (0.3, 0.3), (0.1, 0.2)])
def test_accurate_model_finds_synthetic_vehicles_at_any_pixel_size(detector, gsd):
    image, labels = draw_scene(3, size=(int(80 / gsd[0]), int(60 / gsd[0])), gsd=gsd[0])
    step = round(gsd[1] / gsd[0])
    image = image.reshape(-1, step, *image.shape[1:]).mean(axis=1).astype(np.uint8) if step > 1 else image
    labels = labels.replace_boxes(transform_boxes(labels.boxes, np.array([[1, 0, 0], [0, 1 / step, 0]])))
    scores = score([labels], [detector(image, gsd, min_score=0.05)])
    assert scores["vehicles"] > 10 and scores["ap"] > 0.7 and scores["axis_error_median"] < 5


def test_min_score_only_filters_rows_and_engines_agree(detector, scene):
    low_threshold, high_threshold = detector(scene[0], GSD, min_score=0.1), detector(scene[0], GSD, min_score=0.6)
    np.testing.assert_array_equal(high_threshold.boxes, low_threshold.boxes[low_threshold.scores >= 0.6])
    jax_detections = Detector(detector.weights, "jax")(scene[0], GSD, min_score=0.6)
    assert (
        len(jax_detections) > 20
        and (compute_paired_iou(jax_detections.boxes[:, None], low_threshold.boxes).max(axis=1) > 0.8).mean() > 0.95
    )


def test_accurate_model_returns_nothing_for_uniform_or_tiny_images(detector):
    assert len(detector(np.full((200, 200, 3), 90, np.uint8), 0.2)) == 0
    assert len(detector(np.zeros((1, 1, 3), np.uint8), 0.05, tta=True)) == 0


def test_estimate_gsd_recovers_a_coarse_gsd(detector):
    assert estimate_gsd(detector, draw_scene(3, size=(320, 240), gsd=0.36)[0]) == pytest.approx(0.36, rel=0.2)


def test_proposals_below_the_refinement_score_keep_the_first_stage_result(detector, scene):
    weights = detector.weights.refiner
    cascade = dataclasses.replace(weights.cascade, refinement_score=0.4)
    boxes = scene[1].boxes[~scene[1].ignore][:4] + np.array([1, 1, 0, 0, 0])
    proposals = dataclasses.replace(make_proposals(boxes), scores=np.array([0.5, 0.45, 0.39, 0.2]))

    actual = Refiner(dataclasses.replace(weights, cascade=cascade), "jax")(scene[0], np.ones(2), proposals, tta=False)

    assert (actual.boxes[:2, :4] != boxes[:2, :4]).all()
    np.testing.assert_array_equal(actual.boxes[2:], boxes[2:])
    np.testing.assert_array_equal(actual.scores[2:], [0.39, 0.2])
