import numpy as np

from ossd_jax.records import Detections, Labels
from ossd_jax.training.label_correction import (
    add_pseudo_fronts,
    blend_teacher_boxes,
    correct_label_offsets,
    find_hard_examples,
)


def make_boxes(*x_positions, angle=0.5):
    return np.array([[x, 50, 24, 10, angle] for x in x_positions], float).reshape(-1, 5)


def make_detections(boxes, front_scores=1.0):
    return Detections(
        boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), int), np.broadcast_to(front_scores, len(boxes))
    )


def test_add_pseudo_fronts_fills_only_unknown_fronts_from_confident_detections():
    known = np.array([0, 1, 0, 0, 0, 0], bool)
    ignore = np.array([1, 0, 0, 0, 0, 0], bool)
    labels = Labels(make_boxes(0, 100, 200, 300, 400, 500), np.zeros(6, int), known, ignore)
    opposite = make_boxes(1, 101, 201, 301, angle=0.55 - np.pi)
    completed = add_pseudo_fronts(
        labels, make_detections(np.concatenate([opposite, make_boxes(401)]), [0.99, 0.99, 0.99, 0.6, 0.9])
    )
    assert completed.front_known.tolist() == [False, True, True, False, True, False]
    np.testing.assert_allclose(completed.boxes[:, 4], [0.5, 0.5, 0.5 - np.pi, 0.5, 0.5, 0.5])
    np.testing.assert_array_equal(completed.boxes[:, :4], labels.boxes[:, :4])
    assert labels.front_known.sum() == 1 and (labels.boxes[:, 4] == 0.5).all()


def test_find_hard_examples_excludes_errors_shared_by_the_teacher():
    labels = Labels(make_boxes(100, 200, 300), np.zeros(3, int), np.ones(3, bool), np.zeros(3, bool))
    positions = find_hard_examples(
        labels, student=make_detections(make_boxes(100, 400, 500)), teacher=make_detections(make_boxes(100, 200, 501))
    )
    assert sorted(positions[:, 0]) == [200, 400]
    assert find_hard_examples(Labels.empty(), make_detections(make_boxes()), make_detections(make_boxes())).shape == (
        0,
        2,
    )


def make_labels(boxes):
    return Labels(boxes, np.zeros(len(boxes), int), np.ones(len(boxes), bool), np.zeros(len(boxes), bool))


def test_correct_label_offsets_is_per_image_and_regularized_towards_the_dataset():
    ground_truth = make_boxes(*range(50, 1000, 50))
    offset_boxes = [ground_truth - [1, 0.5, 0, 0, 0]] * 2 + [
        ground_truth - [-0.5, -2, 0, 0, 0],
        ground_truth[:1] - [3, 3, 0, 0, 0],
        make_boxes(),
    ]
    detections = [make_detections(ground_truth[1:])] * 3 + [
        make_detections(ground_truth[:1]),
        make_detections(make_boxes()),
    ]
    corrected = correct_label_offsets([make_labels(boxes) for boxes in offset_boxes], detections)
    for image_labels in corrected[:3]:
        np.testing.assert_allclose(image_labels.boxes, ground_truth)
    np.testing.assert_allclose(corrected[3].boxes, ground_truth[:1] - [2, 2.5, 0, 0, 0])
    assert len(corrected[4]) == 0


def test_blend_teacher_boxes_averages_boxes_and_keeps_fronts():
    labels = make_labels(np.array([[100, 50, 24, 10, 0.5], [200, 50, 24, 10, 0.5], [300, 50, 12, 10, 0]]))
    teacher = make_detections(
        np.array([[102, 51, 26, 11, 0.6 - np.pi], [230, 50, 24, 10, 0.5], [300, 50, 12, 10, np.pi / 2]])
    )
    np.testing.assert_allclose(
        blend_teacher_boxes(labels, teacher).boxes, [[101, 50.5, 25, 10.5, 0.55], *labels.boxes[1:]]
    )
