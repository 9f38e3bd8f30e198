"""From the observations of a video to its tracks, with no access to pixels."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.geometry.boxes import box_corners
from ossd_jax.records import Detections
from ossd_jax.tracking.association import Associator, group_by_id
from ossd_jax.tracking.camera_path import CameraPath
from ossd_jax.tracking.homography import compute_scale, project_boxes, project_points
from ossd_jax.tracking.observations import Observations, Sample
from ossd_jax.tracking.smoothing import Track, build_track
from ossd_jax.tracking.stitching import stitch_tracklets

if TYPE_CHECKING:
    from jaxtyping import Float

_MIN_DETECTION_COUNT = 3
_MIN_PARKED_SECONDS = 1.0
_MIN_PARKED_CONFIDENT_FRACTION = 0.2
_MIN_DRIVEN_LENGTHS = 2.0
_EDGE_MARGIN_WIDTHS = 0.15


def _find_touched_edges(boxes: Float[np.ndarray, "n 5"], frame_size: tuple[int, int]) -> Float[np.ndarray, "n 2"]:
    """Returns -1, 0 or 1 along x and y for each of the pixel `boxes`: the side at which it reaches the frame's edge."""
    corners = box_corners(boxes)
    margins = _EDGE_MARGIN_WIDTHS * boxes[:, 3:4]
    return np.asarray((corners.max(axis=1) > frame_size - margins).astype(float) - (corners.min(axis=1) < margins))


def _compute_camera_travel(to_ground: Float[np.ndarray, "n 3 3"], frame_size: tuple[int, int]) -> float:
    """Returns how far the view moves over the poses `to_ground`, as a fraction of the frame's longer side."""
    centres = project_points(np.divide(frame_size, 2), to_ground)
    return float(np.linalg.norm(np.ptp(centres, axis=0)) / (max(frame_size) * compute_scale(to_ground[0], frame_size)))


def _compute_outward_directions(
    boxes: Float[np.ndarray, "n 5"], to_ground: Float[np.ndarray, "n 3 3"], frame_size: tuple[int, int]
) -> Float[np.ndarray, "n 2"]:
    """Returns a ground vector out of the frame for each of the pixel `boxes` that reaches its edge, or else zero."""
    directions = _find_touched_edges(boxes, frame_size)
    return project_points(boxes[:, :2] + directions, to_ground) - project_points(boxes[:, :2], to_ground)


def _is_vehicle(track: Track, *, score_threshold: float, shot_duration: float) -> bool:
    """Rejects the tracks of false positives. Driving is evidence in itself, so a parked vehicle needs better scores."""
    is_confident = track.scores >= score_threshold
    detection_count = np.count_nonzero(track.scores)
    extent = np.linalg.norm(np.ptp(track.positions, axis=0))
    if track.is_moving and extent > _MIN_DRIVEN_LENGTHS * track.length:
        is_persistent = detection_count >= max(3 * _MIN_DETECTION_COUNT, 0.8 * len(track.times))
        return bool(is_confident.sum() >= _MIN_DETECTION_COUNT or is_persistent)
    confident_seconds = np.gradient(track.times)[is_confident].sum()
    is_lasting = confident_seconds >= min(_MIN_PARKED_SECONDS, shot_duration / 2) / (2 if track.is_moving else 1)
    return bool(is_lasting and is_confident.sum() >= _MIN_PARKED_CONFIDENT_FRACTION * detection_count)


def _track_shot(
    samples: Sequence[Sample], path: CameraPath, *, frame_size: tuple[int, int], score_threshold: float
) -> Iterator[Track]:
    associator = Associator(score_threshold=score_threshold, sample_period=float(np.median(np.diff(path.times))))
    ids, linked_parts = [], []
    for sample, to_ground in zip(samples, path.to_ground, strict=True):
        ground_boxes = project_boxes(sample.detections.boxes.astype(float), to_ground)
        is_truncated = _find_touched_edges(sample.detections.boxes, frame_size).any(axis=1)
        ground_detections = sample.detections.replace_boxes(ground_boxes)
        sample_ids = associator.assign_ids(ground_detections, sample.time, is_truncated=is_truncated)
        ids.append(sample_ids[sample_ids >= 0])
        linked_parts.append(sample.detections[sample_ids >= 0])
    linked = Detections.concatenate(linked_parts)
    sample_indices = np.arange(len(samples), dtype=np.int32).repeat([len(sample_ids) for sample_ids in ids])

    def smooth_rows(rows: np.ndarray) -> Track:
        indices = sample_indices[rows]
        pixel_boxes, to_ground = linked.boxes[rows].astype(float), path.to_ground[indices]
        # The vehicle appeared, and vanished, at some frame between two samples.
        start = max(indices[0] - 1, 0)
        return build_track(
            path.times[start : indices[-1] + 2],
            indices - start,
            linked[rows].replace_boxes(project_boxes(pixel_boxes, to_ground)),
            outward_directions=_compute_outward_directions(pixel_boxes, to_ground, frame_size),
            camera_travel=_compute_camera_travel(to_ground, frame_size),
            shot=samples[0].shot,
        )

    groups = [rows for rows in group_by_id(ids) if len(rows) >= _MIN_DETECTION_COUNT]
    tracklets = [smooth_rows(rows) for rows in groups]
    is_at_edge = np.array([_find_touched_edges(linked.boxes[rows[[0, -1]]], frame_size).any(axis=1) for rows in groups])
    is_credible = [
        np.count_nonzero(tracklet.scores >= score_threshold) >= _MIN_DETECTION_COUNT for tracklet in tracklets
    ]
    is_open = ~is_at_edge.reshape(-1, 2).astype(bool) & np.array(is_credible, bool)[:, None]
    for chain in stitch_tracklets(tracklets, is_open=is_open):
        track = tracklets[chain[0]] if len(chain) == 1 else smooth_rows(np.concatenate([groups[i] for i in chain]))
        if _is_vehicle(track, score_threshold=score_threshold, shot_duration=np.ptp(path.times)):
            yield track


def compute_tracks(
    observations: Observations, first_frame_to_ground: Float[np.ndarray, "3 3"], *, score_threshold: float
) -> tuple[list[Track], dict[int, CameraPath]]:
    """Associates and smooths `observations`.

    Args:
        observations: The result of `observe_video`.
        first_frame_to_ground: The homography from the pixels of the first frame to metres.
        score_threshold: The score from which a detection is confident.

    Returns:
        The tracks in order of appearance, and the camera path of each shot that is long enough to have any.
    """
    samples_by_shot = collections.defaultdict(list)
    for sample in observations.samples:
        samples_by_shot[sample.shot].append(sample)
    tracks: list[Track] = []
    paths = {}
    for shot, samples in samples_by_shot.items():
        if len(samples) < _MIN_DETECTION_COUNT:
            continue
        poses = first_frame_to_ground @ np.array([sample.to_first_frame for sample in samples])
        paths[shot] = CameraPath(np.array([sample.time for sample in samples]), poses / poses[:, 2:, 2:])
        tracks += _track_shot(samples, paths[shot], frame_size=observations.frame_size, score_threshold=score_threshold)
    return sorted(tracks, key=lambda track: track.times[0]), paths
