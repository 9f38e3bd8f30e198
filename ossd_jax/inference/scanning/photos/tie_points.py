"""Finds the features that neighbouring photos share. Each photo is matched to a bounded number of others."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.camera_metadata import CameraPose
from ossd_jax.formats.photo_georeference import compute_cartesian_positions, compute_ground_offsets
from ossd_jax.imaging.registration import Features, detect_features, register_features
from ossd_jax.imaging.windows import choose_downsample_factor, get_full_window
from ossd_jax.inference.scanning.mosaic import RasterCache
from ossd_jax.inference.scanning.raster_info import RasterInfo

if TYPE_CHECKING:
    from jaxtyping import Float

_FEATURE_IMAGE_SIZE = 480
_FEATURE_COUNT = 1500
_FEATURE_CACHE_SIZE = 1024
_TIE_POINT_COUNT = 32
_CANDIDATE_COUNT = 64
_NEAREST_COUNT = 2
_SECTOR_COUNT = 6
_MIN_SEARCH_HEIGHT = 150.0
"""Neighbours are sought as if the camera were at least this high, since the ground may lie far below take-off."""
_MAX_HEIGHT = 2000.0
_MAX_GPS_ERROR = 10.0


class Photo(NamedTuple):
    """A drone photo that has a GPS position and a focal length."""

    raster: RasterInfo
    pose: CameraPose
    lonlat: Float[np.ndarray, " 2"]
    focal_length: float
    """In pixels."""

    @property
    def centre(self) -> Float[np.ndarray, " 2"]:
        """The centre of the image, in pixels."""
        return np.array([self.raster.width, self.raster.height]) / 2

    @property
    def field_of_view(self) -> float:
        """The longer side of the image, in focal lengths."""
        return max(self.raster.width, self.raster.height) / self.focal_length


class PhotoPair(NamedTuple):
    """The tie points of the photos with the indices `first` and `second`, in focal lengths from the image centres."""

    first: int
    second: int
    first_points: Float[np.ndarray, "ties 2"]
    second_points: Float[np.ndarray, "ties 2"]
    inlier_count: int

    def fit_similarity(self) -> tuple[complex, complex, float]:
        """Returns `factor` and `shift` in `second = factor * first + shift`, and the residual over the points' spread.

        Points are complex numbers here: x + iy.
        """
        first, second = (points @ np.array([1, 1j]) for points in (self.first_points, self.second_points))
        design = np.column_stack([first, np.ones(len(first))])
        solution = np.linalg.lstsq(design, second)[0]
        return solution[0], solution[1], float(np.std(design @ solution - second) / np.std(second))


def select_candidate_pairs(photos: Sequence[Photo]) -> list[tuple[int, int]]:
    """Returns index pairs of `photos` to match: the nearest of each, and the nearest in each direction.

    The directions link adjacent flight lines, however densely each line is sampled.
    """
    if len(photos) < 2:
        return []
    from scipy.spatial import KDTree

    lonlat = np.array([photo.lonlat for photo in photos])
    positions = compute_cartesian_positions(lonlat)
    _, nearest = KDTree(positions).query(positions, min(_CANDIDATE_COUNT, len(photos)))
    pairs: set[tuple[int, int]] = set()
    for index, photo in enumerate(photos):
        # The next file is a candidate too, which links the photos of a hovering drone, whose positions are equal.
        others = np.append(nearest[index], min(index + 1, len(photos) - 1))
        offsets = compute_ground_offsets(lonlat[others], lonlat[index])
        max_distance = photo.field_of_view * max(photo.pose.height or 0, _MIN_SEARCH_HEIGHT)
        is_candidate = (others != index) & (np.linalg.norm(offsets, axis=1) < max_distance)
        others, offsets = others[is_candidate], offsets[is_candidate]
        sectors = np.floor(np.arctan2(offsets[:, 1], offsets[:, 0]) / math.tau * _SECTOR_COUNT) % _SECTOR_COUNT
        _, sector_rows = np.unique(sectors, return_index=True)
        selected = [*others[:_NEAREST_COUNT], *others[sector_rows], *others[others == index + 1]]
        pairs.update((min(index, int(other)), max(index, int(other))) for other in selected)
    return sorted(pairs)


def _read_features(photo: Photo) -> Features | None:
    """Returns features in focal lengths from the centre, or None for a corrupt file, which the scan reports."""
    width, height = photo.raster.width, photo.raster.height
    factor = choose_downsample_factor(max(width, height) / _FEATURE_IMAGE_SIZE, width, height)
    try:
        with contextlib.closing(RasterCache()) as cache:
            image = cache.read(photo.raster, get_full_window(width, height, factor), factor)
    except NetworkError:
        raise
    except InputError:
        return None
    features = detect_features(image.rgb, mask=image.valid, max_size=_FEATURE_IMAGE_SIZE, max_count=_FEATURE_COUNT)
    return features._replace(
        points=(features.points * factor - photo.centre) / photo.focal_length,
        pixel_size=features.pixel_size * factor / photo.focal_length,
    )


def _sample_farthest_points(points: Float[np.ndarray, "n 2"], count: int) -> list[int]:
    indices = [0]
    distances = np.full(len(points), np.inf)
    for _ in range(min(count, len(points)) - 1):
        distances = np.minimum(distances, np.linalg.norm(points - points[indices[-1]], axis=1))
        indices.append(int(distances.argmax()))
    return indices


def _agrees_with_gps(pair: PhotoPair, photos: Sequence[Photo]) -> bool:
    """Returns False for a match that stays still while the drone moves, as a watermark does."""
    distance = np.linalg.norm(compute_ground_offsets(photos[pair.second].lonlat, photos[pair.first].lonlat))
    _, shift, _ = pair.fit_similarity()
    return bool(distance < _MAX_GPS_ERROR + _MAX_HEIGHT * abs(shift))


def find_photo_pairs(photos: Sequence[Photo], *, show_progress: bool = False) -> list[PhotoPair]:
    """Returns the neighbouring `photos` that a homography registers, with a progress bar if `show_progress` is set."""
    candidates = select_candidate_pairs(photos)
    if show_progress and candidates:
        from tqdm import tqdm

        candidates = tqdm(candidates, "registering photos", leave=False, unit="pair", delay=1, disable=None)

    @functools.lru_cache(_FEATURE_CACHE_SIZE)
    def get_features(index: int) -> Features | None:
        return _read_features(photos[index])

    pairs = []
    for first, second in candidates:
        source, target = get_features(first), get_features(second)
        registration = register_features(source, target, model="homography") if source and target else None
        if registration is None:
            continue
        rows = _sample_farthest_points(registration.source_points, _TIE_POINT_COUNT)
        tie_points = registration.source_points[rows], registration.target_points[rows]
        pairs.append(PhotoPair(first, second, *tie_points, inlier_count=len(registration.source_points)))
    return [pair for pair in pairs if _agrees_with_gps(pair, photos)]
