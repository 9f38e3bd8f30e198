"""Turns one vehicle's detections into a track with one class, size and front, and a smooth path and speed."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import solveh_banded

from ossd_jax.geometry.angles import logit, sigmoid
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

# Lengths are in metres and times in seconds.
_POSITION_BANDWIDTH = 0.3
_HEADING_BANDWIDTH = 0.25
_OUTLIER_DISTANCE = 0.4
_OUTLIER_CHORD = 0.3
"""Between unit vectors at twice the angle, so about 9 degrees."""
_ROBUST_ITERATIONS = 3
_STOP_SPEED = 0.5
_STOP_BANDWIDTH = 1.5
_MIN_TRAVEL_LENGTHS = 0.2
"""A vehicle that stays within this fraction of its length is parked."""
_PARALLAX_WIDTHS = 0.8
"""How much further a parked vehicle appears to move, because of its height, while the camera passes over it."""
_MIN_UNRELIABLE_TRAVEL_LENGTHS = 0.8
_MEDIAN_SECONDS = 1.0
_LENGTH_TOLERANCE = 0.1
_MIN_HEADING_SPEED = 2.0
_MIN_FRONT_TRAVEL = 2.0
_TRUNCATED_WEIGHT = 0.1
_LONG_GAP_SECONDS = 3.0
_LONG_GAP_WEIGHT = 0.02


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """One vehicle. Its arrays have a row for each sampled frame of its lifetime, in metres on the ground."""

    shot: int
    class_index: int
    length: float
    width: float
    front_score: float
    """The probability that `angles` point at the front. It is 1 where motion decides."""
    is_moving: bool
    times: Float[np.ndarray, " n"]
    positions: Float[np.ndarray, "n 2"]
    angles: Float[np.ndarray, " n"]
    """Unwrapped, so that they can be interpolated."""
    speeds: Float[np.ndarray, " n"]
    scores: Float[np.ndarray, " n"]
    """0 where the vehicle was not detected."""


def smooth_series(
    times: Float[np.ndarray, " n"],
    values: Float[np.ndarray, "n channels"],
    weights: Float[np.ndarray, " n"],
    *,
    bandwidth: float,
    slope_weights: Float[np.ndarray, " intervals"] | float = 1e-6,
) -> Float[np.ndarray, "n channels"]:
    """Returns the penalized least-squares fit f to `values` at `times`, in linear time (a Whittaker smoother).

    It minimizes the integral of `weights` (f - `values`)^2 + `slope_weights` f'^2 + `bandwidth`^4 f''^2. A weight of
    0 marks a missing value.
    """
    steps = np.diff(times)
    durations = np.gradient(times)
    bands = np.zeros((3, len(times)))
    bands[0] = weights * durations
    slope_terms = slope_weights / steps
    bands[0, :-1] += slope_terms
    bands[0, 1:] += slope_terms
    bands[1, :-1] -= slope_terms
    stencil = np.array([1 / steps[:-1], -1 / steps[:-1] - 1 / steps[1:], 1 / steps[1:]])
    stencil *= bandwidth**2 / np.sqrt(durations[1:-1])
    for offset in range(3):
        for start in range(3 - offset):
            bands[offset, start : start + stencil.shape[1]] += stencil[start] * stencil[start + offset]
    mean = np.average(values, axis=0, weights=weights)
    return np.asarray(mean + solveh_banded(bands, (weights * durations)[:, None] * (values - mean), lower=True))


def _smooth_robustly(
    times: np.ndarray, values: np.ndarray, weights: np.ndarray, *, bandwidth: float, outlier_distance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the fit of `smooth_series` under a Cauchy loss, and the final weights."""
    robust_weights = weights
    for _ in range(_ROBUST_ITERATIONS):
        fit = smooth_series(times, values, robust_weights, bandwidth=bandwidth)
        robust_weights = weights / (1 + ((values - fit) ** 2).sum(axis=1) / outlier_distance**2)
    return fit, robust_weights


def _compute_weighted_median(values: Float[np.ndarray, " n"], weights: Float[np.ndarray, " n"]) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _convert_to_vectors(angles: Float[np.ndarray, " n"]) -> Float[np.ndarray, "n 2"]:
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _smooth_axes(
    times: np.ndarray, angles: np.ndarray, weights: np.ndarray, velocities: np.ndarray
) -> Float[np.ndarray, " n"]:
    """Returns a continuous angle along the vehicle's axis. The direction of travel fills in for missing `angles`."""
    is_filled = (weights == 0) & (np.linalg.norm(velocities, axis=1) > _MIN_HEADING_SPEED)
    angles = np.where(is_filled, np.arctan2(velocities[:, 1], velocities[:, 0]), angles)
    # Doubling the angle makes the front and the back equal.
    doubled, _ = _smooth_robustly(
        times,
        _convert_to_vectors(2 * angles),
        np.where(is_filled, _TRUNCATED_WEIGHT, weights),
        bandwidth=_HEADING_BANDWIDTH,
        outlier_distance=_OUTLIER_CHORD,
    )
    return np.asarray(np.unwrap(np.arctan2(doubled[:, 1], doubled[:, 0])) / 2)


def _fill_long_gaps(times: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `centres` and `weights` with a straight path across each long gap, where a spline would overshoot."""
    rows = np.flatnonzero(weights)
    centres, weights = centres.copy(), weights.copy()
    for gap in np.flatnonzero(np.diff(times[rows]) > _LONG_GAP_SECONDS):
        start, stop = ends = rows[gap : gap + 2]
        fractions = (times[start + 1 : stop, None] - times[start]) / np.ptp(times[ends])
        centres[start + 1 : stop] = centres[start] + fractions * (centres[stop] - centres[start])
        weights[start + 1 : stop] = _LONG_GAP_WEIGHT
    return centres, weights


def _smooth_positions(times: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, "n 2"]:
    """Returns the path through `centres`, which is held still where the vehicle has stopped."""
    centres, weights = _fill_long_gaps(times, centres, weights)
    positions, weights = _smooth_robustly(
        times, centres, weights, bandwidth=_POSITION_BANDWIDTH, outlier_distance=_OUTLIER_DISTANCE
    )
    for _ in range(_ROBUST_ITERATIONS):
        speeds = np.linalg.norm(np.diff(positions, axis=0), axis=1) / np.diff(times)
        slope_weights = _STOP_BANDWIDTH**2 * np.exp(-((2 * speeds / _STOP_SPEED) ** 2)) + 1e-6
        positions = smooth_series(times, centres, weights, bandwidth=_POSITION_BANDWIDTH, slope_weights=slope_weights)
    return positions


def _compute_running_median(times: np.ndarray, centres: np.ndarray, seconds: float) -> Float[np.ndarray, "_ 2"]:
    window = min(round(seconds / np.median(np.diff(times))), len(centres) // 2) | 1
    return np.asarray(np.median(np.lib.stride_tricks.sliding_window_view(centres, window, axis=0), axis=-1))


def _has_moved(
    times: np.ndarray, centres: np.ndarray, *, is_reliable: np.ndarray, length: float, min_travel: float
) -> bool:
    """Returns whether the reliable `centres` span `min_travel`, or all of them span most of the vehicle's `length`."""
    extent = np.linalg.norm(np.ptp(_compute_running_median(times, centres, _MEDIAN_SECONDS / 4), axis=0))
    if extent > _MIN_UNRELIABLE_TRAVEL_LENGTHS * length:
        return True
    if is_reliable.sum() < 2:
        return False
    medians = _compute_running_median(times[is_reliable], centres[is_reliable], _MEDIAN_SECONDS)
    return bool(np.linalg.norm(np.ptp(medians, axis=0)) > min_travel)


def build_track(
    times: Float[np.ndarray, " n"],
    rows: Int[np.ndarray, " detections"],
    detections: Detections,
    *,
    outward_directions: Float[np.ndarray, "detections 2"],
    camera_travel: float,
    shot: int,
) -> Track:
    """Returns the smoothed track of one vehicle.

    Args:
        times: The sampled times of its lifetime, at least three.
        rows: The index into `times` of each of `detections`.
        detections: In metres on the ground.
        outward_directions: For a box that reaches the frame's edge, a vector out of the frame; otherwise zero.
        camera_travel: How far the view moves meanwhile, as a fraction of the frame.
        shot: The shot that the vehicle is in.
    """
    boxes = detections.boxes
    is_truncated: Bool[np.ndarray, " detections"] = outward_directions.any(axis=1)
    detection_weights = detections.scores**2 * np.where(is_truncated, _TRUNCATED_WEIGHT, 1)
    length = _compute_weighted_median(boxes[:, 2], detection_weights)
    width = _compute_weighted_median(boxes[:, 3], detection_weights)
    class_index = int(np.bincount(detections.classes, detection_weights).argmax())

    # The end of a truncated box that lies inside the frame is right, so the box is extended outwards from it.
    directions = _convert_to_vectors(boxes[:, 4])
    outward_signs = np.sign((directions * outward_directions).sum(axis=1))
    detected_centres = boxes[:, :2] + directions * (outward_signs * (length - boxes[:, 2]) / 2)[:, None]
    detection_weights /= 1 + ((boxes[:, 2] - length) / (_LENGTH_TOLERANCE * length)) ** 2

    def scatter_rows(values: np.ndarray) -> np.ndarray:
        result = np.zeros((len(times), *values.shape[1:]))
        result[rows] = values
        return result

    weights = scatter_rows(detection_weights / np.quantile(detection_weights, 0.75))
    is_reliable = ~is_truncated & (weights[rows] > 0.3)
    min_travel = _MIN_TRAVEL_LENGTHS * length + _PARALLAX_WIDTHS * width * min(camera_travel, 1)
    is_moving = _has_moved(times[rows], detected_centres, is_reliable=is_reliable, length=length, min_travel=min_travel)
    if is_moving:
        positions = _smooth_positions(times, scatter_rows(detected_centres), weights)
        velocities = np.gradient(positions, times, axis=0)
        angles = _smooth_axes(times, scatter_rows(boxes[:, 4]), weights, velocities)
    else:
        centre = [_compute_weighted_median(values, detection_weights) for values in detected_centres.T]
        positions = np.tile(centre, (len(times), 1))
        velocities = np.zeros_like(positions)
        angles = np.full(len(times), np.angle(detection_weights @ np.exp(2j * boxes[:, 4])) / 2)

    forward_speeds = (velocities * _convert_to_vectors(angles)).sum(axis=1)
    forward_travel = np.trapezoid(forward_speeds, times)
    if abs(forward_travel) >= _MIN_FRONT_TRAVEL:
        front_logit = np.sign(forward_travel) * np.inf
    else:
        # Successive frames are not independent evidence, so the logits are averaged and not summed.
        signed_logits = np.sign(np.cos(boxes[:, 4] - angles[rows])) * logit(detections.front_scores)
        front_logit = np.average(signed_logits, weights=detection_weights)
    return Track(
        shot=shot,
        class_index=class_index,
        length=length,
        width=width,
        front_score=float(sigmoid(np.abs(front_logit))),
        is_moving=is_moving,
        times=times,
        positions=positions.astype(np.float32),
        angles=(angles + np.pi * (front_logit < 0)).astype(np.float32),
        speeds=np.linalg.norm(velocities, axis=1).astype(np.float32),
        scores=scatter_rows(detections.scores).astype(np.float32),
    )
