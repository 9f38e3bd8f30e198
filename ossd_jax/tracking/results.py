"""The tracks of one video, and the tables derived from them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.formats.georeference import Georeference
from ossd_jax.formats.video import Video
from ossd_jax.geometry.boxes import wrap_angle
from ossd_jax.tracking.camera_path import CameraPath
from ossd_jax.tracking.homography import is_in_frame, project_boxes
from ossd_jax.tracking.smoothing import Track

if TYPE_CHECKING:
    import shapely
    from jaxtyping import Float, Int

    from ossd_jax.analysis.movements import Table, Trajectory

_FRAMES_PER_CHUNK = 256
_MIN_MOVING_SPEED = 0.5


class TrackRows(NamedTuple):
    """One row for each vehicle in each frame, sorted by frame and then by track."""

    frames: Int[np.ndarray, " n"]
    track_indices: Int[np.ndarray, " n"]
    boxes: Float[np.ndarray, "n 5"]
    """In the frame's own pixels."""
    ground_boxes: Float[np.ndarray, "n 5"]
    scores: Float[np.ndarray, " n"]
    speeds: Float[np.ndarray, " n"]


NO_ROWS = TrackRows(*np.zeros((2, 0), int), *np.zeros((2, 0, 5)), *np.zeros((2, 0)))


def _get_time_span(track: Track) -> tuple[float, float]:
    """Returns when `track` starts and ends: halfway between its outermost detection and the next sample."""
    start = track.times[0] if track.scores[0] else track.times[:2].mean()
    end = track.times[-1] if track.scores[-1] else track.times[-2:].mean()
    return float(start), float(end)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrackingResults:
    """The input of every track writer. A track's id is its index into `tracks` plus 1."""

    video: Video
    frame_times: Float[np.ndarray, " frames"]
    tracks: Sequence[Track]
    camera_paths: Mapping[int, CameraPath]
    """By shot."""
    class_names: tuple[str, ...]
    gsd: float
    """The metres per pixel of the first frame."""
    first_frame_to_ground: Float[np.ndarray, "3 3"]
    georeference: Georeference | None
    """Of the ground plane, as a raster with pixels of one metre."""
    lines: Mapping[str, shapely.Geometry]
    zones: Mapping[str, shapely.Geometry]
    interval: float
    input_paths: Sequence[Path]

    def __len__(self) -> int:
        return len(self.tracks)

    @property
    def duration(self) -> float:
        """The seconds from the start of the first frame to the end of the last."""
        return float(2 * self.frame_times[-1] - self.frame_times[-2:][0])

    def _interpolate_track(self, index: int, start_frame: int, stop_frame: int) -> TrackRows:
        track = self.tracks[index]
        times = self.frame_times[start_frame:stop_frame]
        # Slicing keeps the cost of one chunk independent of the track's length.
        first, last = np.searchsorted(track.times, times[[0, -1]])
        samples = slice(max(first - 1, 0), last + 1)
        x, y, angles, speeds, scores = (
            np.interp(times, track.times[samples], values[samples])
            for values in (*track.positions.T, track.angles, track.speeds, track.scores)
        )
        ground_boxes = np.column_stack(np.broadcast_arrays(x, y, track.length, track.width, angles))
        boxes = project_boxes(ground_boxes, np.linalg.inv(self.camera_paths[track.shot].interpolate_poses(times)))
        rows = (np.arange(start_frame, stop_frame), np.full(len(times), index), boxes, ground_boxes, scores, speeds)
        is_visible = is_in_frame(boxes[:, :2], self.video.size)
        return TrackRows(*(column[is_visible] for column in rows))

    @functools.cached_property
    def _frame_spans(self) -> Int[np.ndarray, "tracks 2"]:
        """The first frame of each track, and the one after its last."""
        time_spans = np.array([_get_time_span(track) for track in self.tracks]).reshape(-1, 2)
        return np.searchsorted(self.frame_times, time_spans + np.array([-1e-6, 1e-6]))

    def generate_rows(self) -> Iterator[tuple[range, TrackRows]]:
        """Yields consecutive ranges of frames with their rows, so that a writer's memory use is constant."""
        for start in range(0, len(self.frame_times), _FRAMES_PER_CHUNK):
            stop = min(start + _FRAMES_PER_CHUNK, len(self.frame_times))
            spans = self._frame_spans.clip(start, stop)
            indices = np.flatnonzero(spans[:, 0] < spans[:, 1]).tolist()
            parts = [NO_ROWS, *(self._interpolate_track(index, *spans[index]) for index in indices)]
            columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
            order = np.argsort(columns[0], kind="stable")
            yield range(start, stop), TrackRows(*(column[order] for column in columns))

    def build_columns(self, rows: TrackRows) -> dict[str, np.ndarray]:
        """Returns the columns of the track table for `rows`, rounded as the CSV file has them."""
        class_indices = np.array([self.tracks[index].class_index for index in rows.track_indices.tolist()], int)
        x, y, length, width = rows.boxes[:, :4].round(2).T
        columns = {
            "frame": rows.frames,
            "time": self.frame_times[rows.frames].round(4),
            "track_id": rows.track_indices + 1,
            "x": x,
            "y": y,
            "length": length,
            "width": width,
            "angle": np.degrees(wrap_angle(rows.boxes[:, 4])).round(2),
            "score": rows.scores.round(3),
            "class": np.array(self.class_names, object)[class_indices],
            "speed": rows.speeds.round(2),
            "ground_x": rows.ground_boxes[:, 0].round(2),
            "ground_y": rows.ground_boxes[:, 1].round(2),
        }
        if self.georeference:
            is_registered = np.array([self.tracks[index].shot == 0 for index in rows.track_indices.tolist()], bool)
            lon, lat, bearing, _, _ = np.where(is_registered, self.georeference.places(rows.ground_boxes).T, np.nan)
            columns |= {"lon": lon.round(8), "lat": lat.round(8), "bearing": bearing.round(2) % 360}
        return columns

    @functools.cached_property
    def summary(self) -> Table:
        """One row per track, as columns by name."""
        tracks = self.tracks
        start_frames, stop_frames = self._frame_spans.T
        distances = [float(np.trapezoid(track.speeds, track.times)) for track in tracks]
        return {
            "track_id": list(range(1, len(tracks) + 1)),
            "class": [self.class_names[track.class_index] for track in tracks],
            "start": self.frame_times[start_frames].round(3).tolist(),
            "end": self.frame_times[stop_frames - 1].round(3).tolist(),
            "length_m": [round(track.length, 2) for track in tracks],
            "width_m": [round(track.width, 2) for track in tracks],
            "distance_m": [round(distance, 1) for distance in distances],
            "mean_speed": [
                round(distance / float(np.ptp(track.times)), 2)
                for distance, track in zip(distances, tracks, strict=True)
            ],
            "max_speed": [round(float(track.speeds.max()), 2) for track in tracks],
            "stopped_seconds": [
                round(float(np.trapezoid((track.speeds < _MIN_MOVING_SPEED) * 1.0, track.times)), 1) for track in tracks
            ],
            "score": [round(float(track.scores[track.scores > 0].mean()), 3) for track in tracks],
            "front_score": [round(track.front_score, 3) for track in tracks],
            "moving": [int(track.is_moving) for track in tracks],
        }

    def _list_trajectories(self) -> list[Trajectory]:
        from ossd_jax.analysis.movements import Trajectory

        return [
            Trajectory(self.class_names[track.class_index], track.times, track.positions)
            for track in self.tracks
            if track.is_moving and track.shot == 0
        ]

    @functools.cached_property
    def line_counts(self) -> Table | None:
        """The columns start, end, line, direction, class and count, or None without lines."""
        if not self.lines:
            return None
        from ossd_jax.analysis.movements import count_crossings

        trajectories = self._list_trajectories()
        return count_crossings(
            trajectories, self.lines, class_names=self.class_names, duration=self.duration, interval=self.interval
        )

    @functools.cached_property
    def turning_movements(self) -> Table | None:
        """The columns start, end, origin, destination, class and count, or None without zones."""
        if not self.zones:
            return None
        from ossd_jax.analysis.movements import count_movements

        trajectories = self._list_trajectories()
        return count_movements(
            trajectories, self.zones, class_names=self.class_names, duration=self.duration, interval=self.interval
        )

    def get_tables(self) -> dict[str, Table]:
        """Returns the summary and whichever count tables exist, by the name that their files and layers have."""
        tables = {"summary": self.summary, "lines": self.line_counts, "turns": self.turning_movements}
        return {name: table for name, table in tables.items() if table is not None}
