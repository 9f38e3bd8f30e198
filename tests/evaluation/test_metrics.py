import dataclasses
import importlib.util

import numpy as np
import pytest
import shapely

from ossd_jax.evaluation.box_pairs import find_nearby_pairs
from ossd_jax.evaluation.matches import match_detections
from ossd_jax.evaluation.metrics import score
from ossd_jax.geometry.boxes import box_corners, compute_axis_aligned_boxes
from ossd_jax.records import Detections, Labels


def make_labels(*rows, known=True, ignore=False):
    """Rows of x, y, length, width, degrees."""
    boxes = np.array(rows, float).reshape(-1, 5) * [1, 1, 1, 1, np.pi / 180]
    return Labels(boxes, np.zeros(len(boxes), int), *(np.broadcast_to(flag, len(boxes)) for flag in (known, ignore)))


def make_detections(*rows):
    """Rows of x, y, length, width, degrees, score."""
    table = np.array(rows, float).reshape(-1, 6) * [1, 1, 1, 1, np.pi / 180, 1]
    return Detections(table[:, :5], table[:, 5], np.zeros(len(table), int), np.ones(len(table)))


def make_car(x, degrees=0):
    return (x, 0, 40, 20, degrees)


def make_crowded_image(rng, count, size):
    ground_truth = np.column_stack(
        [rng.uniform(0, size, (count, 2)), rng.uniform(8, 50, (count, 2)), rng.uniform(-180, 180, count)]
    )
    detections = np.tile(ground_truth, (2, 1)) + rng.normal(0, [2, 2, 1, 1, 12], (2 * count, 5))
    detections[:, 4] += 180 * (rng.random(2 * count) < 0.2)
    detections = np.column_stack([detections, rng.random(2 * count).round(2)])[rng.random(2 * count) < 0.7]
    return make_labels(*ground_truth, known=rng.random(count) < 0.6, ignore=rng.random(count) < 0.15), make_detections(
        *detections
    )


def test_score_matches_independently_computed_values():
    # TP, FP, TP, TP on four cars: precisions 1, 2/3, 3/4, of which 2/3 is raised to 3/4.
    ground_truth = make_labels(make_car(0), make_car(100), make_car(200), make_car(300))
    result = score(
        [ground_truth],
        [
            make_detections(
                (*make_car(0), 0.9), (*make_car(500), 0.8), (*make_car(100, 180), 0.7), (*make_car(200, 10), 0.6)
            )
        ],
    )
    assert result == pytest.approx(
        {
            "vehicles": 4,
            "ap": (1 + 0.75 + 0.75) / 4,
            "f1": 0.75,
            "precision": 0.75,
            "recall": 0.75,
            "score_at_best_f1": 0.6,
            "axis_error_median": 0,
            "direction_accuracy": 2 / 3,
            "heading_rmse": ((180**2 + 10**2) / 3) ** 0.5,
        }
    )


def test_score_accepts_iou_equal_to_threshold():
    pair = [make_labels(make_car(0))], [make_detections((*make_car(16), 0.9))]
    assert score(*pair, iou=0.5) == {"vehicles": 1, "ap": 0, "f1": 0}
    assert score(*pair, iou=3 / 7)["ap"] == 1


def test_label_matches_only_the_higher_score():
    matches = match_detections([make_labels(make_car(0))], [make_detections((*make_car(0), 0.5), (*make_car(5), 0.9))])
    assert matches.scores.tolist() == [0.9, 0.5]
    assert matches.hit.tolist() == [True, False]


def test_ap_does_not_depend_on_order_of_equal_scores():
    true_positive = (*make_car(0), 0.5)
    false_positive = (*make_car(100), 0.5)
    assert (
        score([make_labels(make_car(0))], [make_detections(true_positive, false_positive)])["ap"]
        == score([make_labels(make_car(0))], [make_detections(false_positive, true_positive)])["ap"]
        == 0.5
    )


def test_matching_skips_ignored_labels_and_counts_empty_images():
    ground_truth = [make_labels(make_car(0), make_car(100), ignore=np.array([True, False])), make_labels()]
    matches = match_detections(
        ground_truth,
        [make_detections((0, 0, 10, 10, 0, 0.9), (*make_car(100), 0.7)), make_detections((*make_car(100), 0.8))],
    )
    assert matches.image.tolist() == [1, 0]
    assert matches.hit.tolist() == [False, True]
    assert matches.ground_truth.boxes[matches.label[1], 0] == 100
    assert matches.filter_by_score(0.75).false_negative.tolist() == [True]


def test_score_uses_only_the_axis_of_unknown_front():
    result = score([make_labels(make_car(0), known=False)], [make_detections((*make_car(0, 185), 0.9))])
    assert result["axis_error_median"] == pytest.approx(5)
    assert "direction_accuracy" not in result


def test_axis_aligned_matching_is_set_per_image_and_scores_no_angles():
    extent = 50 / 2**0.5  # Of a 40 x 10 box at 45 degrees, whose IoU with that square is 0.32.
    ground_truth = make_labels((0, 0, extent, extent, 0))
    detections = make_detections((0, 0, 40, 10, 45, 0.9))
    matches = match_detections([ground_truth] * 2, [detections] * 2, iou=0.99, axis_aligned=[False, True])
    assert matches.hit.tolist() == [False, True]
    assert np.degrees(matches.detections.boxes[:, 4]) == pytest.approx([45, 45])
    assert not matches.front_known.any()
    assert "axis_error_median" not in score([ground_truth], [detections], axis_aligned=True)


@pytest.mark.parametrize("images", [0, 2])
def test_score_is_zero_without_labels_or_detections(images):
    assert score([make_labels()] * images, [make_detections()] * images) == {"vehicles": 0, "ap": 0, "f1": 0}


def test_nearby_pairs_include_all_shapely_intersections():
    rng = np.random.default_rng(0)
    a, b = (
        np.column_stack([rng.uniform(-400, 400, (300, 2)), 2 ** rng.uniform(-1, 9, (300, 2)), rng.uniform(-4, 4, 300)])
        for _ in "ab"
    )
    a_images, b_images = rng.integers(3, size=(2, 300))
    pairs = list(zip(*find_nearby_pairs(a, a_images, b, b_images), strict=True))
    intersects = shapely.intersects(shapely.polygons(box_corners(a))[:, None], shapely.polygons(box_corners(b)))
    assert len(set(pairs)) == len(pairs)
    assert all(a_images[i] == b_images[j] for i, j in pairs)
    assert set(pairs) >= set(zip(*np.nonzero(intersects & (a_images[:, None] == b_images)), strict=True))


def test_score_handles_50000_boxes_and_one_huge_box():
    x, y = np.mgrid[:250, :200].reshape(2, -1) * 50.0 + [[246_805], [4_002_326]]
    rows = np.column_stack([x, y, np.tile([40, 20, 30, 0.9], (len(x), 1))])
    result = score(
        [make_labels(*rows[:, :5])],
        [make_detections(*rows, (x.mean(), y.mean(), 2e4, 2e4, 0, 1), (-1e17, 1e18, 9, 9, 0, 1))],
    )
    assert (result["recall"], result["precision"]) == (1, 50_000 / 50_002)


@pytest.mark.parametrize("axis_aligned", [False, True])
@pytest.mark.parametrize("iou", [0.3, 0.5, 0.75])
def test_score_agrees_with_reference_scorer(shared, tmp_path, iou, axis_aligned):
    spec = importlib.util.spec_from_file_location("reference", shared / "score.py")
    reference = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reference)
    rng = np.random.default_rng(1)
    ground_truth, detections = zip(*(make_crowded_image(rng, count, 250) for count in (0, 1, 40, 150, 90)), strict=True)
    if axis_aligned:
        ground_truth = [
            dataclasses.replace(
                labels, boxes=compute_axis_aligned_boxes(labels.boxes), front_known=np.zeros(len(labels), bool)
            )
            for labels in ground_truth
        ]

    def write_table(name, parts, columns):
        lines = [",".join(["image,x,y,length,width,angle", *columns])]
        for image, part in enumerate(parts):
            table = np.column_stack(
                [part.boxes * [1, 1, 1, 1, 180 / np.pi], *(getattr(part, column) for column in columns.values())]
            )
            lines += [",".join(map(str, [image, *row])) for row in table]
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    expected = reference.score(
        write_table("labels.csv", ground_truth, {"front_known": "front_known", "ignore": "ignore"}),
        write_table("detections.csv", detections, {"score": "scores"}),
        iou,
        axis_aligned,
    )
    if axis_aligned:
        del expected["axis_error_median"]
    assert score(ground_truth, detections, iou=iou, axis_aligned=axis_aligned) == pytest.approx(expected, abs=6e-5)
