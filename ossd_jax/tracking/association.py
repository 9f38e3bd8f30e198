"""Links detections into tracklets on the ground plane, by rotated IoU with a constant-velocity Kalman filter.

Confirmed tracks choose first, and confident detections before low-score ones, as in ByteTrack (Zhang et al., 2022).
A predicted box may slide towards a detection as far as its uncertainty allows, mostly along its own axis. That links
a new track whose speed is unknown, and one that was occluded, without reaching into the next lane.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from ossd_jax.geometry.boxes import to_box_frame
from ossd_jax.geometry.iou import compute_intersection_area, compute_paired_iou
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

# Lengths are in metres and times in seconds.
_POSITION_SIGMA = 0.25
_ACCELERATION_DENSITY = 6.0
"""The spectral density of the white acceleration noise, in m^2 / s^3."""
_INITIAL_SPEED_SIGMA = 15.0
_LATERAL_SIGMA_RATIO = 0.25
_MAX_LATERAL_SIGMA = 0.8
"""Keeps a lost track out of the opposite lane."""
_MAX_SLIDE_SIGMAS = 3.0
_MAX_STATIONARY_SIGMA = 1.0
_MAX_STATIONARY_SPEED = 1.0
_REST_RADIUS = 1.0
_MIN_REST_SECONDS = 1.5
_MIN_AFFINITY = 0.15
_MIN_LOW_SCORE_AFFINITY = 0.35
_MIN_STATIONARY_AFFINITY = 0.5
"""To resume a lost stationary track, whose position the next vehicle in a queue may be approaching."""
_MAX_LOW_SCORE_GAP = 0.5
"""A moving track that has been lost for longer is resumed only by a confident detection."""
_MAX_TENTATIVE_GAP = 0.35
_MAX_EDGE_GAP = 0.8
_MAX_MOVING_GAP = 3.0
_MAX_STATIONARY_GAP = 30.0
_CONFIRMATION_COUNT = 3
_BIRTH_SCORE_RATIO = 0.6
_MIN_COVERED_FRACTION = 0.4
_SIZE_UPDATE_RATE = 0.15


@dataclasses.dataclass
class _TrackStates:
    """The live tracks, with one row each."""

    ids: Int[np.ndarray, " n"]
    boxes: Float[np.ndarray, "n 5"]
    velocities: Float[np.ndarray, "n 2"]
    covariances: Float[np.ndarray, "n 2 2"]
    """Of position and velocity along one axis. Both axes have the same."""
    match_times: Float[np.ndarray, " n"]
    match_counts: Int[np.ndarray, " n"]
    confident_counts: Int[np.ndarray, " n"]
    rest_boxes: Float[np.ndarray, "n 5"]
    """The box that the track has stayed near since `rest_times`."""
    rest_times: Float[np.ndarray, " n"]
    confident_times: Float[np.ndarray, " n"]
    has_travelled: Bool[np.ndarray, " n"]
    is_at_edge: Bool[np.ndarray, " n"]
    """Whether the last detection reached the edge of the frame."""

    @classmethod
    def create(cls, ids: np.ndarray, boxes: np.ndarray, is_confident: np.ndarray, time: float) -> Self:
        """Returns new tracks, whose velocity is unknown."""
        count = len(ids)
        covariances = np.tile(np.diag([_POSITION_SIGMA**2, _INITIAL_SPEED_SIGMA**2]), (count, 1, 1))
        return cls(
            ids=ids,
            boxes=boxes,
            velocities=np.zeros((count, 2)),
            covariances=covariances,
            match_times=np.full(count, time),
            match_counts=np.ones(count, int),
            confident_counts=is_confident.astype(int),
            rest_boxes=boxes.copy(),
            rest_times=np.full(count, time),
            confident_times=np.full(count, time),
            has_travelled=np.zeros(count, bool),
            is_at_edge=np.zeros(count, bool),
        )

    def select_rows(self, rows: np.ndarray) -> Self:
        """Returns a copy with only `rows`."""
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def concatenate(self, other: Self) -> Self:
        """Returns these rows, followed by those of `other`."""
        return type(self)(**{name: np.concatenate([column, vars(other)[name]]) for name, column in vars(self).items()})

    @property
    def is_confirmed(self) -> Bool[np.ndarray, " n"]:
        return (self.match_counts >= _CONFIRMATION_COUNT) & (self.confident_counts > 0)

    @property
    def is_stationary(self) -> Bool[np.ndarray, " n"]:
        return np.asarray(self.is_confirmed & (self.is_at_rest | self.is_slow & ~self.has_travelled))

    @property
    def is_slow(self) -> Bool[np.ndarray, " n"]:
        return np.asarray(np.linalg.norm(self.velocities, axis=1) < _MAX_STATIONARY_SPEED)

    @property
    def is_at_rest(self) -> Bool[np.ndarray, " n"]:
        """Unlike the velocity, this is not disturbed when the frame's edge passes over a parked vehicle."""
        return self.confident_times - self.rest_times >= _MIN_REST_SECONDS

    def predict(self, elapsed: float, *, is_lost: Bool[np.ndarray, " n"]) -> None:
        """Advances every track by `elapsed` seconds. A stationary one that `is_lost` stays where it was."""
        is_frozen = is_lost & self.is_stationary
        self.velocities[is_frozen] = 0
        self.boxes[is_frozen & self.is_at_rest] = self.rest_boxes[is_frozen & self.is_at_rest]
        self.boxes[:, :2] += self.velocities * elapsed
        transition = np.array([[1, elapsed], [0, 1]])
        noise = _ACCELERATION_DENSITY * np.array([[elapsed**3 / 3, elapsed**2 / 2], [elapsed**2 / 2, elapsed]])
        is_growing = ~is_frozen | (self.covariances[:, 0, 0] < _MAX_STATIONARY_SIGMA**2)
        self.covariances[is_growing] = transition @ self.covariances[is_growing] @ transition.T + noise

    def update(
        self, rows: np.ndarray, boxes: np.ndarray, *, is_confident: np.ndarray, is_truncated: np.ndarray, time: float
    ) -> None:
        """Corrects the tracks in `rows` with the `boxes` detected at `time`."""
        # A box of the wrong length shows part of the vehicle, so its centre is displaced.
        variances = _POSITION_SIGMA**2 * np.where(is_confident, 1, 2) + (boxes[:, 2] - self.boxes[rows, 2]) ** 2 / 2
        covariances = self.covariances[rows]
        gains = covariances[:, :, 0] / (covariances[:, :1, 0] + variances[:, None])
        residuals = boxes[:, :2] - self.boxes[rows, :2]
        self.boxes[rows, :2] += gains[:, :1] * residuals
        self.velocities[rows] += gains[:, 1:] * residuals
        self.covariances[rows] -= gains[:, :, None] * covariances[:, None, 0]
        self.match_times[rows] = time
        self.is_at_edge[rows] = is_truncated
        self.match_counts[rows] += 1
        self.confident_counts[rows] += is_confident
        size_rates = np.maximum(1 / self.match_counts[rows], _SIZE_UPDATE_RATE)
        self.boxes[rows, 2:4] += size_rates[:, None] * (boxes[:, 2:4] - self.boxes[rows, 2:4])
        axis_errors = (boxes[:, 4] - self.boxes[rows, 4] + np.pi / 2) % np.pi - np.pi / 2
        self.boxes[rows, 4] += np.where(is_confident, 0.7, 0.4) * axis_errors

        rest_radii = _REST_RADIUS + np.where(is_truncated, self.rest_boxes[rows, 2] / 3, 0)
        has_left = np.linalg.norm(self.boxes[rows, :2] - self.rest_boxes[rows, :2], axis=1) > rest_radii
        self.rest_boxes[rows[has_left]] = self.boxes[rows[has_left]]
        self.rest_times[rows[has_left]] = time
        self.has_travelled[rows[has_left]] = True
        self.confident_times[rows[is_confident]] = time


def _find_neighbour_pairs(boxes: np.ndarray, others: np.ndarray, margins: np.ndarray | float) -> tuple[np.ndarray, ...]:
    """Returns the indices of the pairs of `boxes` and `others` that may intersect if the former move by `margins`."""
    if not len(boxes) or not len(others):
        return np.zeros(0, int), np.zeros(0, int)
    radii = (boxes[:, 2] + others[:, 2].max()) / 2 + margins
    neighbours = KDTree(others[:, :2]).query_ball_point(boxes[:, :2], radii)
    return np.arange(len(boxes)).repeat([len(row) for row in neighbours]), np.concatenate(neighbours).astype(int)


def _is_covered(boxes: Float[np.ndarray, "n 5"], others: Float[np.ndarray, "m 5"]) -> Bool[np.ndarray, " n"]:
    """Returns which of `boxes` share too much of their area with one of `others` to be another vehicle."""
    rows, indices = _find_neighbour_pairs(boxes, others, 0.0)
    is_covered = np.zeros(len(boxes), bool)
    if len(rows):
        areas = compute_intersection_area(boxes[rows], others[indices])
        is_covered[rows[areas > _MIN_COVERED_FRACTION * boxes[rows, 2] * boxes[rows, 3]]] = True
    return is_covered


def _compute_affinities(states: _TrackStates, boxes: Float[np.ndarray, "n 5"]) -> tuple[np.ndarray, ...]:
    """Returns the track row, the index into `boxes` and the affinity, from 0 to 1, of each candidate pair."""
    sigmas = np.sqrt(states.covariances[:, 0, 0])
    rows, indices = _find_neighbour_pairs(states.boxes, boxes, _MAX_SLIDE_SIGMAS * sigmas)
    predicted, detected = states.boxes[rows], boxes[indices]
    dx, dy = (detected[:, :2] - predicted[:, :2]).T
    offsets = np.column_stack(to_box_frame(dx, dy, predicted[:, 4]))
    lateral_sigmas = np.minimum(_LATERAL_SIGMA_RATIO * sigmas, _MAX_LATERAL_SIGMA)
    variances = np.column_stack([sigmas, lateral_sigmas])[rows] ** 2
    # The most probable slide, if IoU fell off as a Gaussian of a third of the box's size.
    slides = offsets * variances / (variances + (predicted[:, 2:4] / 3) ** 2)
    predicted[:, :2] += np.column_stack(to_box_frame(slides[:, 0], slides[:, 1], -predicted[:, 4]))
    likelihoods = np.exp(-0.25 * (slides**2 / variances).sum(axis=1))
    return rows, indices, compute_paired_iou(predicted, detected) * likelihoods


def _assign_pairs(rows: np.ndarray, indices: np.ndarray, affinities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the one-to-one subset of the pairs (`rows`, `indices`) with the largest sum of `affinities`."""
    unique_rows, matrix_rows = np.unique(rows, return_inverse=True)
    unique_indices, matrix_columns = np.unique(indices, return_inverse=True)
    matrix = np.zeros((len(unique_rows), len(unique_indices)))
    matrix[matrix_rows, matrix_columns] = affinities
    chosen_rows, chosen_columns = linear_sum_assignment(matrix, maximize=True)
    is_pair = matrix[chosen_rows, chosen_columns] > 0
    return unique_rows[chosen_rows[is_pair]], unique_indices[chosen_columns[is_pair]]


class Associator:
    """Assigns a tracklet id to the detections of successive frames.

    Args:
        score_threshold: The score from which a detection is confident.
        sample_period: The usual seconds between two frames. No allowed gap is shorter than two of them.
    """

    def __init__(self, *, score_threshold: float, sample_period: float) -> None:
        self._score_threshold = score_threshold
        self._min_gap = 2.2 * sample_period
        self._states = _TrackStates.create(np.zeros(0, int), np.zeros((0, 5)), np.zeros(0, bool), 0.0)
        self._time = 0.0
        self._next_id = 0

    def assign_ids(
        self, detections: Detections, time: float, *, is_truncated: Bool[np.ndarray, " n"]
    ) -> Int[np.ndarray, " n"]:
        """Returns the id of each of `detections`, or -1 for none.

        Args:
            detections: One frame's, in metres on the ground.
            time: That frame's time.
            is_truncated: Which boxes reach the edge of the frame.
        """
        self._remove_expired_tracks(time)
        states = self._states
        states.predict(time - self._time, is_lost=states.match_times < self._time)
        self._time = time
        is_confident = detections.scores >= self._score_threshold
        track_rows = self._match_detections(detections.boxes, is_confident)
        is_matched = track_rows >= 0
        states.update(
            track_rows[is_matched],
            detections.boxes[is_matched],
            is_confident=is_confident[is_matched],
            is_truncated=is_truncated[is_matched],
            time=time,
        )

        ids = np.full(len(detections), -1, np.int32)
        ids[is_matched] = states.ids[track_rows[is_matched]]
        births = self._select_births(detections, states.boxes[track_rows[is_matched]], is_matched)
        ids[births] = self._next_id + np.arange(len(births))
        self._next_id += len(births)
        new_states = _TrackStates.create(ids[births], detections.boxes[births], is_confident[births], time)
        self._states = states.select_rows(~self._find_displaced_tracks()).concatenate(new_states)
        return ids

    def _find_displaced_tracks(self) -> Bool[np.ndarray, " n"]:
        """Returns a mask of the lost stationary tracks that a moving vehicle has driven over, so they have left."""
        states = self._states
        lost_rows = np.flatnonzero(states.is_stationary & (self._time - states.match_times > _MAX_LOW_SCORE_GAP))
        moving_boxes = states.boxes[states.is_confirmed & ~states.is_stationary & (states.match_times == self._time)]
        is_displaced = np.zeros(len(states.ids), bool)
        is_displaced[lost_rows] = _is_covered(states.boxes[lost_rows], moving_boxes)
        return is_displaced

    def _remove_expired_tracks(self, time: float) -> None:
        states = self._states
        # The box of a vehicle that drives under an occluder seems to stop at its edge, where the next one will pass.
        can_coast = states.is_confirmed & ~states.is_at_edge & ~states.is_slow
        max_gaps = np.select(
            [states.is_stationary, can_coast, states.is_confirmed],
            [_MAX_STATIONARY_GAP, _MAX_MOVING_GAP, _MAX_EDGE_GAP],
            _MAX_TENTATIVE_GAP,
        )
        self._states = states.select_rows(time - states.match_times <= np.maximum(max_gaps, self._min_gap))

    def _match_detections(self, boxes: np.ndarray, is_confident: np.ndarray) -> Int[np.ndarray, " n"]:
        """Returns the row of the track that each of `boxes` continues, or -1."""
        states = self._states
        rows, indices, affinities = _compute_affinities(states, boxes)
        is_recent = (self._time - states.match_times <= max(_MAX_LOW_SCORE_GAP, self._min_gap))[rows]
        is_confirmed = states.is_confirmed[rows]
        is_strong = is_confident[indices] & (affinities >= _MIN_AFFINITY)
        is_weak = affinities >= _MIN_LOW_SCORE_AFFINITY
        stages = [
            is_confirmed & is_recent & is_strong,
            is_confirmed & is_recent & is_weak,
            is_recent & (is_strong | is_weak) & (states.match_counts[rows] > 1),
            is_confirmed & np.where(states.is_stationary[rows], affinities >= _MIN_STATIONARY_AFFINITY, is_strong),
            is_recent & (is_strong | is_weak),
        ]
        track_rows = np.full(len(boxes), -1)
        is_free = np.ones(len(states.ids), bool)
        for is_eligible in stages:
            pairs = is_eligible & is_free[rows] & (track_rows[indices] < 0)
            matched_rows, matched_indices = _assign_pairs(rows[pairs], indices[pairs], affinities[pairs])
            track_rows[matched_indices] = matched_rows
            is_free[matched_rows] = False
        return track_rows

    def _select_births(self, detections: Detections, tracked_boxes: np.ndarray, is_matched: np.ndarray) -> np.ndarray:
        """Returns the indices of the unmatched `detections` that are no part of one of `tracked_boxes`."""
        candidates = np.flatnonzero(~is_matched & (detections.scores >= _BIRTH_SCORE_RATIO * self._score_threshold))
        return np.asarray(candidates[~_is_covered(detections.boxes[candidates], tracked_boxes)])


def group_by_id(ids: Sequence[Int[np.ndarray, " _"]]) -> list[Int[np.ndarray, " _"]]:
    """Returns, for each id of 0 or more, its ascending indices into the concatenation of `ids`."""
    all_ids = np.concatenate(ids)
    order = np.argsort(all_ids, kind="stable")[np.count_nonzero(all_ids < 0) :]
    return np.split(order, np.flatnonzero(np.diff(all_ids[order])) + 1) if len(order) else []
