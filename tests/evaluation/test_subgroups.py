import numpy as np
import pytest

from ossd_jax.evaluation.matches import match_detections
from ossd_jax.evaluation.metrics import compute_precision_recall
from ossd_jax.evaluation.subgroups import compute_direction_metrics, split_by_length
from ossd_jax.records import Detections, Labels


def make_boxes(positions, *, lengths=40, degrees=0):
    columns = np.broadcast_arrays(np.array(positions, float), 0, lengths, 10, np.radians(degrees))
    return np.column_stack(columns)


def make_labels(boxes, classes=0):
    return Labels(boxes, np.broadcast_to(classes, len(boxes)), np.ones(len(boxes), bool), np.zeros(len(boxes), bool))


def make_detections(boxes, front_scores=0.5):
    scores = np.linspace(0.9, 0.5, len(boxes))
    return Detections(boxes, scores, np.zeros(len(boxes), int), np.broadcast_to(front_scores, len(boxes)))


@pytest.mark.parametrize(
    ("pixel_size", "expected"),
    [
        ((0.1, 0.1), {"under 4 m": 1, "6 to 10 m": 0.25}),
        ((0.125, 9), {"10 m or more": 4 / 9}),
        ((np.nan, np.nan), {"32 to 64 px": 1, "64 px or more": 0.25}),
    ],
)
def test_split_by_length_bins_true_positives_by_label_length(pixel_size, expected):
    labels = make_labels(make_boxes([0, 200, 400], lengths=[39, 80, 80]))
    detections = make_detections(make_boxes([900, 0, 200], lengths=[70, 45, 58]))
    groups = split_by_length(match_detections([labels], [detections]), np.array([pixel_size]))
    assert {name: compute_precision_recall(group).ap for name, group in groups.items()} == pytest.approx(expected)
    assert sum(group.false_negative.sum() for group in groups.values()) == 1


def test_direction_metrics_by_class_gsd_and_front_score():
    labels = make_labels(make_boxes([0, 100]), classes=[0, 1])
    fine = make_detections(make_boxes([0, 100]), front_scores=[0.9, 0.6])
    coarse = make_detections(make_boxes([0, 100], degrees=180), front_scores=[0.95, 0.99])
    matches = match_detections([labels] * 2, [fine, coarse])
    rows = compute_direction_metrics(matches, np.array([[0.05] * 2, [0.16] * 2]), class_names=["car", "bus"])
    actual = {(row.pop("class"), row.pop("gsd")): tuple(row.values()) for row in rows}
    assert len(actual) == 9
    assert actual[None, None] == (4, 0.5, 1 / 3, 0.75)
    assert actual["bus", None] == (2, 0.5, 0, 0.5)
    assert actual[None, "0.16 to 0.25 m"] == (2, 0, 0, 1)
    assert actual["bus", "under 0.1 m"] == (1, 1, None, 0)
