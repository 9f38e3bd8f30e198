"""Scores tracks against the ground truth of a `SyntheticVideo`. Identity metrics come from motmetrics."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ossd_jax.formats.georeference import apply_affine
from ossd_jax.formats.text.csv_tables import write_table
from ossd_jax.formats.video import write_video
from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.scenes import SyntheticVideo
from ossd_jax.tracking.pipeline import track_vehicles

_MIN_IOU = 0.5
_LINE_STATION = 15.0
"""A counting line crosses each arm this many metres from the junction, behind the first car of its queue."""
_LINE_HALF_LENGTH = 3.2
_BORDERLINE_DISTANCE = 0.25
_ARM_DIRECTIONS = {"east": 1, "south": 1j, "west": -1, "north": -1j}


class TrackingScores(NamedTuple):
    """The metrics of one video."""

    idf1: float
    id_switch_count: int
    speed_error: float
    """The mean absolute error in metres per second, over the boxes of vehicles that move at some time."""
    max_parked_speed: float
    reversed_fraction: float
    """Of the same boxes as `speed_error`, those whose front is wrong."""


def score_tracks(video: SyntheticVideo, columns: Mapping[str, np.ndarray]) -> TrackingScores:
    """Scores `columns`, those of the track CSV, at a rotated IoU of 0.5. Vehicles truncated in `video` are ignored."""
    import motmetrics

    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    boxes = np.column_stack([*(columns[name] for name in ("x", "y", "length", "width")), np.radians(columns["angle"])])
    is_moving = np.nan_to_num(video.speeds).any(axis=0)
    speed_errors, heading_errors, parked_speeds = [], [], []
    for index in range(len(video.times)):
        ids, labels, speeds = video.get_labels(index)
        rows = np.arange(*np.searchsorted(columns["frame"], [index, index + 1]))
        ious = compute_paired_iou(labels.boxes[:, None], boxes[rows])
        is_scored = ~(ious[labels.ignore] >= _MIN_IOU).any(axis=0)
        rows, ious = rows[is_scored], ious[~labels.ignore][:, is_scored]
        ids, speeds, labels = ids[~labels.ignore], speeds[~labels.ignore], labels[~labels.ignore]
        accumulator.update(ids, columns["track_id"][rows], np.where(ious >= _MIN_IOU, 1 - ious, np.nan))
        label_rows, matches = np.nonzero(ious >= _MIN_IOU)
        is_driven = is_moving[ids[label_rows]]
        errors = np.abs(columns["speed"][rows[matches]] - speeds[label_rows])
        speed_errors.append(errors[is_driven])
        parked_speeds.append(errors[~is_driven])
        heading_errors.append(compute_heading_error(boxes[rows[matches], 4], labels.boxes[label_rows, 4])[is_driven])
    metrics = motmetrics.metrics.create().compute(accumulator, metrics=["idf1", "num_switches"], return_dataframe=False)
    return TrackingScores(
        idf1=float(metrics["idf1"]),
        id_switch_count=int(metrics["num_switches"]),
        speed_error=float(np.concatenate(speed_errors).mean()),
        max_parked_speed=float(np.concatenate(parked_speeds).max(initial=0)),
        reversed_fraction=float((np.concatenate(heading_errors) > np.pi / 2).mean()),
    )


def write_counting_lines(path: Path, video: SyntheticVideo) -> None:
    """Writes the counting lines to the CSV file `path`, in the pixels of the first frame of `video`."""
    rows = []
    for name, direction in _ARM_DIRECTIONS.items():
        ends = direction * (_LINE_STATION + np.array([1j, -1j]) * _LINE_HALF_LENGTH)
        rows.append([name, *apply_affine(video.ground_to_frame[0], np.column_stack([ends.real, ends.imag])).ravel()])
    write_table(path, ["name", "x1", "y1", "x2", "y2"], rows)


def count_true_crossings(video: SyntheticVideo) -> collections.Counter[tuple[str, str]]:
    """Returns the crossings in `video` by line and direction, from the simulation and not from `find_crossings`."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, direction in _ARM_DIRECTIONS.items():
        positions = (video.ground_boxes[..., :2] @ [1, 1j]) / direction
        is_on_arm = np.abs(positions.imag[1:]) < _LINE_HALF_LENGTH
        before, after = positions.real[:-1] - _LINE_STATION, positions.real[1:] - _LINE_STATION
        counts[name, "left_to_right"] = int((is_on_arm & (before <= 0) & (after > 0)).sum())
        counts[name, "right_to_left"] = int((is_on_arm & (before > 0) & (after <= 0)).sum())
    return counts


def _count_borderline_vehicles(video: SyntheticVideo) -> int:
    """Returns how many vehicles of `video` stand on a counting line in its first or last frame."""
    positions = (video.ground_boxes[[0, -1], :, :2] @ [1, 1j])[..., None] / list(_ARM_DIRECTIONS.values())
    is_on_arm = np.abs(positions.imag) < _LINE_HALF_LENGTH
    return int((is_on_arm & (np.abs(positions.real - _LINE_STATION) < _BORDERLINE_DISTANCE)).sum())


def evaluate_synthetic_video(seed: int, directory: Path, *, weights: str = "fast") -> str:
    """Encodes the video of `seed` into `directory`, tracks it with `weights`, and returns a JSON line."""
    gsd, fps = 0.1, 25
    video = SyntheticVideo(seed, gsd=gsd, fps=fps)
    video_path, lines_path = directory / f"traffic_{seed}.mp4", directory / f"traffic_{seed}_lines.csv"
    write_video(video_path, ((time, video.draw_frame(index)) for index, time in enumerate(video.times)), fps=fps)
    write_counting_lines(lines_path, video)
    tracks = track_vehicles(video_path, gsd=gsd, lines=lines_path, weights=weights)
    assert tracks.line_counts
    expected = count_true_crossings(video)
    errors = expected.copy()
    for line, direction, count in zip(
        *(tracks.line_counts[name] for name in ("line", "direction", "count")), strict=True
    ):
        errors[line, direction] -= count
    scores = {name: round(value, 4) for name, value in score_tracks(video, tracks.to_columns())._asdict().items()}
    crossings = {"crossing_count": expected.total(), "crossing_error_count": sum(map(abs, errors.values()))}
    return json.dumps({"seed": seed, **scores, **crossings, "borderline_count": _count_borderline_vehicles(video)})
