"""One offline HTML page with the trajectories, coloured by speed over a mosaic of the video, and the count tables."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import shapely

from ossd_jax.formats import webpage
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.tracking.homography import get_frame_corners, project_points
from ossd_jax.tracking.results import TrackingResults
from ossd_jax.tracking.smoothing import Track
from ossd_jax.tracking.speed_colours import PARKED_COLOUR, SPEED_COLOURS, SpeedScale

if TYPE_CHECKING:
    from jaxtyping import Float

_ASSETS = Path(__file__).with_name("assets")
_MAX_MOSAIC_PIXELS = 12_000_000
_MAX_MOSAIC_SIZE = 16_000
"""WebP allows 16,383 pixels."""
_MIN_NEW_AREA_FRACTION = 0.08
_POSE_STRIDE = 4
_SIMPLIFICATION_METRES = 0.1


def _choose_mosaic_poses(results: TrackingResults) -> dict[float, Float[np.ndarray, "3 3"]]:
    """Returns the pose by time of each frame that shows enough new ground. A hover needs only its first frame."""
    path = results.camera_paths.get(0)
    poses = {0.0: results.first_frame_to_ground}
    corners = get_frame_corners(results.video.size)
    covered = shapely.MultiPoint(project_points(corners, poses[0.0])).convex_hull
    for index in range(0, len(path.times), _POSE_STRIDE) if path else []:
        assert path
        footprint = shapely.MultiPoint(project_points(corners, path.to_ground[index])).convex_hull
        if footprint.difference(covered).area > _MIN_NEW_AREA_FRACTION * footprint.area:
            poses[float(path.times[index])] = path.to_ground[index]
            covered = covered.union(footprint)
    return poses


def _build_mosaic(results: TrackingResults) -> dict[str, Any]:
    """Returns the data URL of the ground's image, in which earlier frames lie on top, and its bounds in metres."""
    poses = _choose_mosaic_poses(results)
    size = results.video.size
    outline = project_points(get_frame_corners(size), np.array(list(poses.values()))[:, None]).reshape(-1, 2)
    origin, extent = outline.min(axis=0), np.ptp(outline, axis=0)
    gsd = max(results.gsd, math.sqrt(extent.prod() / _MAX_MOSAIC_PIXELS), extent.max() / _MAX_MOSAIC_SIZE)
    mosaic_size = np.maximum(np.round(extent / gsd), 1).astype(int)
    read_size = np.maximum(np.round(np.multiply(size, results.gsd / gsd)), 1).astype(int)
    # Both matrices work in OpenCV's coordinates, whose origin is the centre of the first pixel.
    to_mosaic = np.array([[1, 0, -origin[0] - gsd / 2], [0, 1, -origin[1] - gsd / 2], [0, 0, gsd]])
    to_frame = np.diag([*(size / read_size), 1]) @ [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]
    mosaic = np.zeros((mosaic_size[1], mosaic_size[0], 4), np.uint8)
    with contextlib.closing(results.video.read_frames()) as frames:
        for time, pose in poses.items():
            frame = next(frame for frame in frames if frame.time >= time)
            rgba = cv2.cvtColor(frame.read_rgb(tuple(read_size.tolist())), cv2.COLOR_RGB2RGBA)
            warped = cv2.warpPerspective(rgba, to_mosaic @ pose @ to_frame, mosaic_size.tolist())
            cv2.copyTo(warped, (warped[..., 3] > mosaic[..., 3]).view(np.uint8), mosaic)
    url = webpage.encode_data_url(np.ascontiguousarray(mosaic[..., :3]), mosaic[..., 3] == 255)
    return {"url": url, "bounds": [origin.tolist(), (origin + mosaic_size * gsd).tolist()]}


def _list_points(shape: shapely.Geometry) -> list[list[float]]:
    return list(shapely.get_coordinates(shape).round(2).tolist())


def _describe_track(track: Track, scale: SpeedScale) -> dict[str, Any]:
    """Returns a parked `track` as its outline, and a moving one as runs of one colour."""
    if not track.is_moving:
        box = np.array([*track.positions[0], track.length, track.width, track.angles[0]], float)
        return {"outline": box_corners(box).round(2).tolist()}
    levels = scale.get_levels(track.speeds[:-1])
    starts = [0, *(np.flatnonzero(np.diff(levels)) + 1).tolist()]
    runs = []
    for start, stop in zip(starts, [*starts[1:], len(levels)], strict=True):
        run = shapely.LineString(track.positions[start : stop + 1]).simplify(_SIMPLIFICATION_METRES)
        runs.append({"level": int(levels[start]), "points": _list_points(run)})
    return {"runs": runs}


def write_trajectory_page(path: Path, results: TrackingResults) -> None:
    """Writes the page of `results` to `path`."""
    scale = SpeedScale.from_tracks(results.tracks)
    outlines = [*results.lines.items(), *((name, zone.boundary) for name, zone in results.zones.items())]
    data = {
        "name": results.video.path.name,
        "duration": results.duration,
        "mosaic": _build_mosaic(results),
        "groundToFirstFrame": np.linalg.inv(results.first_frame_to_ground).tolist(),
        "speedStep": scale.step_kmh,
        "speedColours": [f"rgb{colour}" for colour in SPEED_COLOURS],
        "parkedColour": f"rgb{PARKED_COLOUR}",
        "tracks": [_describe_track(track, scale) if track.shot == 0 else {} for track in results.tracks],
        "shapes": [
            {
                "name": name,
                "isLine": index < len(results.lines),
                "parts": list(map(_list_points, shapely.get_parts(shape))),
            }
            for index, (name, shape) in enumerate(outlines)
        ],
        "tables": results.get_tables(),
    }
    webpage.write_page(
        path,
        title=f"Tracks in {results.video.path.name}",
        body=_ASSETS / "trajectories.html",
        styles=[_ASSETS / "trajectories.css"],
        modules=[webpage.ASSETS / "dom.js", _ASSETS / "trajectories.js"],
        data=data,
    )
