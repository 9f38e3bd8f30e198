import dataclasses

import jax
import numpy as np
import pytest

from ossd_jax import Detector
from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.inference import device_decoding
from ossd_jax.inference.weights import load_weights
from ossd_jax.scenes import draw_scene


@pytest.fixture(scope="module")
def detector():
    """A first stage whose batches hold two tiles of 256 px, so that three tiles need a padded batch."""
    detector = Detector(dataclasses.replace(load_weights("fast"), refiner=None), "jax")
    detector.engine.batch_size = 2 * jax.local_device_count()
    detector.engine.choose_tile_shape = lambda *_: (256, 256)
    return detector


def assert_same_detections(actual, expected):
    # Nearly equal scores may sort differently in float32.
    actual, expected = (detections[np.argsort(detections.boxes[:, 0])] for detections in (actual, expected))
    np.testing.assert_allclose(actual.boxes[:, :4], expected.boxes[:, :4], atol=5e-3)
    assert compute_heading_error(actual.boxes[:, 4], expected.boxes[:, 4]).max() < 1e-3
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(actual.front_scores, expected.front_scores, atol=1e-3)
    np.testing.assert_array_equal(actual.classes, expected.classes)


@pytest.mark.parametrize("transforms", [(), (0, 5)])
def test_device_decoding_matches_host_beyond_initial_capacities(detector, monkeypatch, transforms):
    image = draw_scene(3, size=(500, 230))[0]
    monkeypatch.setattr(detector.engine, "platform", "cpu")
    expected = detector._detect_tiled(image, 0.02, transforms)
    assert len(expected) > 20

    monkeypatch.setattr(detector.engine, "platform", "gpu")
    monkeypatch.setattr(device_decoding, "_MIN_CANDIDATE_CAPACITY", 2)
    monkeypatch.setattr(device_decoding, "_MIN_DETECTION_CAPACITY", 2)
    monkeypatch.setattr(device_decoding, "_CAPACITY_RATIO", 256)
    monkeypatch.setattr(type(detector.engine), "__call__", lambda *_: pytest.fail("raw outputs reached the host"))
    assert_same_detections(detector._detect_tiled(image, 0.02, transforms), expected)
