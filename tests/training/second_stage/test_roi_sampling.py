import numpy as np

from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.records import Detections, Labels
from ossd_jax.training.augment import AugmentConfig
from ossd_jax.training.second_stage.roi_sampling import RoiSample, create_roi_batch, label_proposals
from tests.raster_fixtures import draw_boxes_image

MARGINS = (30, 20)


def make_labels(boxes, ignore):
    return Labels(np.array(boxes, float), np.zeros(len(boxes), int), np.ones(len(boxes), bool), np.array(ignore))


def make_detections(boxes, scores):
    return Detections(np.array(boxes, float), np.array(scores), np.zeros(len(boxes), int), np.ones(len(boxes)))


def test_label_proposals_assigns_the_best_label_and_oversamples_confident_false_positives():
    labels = make_labels([[50, 50, 30, 12, 0], [50, 62, 30, 12, 0], [150, 50, 30, 12, 0]], [False, False, True])
    between = [50, 57, 30, 12, 0]
    ignored = [152, 50, 30, 12, 0]
    low_scoring = [300, 9, 30, 12, 0]
    high_scoring = [400, 9, 30, 12, 0]
    boxes, label_indices, weights = label_proposals(
        make_detections([between, ignored, low_scoring, high_scoring], [0.5, 0.9, 0.1, 0.8]), labels
    )
    assert boxes.tolist() == [between, low_scoring, high_scoring, *labels.boxes[:2].tolist()]
    assert label_indices.tolist() == [1, -1, -1, 0, 1]
    assert weights[1] < weights[0] < weights[2]


def test_label_proposals_is_empty_for_an_empty_image():
    assert len(label_proposals(Detections.empty(), Labels.empty()).boxes) == 0


def test_roi_batch_targets_match_its_pixels_under_jitter_and_flips():
    ground_truth = make_labels([[60, 50, 30, 12, 0.8]], [False])
    image = draw_boxes_image((240, 200), ground_truth.boxes * [2, 2, 2, 2, 1])
    sample = RoiSample(image, np.array([2.0, 2.0]), np.array([[57.0, 53, 27, 13, 0.6]]), ground_truth)
    batch = create_roi_batch(
        [sample] * 24, np.random.default_rng(0), shape=(40, 80), margins=MARGINS, config=AugmentConfig(restyle=0)
    )
    assert {(np.cos(a) > 0, np.sin(2 * a) > 0) for a in batch["boxes"][:, 4]} >= {(1, 1), (1, 0), (0, 1), (0, 0)}
    for crop, prior, box in zip(batch["image"], batch["priors"], batch["boxes"], strict=True):
        rows, columns = np.nonzero(crop[..., 0] > 172)
        points = (np.column_stack([columns, rows]) + 0.5 - (40, 20)) / (80, 40) * (prior[2:] + MARGINS)
        front = points[crop[rows, columns, 1] > 127].mean(axis=0) - points.mean(axis=0)
        np.testing.assert_allclose(points.mean(axis=0), box[:2], atol=0.5)
        assert compute_heading_error(np.arctan2(front[1], front[0]), box[4]) < 0.1
        assert abs(len(points) * np.prod((prior[2:] + MARGINS) / (80, 40)) / (box[2] * box[3]) - 1) < 0.1
