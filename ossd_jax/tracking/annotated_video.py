"""Draws the tracks onto their video: boxes coloured by speed, ids, trails, lines and zones."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import shapely

from ossd_jax.formats.video import Frame, write_video
from ossd_jax.imaging.drawing import MIN_ARROWHEAD_FRONT_SCORE, Colour, draw_boxes
from ossd_jax.tracking.homography import project_points
from ossd_jax.tracking.progress import show_frame_progress
from ossd_jax.tracking.results import TrackingResults, TrackRows
from ossd_jax.tracking.speed_colours import KMH_PER_MPS, PARKED_COLOUR, SPEED_COLOURS, SpeedScale

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

type _Image = UInt8[np.ndarray, "height width 3"]

_TRAIL_SECONDS = 2.0
_SHAPE_COLOUR = (255, 255, 255)
_LABEL_BACKGROUND = (20, 24, 28)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_MAX_COORDINATE = 1e5


def _draw_label(image: _Image, text: str, centre: Float[np.ndarray, " 2"], *, colour: Colour) -> None:
    font_scale = max(len(image) / 2000, 0.35)
    (width, height), _ = cv2.getTextSize(text, _FONT, font_scale, 1)
    left, top = (centre.clip(-_MAX_COORDINATE, _MAX_COORDINATE) - (width / 2, height / 2)).astype(int).tolist()
    cv2.rectangle(image, (left - 3, top - 2), (left + width + 3, top + height + 3), _LABEL_BACKGROUND, cv2.FILLED)
    cv2.putText(image, text, (left, top + height - 1), _FONT, font_scale, colour, 1, cv2.LINE_AA)


def _draw_polyline(image: _Image, points: Float[np.ndarray, "n 2"], *, colour: Colour) -> None:
    vertices = points.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.int32)
    cv2.polylines(image, [vertices], False, colour, max(round(len(image) / 540), 1), cv2.LINE_AA)


def _draw_shapes(image: _Image, results: TrackingResults, to_frame: Float[np.ndarray, "3 3"]) -> None:
    for name, shape in [*results.lines.items(), *((name, zone.boundary) for name, zone in results.zones.items())]:
        for part in shapely.get_parts(shape):
            _draw_polyline(image, project_points(shapely.get_coordinates(part), to_frame), colour=_SHAPE_COLOUR)
        _draw_label(image, name, project_points(np.array(shape.centroid.coords[0]), to_frame), colour=_SHAPE_COLOUR)


def _annotate_frame(frame: Frame, rows: TrackRows, results: TrackingResults, scale: SpeedScale) -> _Image:
    tracks = [results.tracks[index] for index in rows.track_indices.tolist()]
    colours = [
        SPEED_COLOURS[level] if track.is_moving else PARKED_COLOUR
        for track, level in zip(tracks, scale.get_levels(rows.speeds), strict=True)
    ]
    has_front = np.array([track.front_score >= MIN_ARROWHEAD_FRONT_SCORE for track in tracks], bool)
    image = frame.read_rgb(results.video.size)
    image = draw_boxes(image, rows.boxes, np.arange(len(tracks)), front_known=has_front, colours=colours)
    to_frame_by_shot = {
        shot: np.linalg.inv(path.interpolate_poses(np.array([frame.time]))[0])
        for shot, path in results.camera_paths.items()
        if path.times[0] <= frame.time <= path.times[-1]
    }
    if 0 in to_frame_by_shot:
        _draw_shapes(image, results, to_frame_by_shot[0])
    for row, track in enumerate(tracks):
        label = str(rows.track_indices[row] + 1)
        label_centre = rows.boxes[row, :2]
        if track.is_moving:
            samples = slice(*np.searchsorted(track.times, [frame.time - _TRAIL_SECONDS, frame.time]))
            trail = np.vstack([track.positions[samples], rows.ground_boxes[row, :2]])
            _draw_polyline(image, project_points(trail, to_frame_by_shot[track.shot]), colour=colours[row])
            label += f": {rows.speeds[row] * KMH_PER_MPS:.0f} km/h"
            label_centre = label_centre - (0, 0.7 * rows.boxes[row, 2])
        _draw_label(image, label, label_centre, colour=_SHAPE_COLOUR if track.is_moving else PARKED_COLOUR)
    return image


def _generate_images(frames: Iterator[Frame], results: TrackingResults) -> Iterator[tuple[float, _Image]]:
    scale = SpeedScale.from_tracks(results.tracks)
    for indices, rows in results.generate_rows():
        for frame in itertools.islice(frames, len(indices)):
            frame_rows = slice(*np.searchsorted(rows.frames, [frame.index, frame.index + 1]))
            yield (
                frame.time,
                _annotate_frame(frame, TrackRows(*(column[frame_rows] for column in rows)), results, scale),
            )


def write_annotated_video(path: Path, results: TrackingResults, *, progress: bool = False) -> None:
    """Decodes the video of `results` again, and writes it to `path` with the tracks. `progress` shows a bar."""
    frame_count = len(results.frame_times)
    with contextlib.closing(results.video.read_frames()) as frames:
        images: Iterable[tuple[float, _Image]] = _generate_images(frames, results)
        if progress:
            images = show_frame_progress(images, "encoding", frame_count)
        write_video(path, images, fps=frame_count / (results.duration or 1))
