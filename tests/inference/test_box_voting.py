import dataclasses

import numpy as np
import pytest

from ossd_jax import Detector
from ossd_jax.evaluation.metrics import score
from ossd_jax.formats.labels import read_labels
from ossd_jax.formats.rasters.images import read_image
from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.inference import candidates
from ossd_jax.inference.box_voting import average_boxes, get_neighbour_cells, vote_boxes
from ossd_jax.inference.weights import load_weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.scenes import draw_scene

CAR = np.array([50, 40, 22, 9, 0.3])


def test_neighbour_cells_start_with_the_cell_and_do_not_wrap():
    middle, corner = get_neighbour_cells(np.array([5, 3]), ModelConfig(), 24, 32)  # Three rows of four cells.
    assert middle[0] == 5 and sorted(middle) == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    assert corner[0] == 3 and set(corner) == {2, 3, 6, 7}


def test_average_boxes_handles_angle_wraparound():
    boxes = np.array([[0, 0, 20, 8, np.radians(170)], [4, 2, 24, 10, np.radians(-170)]])
    box, front_score = average_boxes(boxes, np.array([0.9, 0.9]), np.ones(2))
    np.testing.assert_allclose(box[:4], [2, 1, 22, 9])
    assert compute_heading_error(box[4], np.pi) < 1e-9 and 0.89 < front_score < 0.9


def test_box_voting_reverses_a_low_confidence_front():
    reversed_car = np.append(CAR[:4], CAR[4] - np.pi)
    box, front_score = vote_boxes(
        np.stack([CAR, reversed_car]), np.ones(2), np.array([1 / (1 + np.e**-1), 1 / (1 + np.e**-3)])
    )
    np.testing.assert_allclose(box, reversed_car, atol=1e-6)
    assert front_score == pytest.approx(1 / (1 + np.e**-1))  # A logit of (3 - 1) / 2.


@pytest.mark.parametrize(
    "offset", [[-3, 10, 0, 0, 0], [22, 7, 0, 0, 0], [0, 0, 35, 3, 0], [0, 0, 0, 0, np.pi / 2]], ids=str
)
def test_box_voting_ignores_adjacent_vehicles(offset):
    box, front_score = vote_boxes(np.stack([CAR, CAR + offset]), np.array([0.5, 0.95]), np.array([0.7, 0.99]))
    np.testing.assert_allclose([*box, front_score], [*CAR, 0.7], atol=1e-3)


def test_box_voting_stays_finite_in_float32():
    box, front_score = vote_boxes(
        np.stack([CAR, CAR]).astype(np.float32), np.zeros(2, np.float32), np.ones(2, np.float32)
    )
    np.testing.assert_allclose([*box, front_score], [*CAR, 1], atol=1e-4)


def test_box_voting_is_independent_of_min_score():
    image = draw_scene(3, size=(700, 500))[0]
    detector = Detector.load()
    detections, low_threshold_detections = (detector(image, 0.2, min_score=min_score) for min_score in (0.6, 0.05))
    assert 20 < len(detections) < len(low_threshold_detections)
    np.testing.assert_allclose(detections.boxes, low_threshold_detections.boxes[: len(detections)])


def test_box_voting_improves_ap_at_high_iou(shared, monkeypatch):
    dataset = read_labels(shared / "data/vehicles/train/labels.csv")
    detector = Detector(dataclasses.replace(load_weights("fast"), refiner=None))

    def compute_ap70():
        detections = [detector(read_image(entry.path), entry.gsd) for entry in dataset.images[::30]]
        return score(dataset.labels[::30], detections, iou=0.7)["ap"]

    ap_with_voting = compute_ap70()
    monkeypatch.setattr(candidates, "supports_box_voting", lambda _: False)
    assert ap_with_voting > compute_ap70() + 0.005
