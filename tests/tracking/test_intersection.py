"""A real drone clip, against another model's tracks."""

import numpy as np

import ossd_jax
from ossd_jax.tracking.homography import project_points

GSD = 0.047


def test_tracks_cover_the_reference(shared):
    tracks = ossd_jax.track_vehicles(shared / "data/video/intersection.mp4", gsd=GSD)
    columns = tracks.to_columns()
    reference = np.loadtxt(shared / "data/video/intersection_tracks.csv", delimiter=",", skiprows=1)
    frames, ids, centres = reference[:, 0].astype(int), reference[:, 1], reference[:, 2:4]
    ground_centres = project_points(centres, tracks.camera_paths[0].interpolate_poses(tracks.frame_times[frames]))
    matched_ids = np.zeros(len(reference), int)
    for frame in np.unique(frames):
        rows = columns["frame"] == frame
        offsets = centres[frames == frame, None] - np.column_stack([columns["x"][rows], columns["y"][rows]])
        distances = np.linalg.norm(offsets, axis=-1) * GSD
        nearest_ids = columns["track_id"][rows][distances.argmin(axis=1)]
        matched_ids[frames == frame] = np.where(distances.min(axis=1) < 1.5, nearest_ids, 0)

    groups = [ids == value for value in np.unique(ids)]
    moving = [rows for rows in groups if np.linalg.norm(np.ptp(ground_centres[rows], axis=0)) > 4]
    covered_count = sum(np.bincount(matched_ids[rows])[1:].max(initial=0) for rows in moving)
    coverage = covered_count / np.sum(moving)
    print(f"coverage {coverage:.3f} of {np.sum(moving)} boxes")
    assert coverage >= 0.95
    parked = [rows for rows in groups if np.linalg.norm(np.ptp(ground_centres[rows], axis=0)) < 1 and rows.sum() > 48]
    parked_ids = set(matched_ids[np.any(parked, axis=0)]) - {0}
    assert len(parked_ids) >= 10
    assert max(tracks.summary["max_speed"][track_id - 1] for track_id in parked_ids) < 0.3
    assert max(np.abs(np.diff(track.angles)).max() for track in tracks.tracks) < np.radians(30)
