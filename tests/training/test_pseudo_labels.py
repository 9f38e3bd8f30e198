import numpy as np
import pytest
import shapely

from ossd_jax.evaluation.matches import match_detections
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import Detections, Labels
from ossd_jax.training import detection_cache
from ossd_jax.training.pseudo_labels import (
    ClassMapping,
    create_pseudo_labels,
    find_undetected_classes,
    fit_rotated_boxes,
    infer_class_mapping,
)
from ossd_jax.training.weak_labels import WeakLabels, inscribe_boxes


def make_boxes(angles):
    return np.array([[100 * index + 50, 50, 24, 10, angle] for index, angle in enumerate(angles)], float).reshape(-1, 5)


def make_detections(boxes, *, scores=0.9, classes=0, front_scores=0.9):
    columns = (np.broadcast_to(column, len(boxes)) for column in (scores, classes, front_scores))
    return Detections(boxes, *columns)


def make_labels(boxes, *, classes=0):
    return Labels(boxes, np.broadcast_to(classes, len(boxes)), *np.zeros((2, len(boxes)), bool))


def compute_extents(boxes):
    left, top, right, bottom = shapely.bounds(shapely.polygons(box_corners(boxes))).T
    return np.column_stack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, np.zeros(len(boxes))])


def test_inscribe_boxes_recovers_the_box_in_any_frame():
    rng = np.random.default_rng(0)
    expected = make_boxes(rng.uniform(-np.pi, np.pi, 200))
    extents = compute_extents(expected)
    frame_angles = rng.uniform(-np.pi, np.pi, 200)
    extents[:, 4] += frame_angles
    expected[:, 4] += frame_angles
    actual = inscribe_boxes(extents, aspect_ratio=2.4, reference_angle=expected[:, 4])
    is_car_shaped = np.abs(np.log(extents[:, 2] / extents[:, 3])) < np.log(2.4)
    assert is_car_shaped.all()
    np.testing.assert_allclose(actual[:, :4], expected[:, :4])
    np.testing.assert_allclose(np.sin(actual[:, 4] - expected[:, 4]), 0, atol=1e-9)


def test_inscribe_boxes_keeps_an_elongated_extent():
    actual = inscribe_boxes(np.array([[0, 0, 60, 12, 0], [0, 0, 12, 60, 0.0]]), aspect_ratio=2.3, reference_angle=0.3)
    np.testing.assert_allclose(actual, [[0, 0, 60, 12, 0], [0, 0, 60, 12, np.pi / 2]], atol=1e-9)


def test_fit_rotated_boxes_orients_matched_labels_and_keeps_the_others_as_extents():
    expected = make_boxes([0.3, -np.pi / 4, 2.0, 1.0])
    labels = WeakLabels.from_axis_aligned(make_labels(compute_extents(expected), classes=1))
    shifted = expected[:3] + np.array([1, -1, 0, 0, 0])
    fitted = fit_rotated_boxes(labels, make_detections(shifted, scores=0.15, front_scores=[0.95, 0.6, 0.8]))
    np.testing.assert_allclose(fitted.boxes, [*expected[:3], labels.boxes[3]])
    assert fitted.is_extent.tolist() == [False, False, False, True]
    assert fitted.front_known.tolist() == [True, False, True, False]
    assert (fitted.classes == 1).all() and not fitted.ignore.any()


def test_fit_rotated_boxes_moves_sizes_towards_the_label():
    expected = make_boxes(np.linspace(-3, 3, 25))
    labels = WeakLabels.from_axis_aligned(make_labels(compute_extents(expected)))
    fitted = fit_rotated_boxes(labels, make_detections(expected * [1, 1, 0.8, 0.8, 1]))
    size_ratios = fitted.boxes[:, 2:4] / expected[:, 2:4]
    assert ((size_ratios > 0.84) & (size_ratios < 1)).all()


def test_infer_class_mapping_follows_names_and_then_labels():
    boxes = make_boxes([0] * 31)
    teacher_classes = np.repeat([0, 1, 2, 3, 4], [1, 10, 10, 9, 1])
    label_classes = np.array([1] + [1] * 10 + [1, 2] * 5)
    matches = match_detections(
        [make_labels(boxes[:21], classes=label_classes)], [make_detections(boxes, classes=teacher_classes)]
    )
    mapping = infer_class_mapping(
        matches,
        teacher_classes=["small_vehicle", "pure", "mixed", "never_labelled", "rare"],
        student_classes=["Small-Vehicle", "bus", "truck"],
    )
    assert mapping.is_positive.tolist() == [True, True, True, False, False]
    assert mapping.is_background.tolist() == [False, False, False, True, False]
    assert mapping.student_class[:2].tolist() == [0, 1]
    assert mapping.class_known[:3].tolist() == [True, True, False]


def test_find_undetected_classes_needs_enough_missed_labels():
    boxes = make_boxes([0] * 21)
    labels = make_labels(boxes, classes=np.repeat([0, 1, 2], [10, 10, 1]))
    assert find_undetected_classes(match_detections([labels], [make_detections(boxes[2:13])])).tolist() == [1]


def test_create_pseudo_labels_ignores_uncertain_detections():
    mapping = ClassMapping(np.array([1, 0, 0]), *np.array([[0, 1, 1], [1, 0, 0], [0, 1, 0]], bool))
    detections = make_detections(make_boxes([0] * 5), scores=[0.9, 0.5, 0.2, 0.9, 0.9], classes=[0, 0, 0, 1, 2])
    labels = create_pseudo_labels(detections, mapping, score_threshold=0.5)
    assert labels.boxes[:, 0].tolist() == [50, 150, 450]
    assert labels.ignore.tolist() == [False, True, True]
    assert (labels.classes[0], labels.class_known[0], labels.front_known[0]) == (1, False, True)


@pytest.fixture
def cached(tmp_path):
    detections = [make_detections(make_boxes([0.1, 0.2])), Detections.empty(), make_detections(make_boxes([0.3]))]
    detection_cache.save_detections(tmp_path / "cache.npz", detections, key="a")
    return tmp_path / "cache.npz", [vars(image_detections) for image_detections in detections]


def test_detection_cache_rejects_another_key_or_version(cached, monkeypatch):
    path, expected = cached
    np.testing.assert_equal(list(map(vars, detection_cache.load_detections(path, key="a"))), expected)
    assert detection_cache.load_detections(path, key="b") is None
    monkeypatch.setattr(detection_cache, "FORMAT_VERSION", 2)
    assert detection_cache.load_detections(path, key="a") is None


def test_detection_cache_never_returns_corrupt_data(cached):
    path, expected = cached
    content = path.read_bytes()
    for offset in range(0, len(content), 7):
        path.write_bytes(content[:offset])
        assert detection_cache.load_detections(path, key="a") is None
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        actual = detection_cache.load_detections(path, key="a")
        if actual is not None:
            np.testing.assert_equal(list(map(vars, actual)), expected)
