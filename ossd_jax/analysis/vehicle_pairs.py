"""Pairs of nearby vehicles from two dates, and their one-to-one assignment. It works anywhere on the globe."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ossd_jax.formats.georeference import compute_metres_per_degree
from ossd_jax.geometry.geographic import wrap_longitudes

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_EARTH_RADIUS = 6_371_000.0
_MAX_LATERAL_METRES = 1.1
"""Less than half the width of a parking bay."""
_MAX_FORWARD_METRES = 1.5
_MAX_FORWARD_FRACTION = 0.25
"""Of the length, for long vehicles, whose ends a detector locates less exactly."""
_MAX_MATCH_METRES = 4.0
_MAX_AXIS_DEGREES = 25.0
_MAX_LENGTH_RATIO = 1.45


def convert_to_cartesian(lonlat: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 3"]:
    """Returns `lonlat` as metres from the centre of a spherical Earth, for a spatial index."""
    longitude, latitude = np.radians(lonlat).T
    cosine = np.cos(latitude)
    return _EARTH_RADIUS * np.column_stack([cosine * np.cos(longitude), cosine * np.sin(longitude), np.sin(latitude)])


def translate_points(lonlat: Float[np.ndarray, "n 2"], metres: Float[np.ndarray, "#n 2"]) -> Float[np.ndarray, "n 2"]:
    """Returns `lonlat` moved by `metres` east and north. Longitudes are not wrapped."""
    return np.asarray(lonlat + metres / compute_metres_per_degree(lonlat[:, 1]))


def build_tree(points: Float[np.ndarray, "n 3"]) -> KDTree:
    """Returns a spatial index of `points`, with the options that build fastest."""
    return KDTree(points, balanced_tree=False, compact_nodes=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Vehicles:
    """The vehicles of one date."""

    ground_boxes: Float[np.ndarray, "n 5"]
    """(lon, lat, bearing, length_m, width_m); see `Georeference.places`."""
    is_confident: Bool[np.ndarray, " n"]
    """False for a detection below the score threshold, which can only confirm a vehicle of the other date."""
    has_box: Bool[np.ndarray, " n"]
    """False where only the position is known."""

    def __len__(self) -> int:
        return len(self.ground_boxes)

    def __getitem__(self, rows: np.ndarray | slice) -> Vehicles:
        return Vehicles(self.ground_boxes[rows], self.is_confident[rows], self.has_box[rows])

    @functools.cached_property
    def points(self) -> Float[np.ndarray, "n 3"]:
        """The centres; see `convert_to_cartesian`."""
        return convert_to_cartesian(self.ground_boxes[:, :2])

    def translate_by(self, metres: Float[np.ndarray, "#n 2"]) -> Vehicles:
        """Returns the vehicles moved by `metres` east and north."""
        longitudes, latitudes = translate_points(self.ground_boxes[:, :2], metres).T
        ground_boxes = np.column_stack([wrap_longitudes(longitudes), latitudes, self.ground_boxes[:, 2:]])
        return dataclasses.replace(self, ground_boxes=ground_boxes)


class VehiclePairs(NamedTuple):
    """Pairs that may be one vehicle. The differences of axis and size are 0 if either has no box."""

    before_index: Int[np.ndarray, " pairs"]
    after_index: Int[np.ndarray, " pairs"]
    offsets: Float[np.ndarray, "pairs 2"]
    """Metres east and north from the earlier vehicle to the later one."""
    axis_degrees: Float[np.ndarray, " pairs"]
    """From 0 to 90. Fronts are not compared, because a detector reverses some."""
    log_size_ratios: Float[np.ndarray, "pairs 2"]
    """Of the length and of the width."""


def find_similar_pairs(before: Vehicles, after: Vehicles, *, radius: float) -> VehiclePairs:
    """Returns the pairs of `before` and `after` within `radius` metres that have a similar axis and length."""
    pairs = build_tree(before.points).sparse_distance_matrix(build_tree(after.points), radius, output_type="ndarray")
    first = before.ground_boxes[pairs["i"]]
    second = after.ground_boxes[pairs["j"]]
    have_boxes = before.has_box[pairs["i"]] & after.has_box[pairs["j"]]
    axis_degrees = np.abs((second[:, 2] - first[:, 2] + 90) % 180 - 90) * have_boxes
    log_size_ratios = np.log((second[:, 3:] + 0.01) / (first[:, 3:] + 0.01)) * have_boxes[:, None]
    rows = np.flatnonzero(
        (axis_degrees < _MAX_AXIS_DEGREES) & (np.abs(log_size_ratios[:, 0]) < np.log(_MAX_LENGTH_RATIO))
    )
    degrees = wrap_longitudes(second[rows, :2] - first[rows, :2])
    offsets = degrees * compute_metres_per_degree(before.ground_boxes[:, 1])[pairs["i"][rows]]
    return VehiclePairs(pairs["i"][rows], pairs["j"][rows], offsets, axis_degrees[rows], log_size_ratios[rows])


def _assign_greedily(pairs: Int[np.ndarray, "pairs 2"]) -> Int[np.ndarray, "matches 2"]:
    """Returns a one-to-one subset of `pairs`, which are sorted from best to worst."""
    matches = [pairs[:0]]
    while len(pairs):
        before_rows, after_rows = (np.unique(indices, return_index=True)[1] for indices in pairs.T)
        mutual = pairs[np.intersect1d(before_rows, after_rows, assume_unique=True)]
        matches.append(mutual)
        pairs = pairs[~np.isin(pairs[:, 0], mutual[:, 0]) & ~np.isin(pairs[:, 1], mutual[:, 1])]
    return np.concatenate(matches)


def match_vehicles(before: Vehicles, after: Vehicles) -> Int[np.ndarray, "matches 2"]:
    """Returns the indices into the aligned `before` and `after` of each vehicle that has one position in both."""
    pairs = find_similar_pairs(before, after, radius=_MAX_MATCH_METRES)
    boxes = np.where(
        before.has_box[pairs.before_index, None],
        before.ground_boxes[pairs.before_index],
        after.ground_boxes[pairs.after_index],
    )
    sine, cosine = np.sin(np.radians(boxes[:, 2])), np.cos(np.radians(boxes[:, 2]))
    east, north = pairs.offsets.T
    forward = (east * sine + north * cosine) / np.maximum(_MAX_FORWARD_METRES, _MAX_FORWARD_FRACTION * boxes[:, 3])
    lateral = (east * cosine - north * sine) / _MAX_LATERAL_METRES
    distances = np.hypot(forward, lateral)
    confident_counts = before.is_confident[pairs.before_index].astype(int) + after.is_confident[pairs.after_index]
    rows = np.flatnonzero((distances < 1) & (confident_counts > 0))
    # Pairs of two confident detections come first, so that a weak duplicate takes neither.
    rows = rows[np.argsort((distances - confident_counts)[rows])]
    return _assign_greedily(np.column_stack([pairs.before_index[rows], pairs.after_index[rows]]))
