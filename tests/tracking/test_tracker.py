"""Association, stitching and smoothing, on simulated detections."""

import numpy as np
import pytest

from ossd_jax.records import Detections
from ossd_jax.tracking.observations import Observations, Sample
from ossd_jax.tracking.tracker import compute_tracks


def track_paths(*paths, duration=8.0, rate=8, score=lambda time: 0.8):
    """Each of `paths` maps a time to (x, y, angle) in metres, or to None while the vehicle is not detected."""
    rng = np.random.default_rng(0)
    times = np.arange(0, duration, 1 / rate)
    samples = []
    for time in times:
        poses = np.array([pose for path in paths if (pose := path(time))], float).reshape(-1, 3)
        count = len(poses)
        boxes = np.column_stack([poses[:, :2], np.tile([4.5, 1.9], (count, 1)), poses[:, 2]])
        boxes += rng.normal(0, [0.08, 0.08, 0.1, 0.05, 0.03], boxes.shape)
        boxes[:, 4] += np.pi * (rng.random(count) < 0.3)
        classes = (rng.random(count) < 0.2).astype(int)
        detections = Detections(boxes, np.full(count, score(time)), classes, np.full(count, 0.8))
        samples.append(Sample(time, 0, np.eye(3), detections))
    return compute_tracks(Observations((300, 100), times, samples), np.eye(3), score_threshold=0.5)[0]


@pytest.mark.parametrize("rate", [4, 8, 25])
def test_motorway_lanes_keep_their_tracks_and_speeds(rate):
    tracks = track_paths(lambda t: (10 + 33 * t, 50, 0), lambda t: (25 + 28 * t, 53.3, 0), rate=rate)
    assert len(tracks) == 2
    for track, speed in zip(tracks, (33, 28), strict=True):
        assert np.abs(track.speeds - speed).mean() < 0.15
        assert (track.class_index, track.length) == (0, pytest.approx(4.5, abs=0.1))


def test_motion_decides_a_front_that_the_detector_reverses():
    (track,) = track_paths(lambda t: (200 - 10 * t, 50, 0))
    assert np.cos(track.angles).max() < -0.99


def test_parked_vehicle_has_speed_zero_and_the_majority_front():
    (track,) = track_paths(lambda t: None if 2 < t < 6 else (50, 50, 1.0))
    assert not track.speeds.any()
    assert np.cos(track.angles - 1).min() > 0.99


def test_low_scores_continue_a_track_but_are_no_parked_vehicle():
    (track,) = track_paths(lambda t: (10 + 10 * t, 50, 0), score=lambda t: 0.8 if t < 1 else 0.2)
    assert track.scores.all()
    assert not track_paths(lambda t: (50, 50, 0), score=lambda t: 0.4)


def test_vehicle_that_waits_under_a_bridge_keeps_its_track_and_never_reverses():
    def path(time):
        x = np.interp(time, [0, 5, 15, 20], [20, 45, 45, 70])
        return None if 41 < x < 49 else (x, 50, 0)

    (track,) = track_paths(path, duration=20)
    assert np.diff(track.positions[:, 0]).min() > -0.05


def test_lost_vehicle_is_not_resumed_by_oncoming_traffic():
    outbound = lambda t: (20 + 9 * t, 50, 0) if t < 3 else None  # noqa: E731
    inbound = lambda t: (110 - 8 * t, 46.8, np.pi) if t > 5.3 else None  # noqa: E731
    assert len(track_paths(outbound, inbound)) == 2
