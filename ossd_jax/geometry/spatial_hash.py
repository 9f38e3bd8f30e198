"""A spatial hash that finds the boxes that may intersect a query box. Array shapes depend only on the box counts."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from ossd_jax.geometry.array_backend import ArrayBackend
from ossd_jax.geometry.boxes import AnyArray
from ossd_jax.geometry.iou import PreparedBoxes

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_ROWS_PER_QUERY = 3
_CELL_ASPECT_RATIO = 2
"""Cell height divided by cell width."""
_GOLDEN_SECTION = 0.381966
_MAX_GRID_INDEX = 2.0**29

type _Coordinates = Float[AnyArray, " n"]


class SpatialHash(NamedTuple):
    """Box indices sorted by bucket, so that the candidates of each query are four contiguous ranges.

    Three ranges are rows of grid cells. The fourth holds the few oversized boxes, which would otherwise enlarge the
    cells.
    """

    sorted_indices: Int[AnyArray, " boxes"]
    hashed_count: Int[AnyArray, ""]
    """The number of `sorted_indices` that precede the oversized boxes."""
    ranges: Int[AnyArray, "8 queries"]
    """The cumulative candidate count at the end of each range, then each range's offset into `sorted_indices`."""

    @property
    def candidate_counts(self) -> Int[AnyArray, " queries"]:
        """The number of candidates of each query."""
        return self.ranges[_ROWS_PER_QUERY]

    def get_candidate(self, query: Int[AnyArray, "*#batch"], rank: Int[AnyArray, "*#batch"]) -> Int[AnyArray, "*batch"]:
        """Returns the box index of candidate number `rank` of each `query`; arbitrary if `rank` is out of range."""
        xp = rank.__array_namespace__()
        range_ends = [self.ranges[row].take(query, mode="clip") for row in range(_ROWS_PER_QUERY)]
        range_index = sum((rank >= range_end).astype(xp.int32) for range_end in range_ends)
        position = rank + self.ranges[_ROWS_PER_QUERY + 1 + range_index, query]
        wraps_around = (range_index < _ROWS_PER_QUERY) & (position >= self.hashed_count)
        return self.sorted_indices.take(position - wraps_around * self.hashed_count, mode="clip")


def has_area(boxes: PreparedBoxes) -> Bool[AnyArray, " n"]:
    """Returns whether each of `boxes` is finite and has a positive length and width."""
    xp = boxes.x.__array_namespace__()
    is_finite = xp.isfinite(boxes.x + boxes.y + boxes.cos + boxes.half_length * boxes.half_width)
    return is_finite & (boxes.half_length > 0) & (boxes.half_width > 0)


def _compute_half_extents(boxes: PreparedBoxes) -> tuple[_Coordinates, _Coordinates]:
    """Returns half the width and half the height of the axis-aligned bounding boxes of `boxes`."""
    cos, sin = abs(boxes.cos), abs(boxes.sin)
    return boxes.half_length * cos + boxes.half_width * sin, boxes.half_length * sin + boxes.half_width * cos


class _Grid(NamedTuple):
    """An unbounded grid whose cells hash to `bucket_count` buckets. The cells of a row take consecutive buckets."""

    origin_x: Float[AnyArray, ""]
    origin_y: Float[AnyArray, ""]
    max_half_extent: Float[AnyArray, ""]
    """Of the boxes that are hashed."""
    query_margin: Float[AnyArray, ""]
    """How far outside a query's bounding box the centre of a candidate may be."""
    bucket_count: int
    """A power of two."""

    def compute_centres(self, boxes: PreparedBoxes) -> tuple[_Coordinates, _Coordinates]:
        """Returns the x and y of `boxes` relative to the origin."""
        return (boxes.x - self.origin_x) + boxes.x_residual, (boxes.y - self.origin_y) + boxes.y_residual

    def find_cells(self, x: _Coordinates, y: _Coordinates) -> tuple[Int[AnyArray, " n"], Int[AnyArray, " n"]]:
        """Returns the row and the column of the cell that contains each point (`x`, `y`)."""
        cell_height = 1.05 * (self.max_half_extent + self.query_margin)
        cell_width = cell_height / _CELL_ASPECT_RATIO
        return _floor_to_index(y / cell_height), _floor_to_index(x / cell_width)

    def hash_cells(self, row: Int[AnyArray, " n"], column: Int[AnyArray, " n"]) -> Int[AnyArray, " n"]:
        """Returns the bucket of each cell (`row`, `column`)."""
        # Rows start a golden section of the table apart, so that a region of any shape fills it evenly.
        row_stride = int(self.bucket_count * _GOLDEN_SECTION) | 1
        return (row * row_stride + column) & (self.bucket_count - 1)


def _floor_to_index(value: _Coordinates) -> Int[AnyArray, " n"]:
    """Rounds `value` down to int32. NaN and large magnitudes are clamped."""
    xp = value.__array_namespace__()
    return xp.floor(xp.fmin(xp.fmax(value, -_MAX_GRID_INDEX), _MAX_GRID_INDEX)).astype(xp.int32)


def _compute_query_ranges(
    grid: _Grid,
    queries: PreparedBoxes,
    *,
    bucket_starts: Int[AnyArray, " buckets"],
    bucket_ends: Int[AnyArray, " buckets"],
    valid_count: Int[AnyArray, ""],
) -> Int[AnyArray, "8 queries"]:
    """Returns `SpatialHash.ranges` for `queries`."""
    xp = bucket_ends.__array_namespace__()
    hashed_count = bucket_ends[-1]
    x, y = grid.compute_centres(queries)
    half_extent_x, half_extent_y = _compute_half_extents(queries)
    # The last term covers the rounding error of centres that are far from the origin.
    radius_x = 1.001 * (half_extent_x + grid.query_margin) + 5e-7 * abs(x)
    radius_y = 1.001 * (half_extent_y + grid.query_margin) + 5e-7 * abs(y)
    top, left = grid.find_cells(x - radius_x, y - radius_y)
    bottom, right = grid.find_cells(x + radius_x, y + radius_y)
    # A query that covers more cells has every box in its last range.
    is_local = (bottom - top < _ROWS_PER_QUERY) & (right - left < grid.bucket_count)

    range_ends = []
    offsets = []
    candidate_count = 0
    for row in range(_ROWS_PER_QUERY):
        first_bucket = grid.hash_cells(top + row, left)
        last_bucket = grid.hash_cells(top + row, right)
        range_start = bucket_starts.take(first_bucket, mode="clip")
        offsets.append(range_start - candidate_count)
        wraps_around = last_bucket < first_bucket
        range_length = bucket_ends.take(last_bucket, mode="clip") - range_start + wraps_around * hashed_count
        candidate_count = candidate_count + (is_local & (top + row <= bottom)) * range_length
        range_ends.append(candidate_count)
    last_range_start = is_local * hashed_count
    range_ends.append(candidate_count + valid_count - last_range_start)
    offsets.append(last_range_start - candidate_count)
    return xp.asarray([*range_ends, *offsets])


def build_spatial_hash(
    boxes: PreparedBoxes,
    *,
    valid: Bool[AnyArray, " boxes"],
    queries: PreparedBoxes,
    backend: ArrayBackend,
    min_iou: Float[AnyArray, ""] = 0.0,
) -> SpatialHash:
    """Builds a spatial hash in which a query's candidates include every valid box whose IoU with it exceeds `min_iou`.

    Args:
        boxes: The boxes to index.
        valid: Which of `boxes` to include.
        queries: The boxes whose candidates are looked up.
        backend: The operations for the array type.
        min_iou: A higher value gives fewer candidates.
    """
    xp = valid.__array_namespace__()
    box_count = len(valid)
    half_extents = xp.where(valid, xp.maximum(*_compute_half_extents(boxes)), 0)
    typical_half_extent = backend.select_kth_largest(half_extents, math.isqrt(box_count))
    is_hashed = valid & ((half_extents <= 2 * typical_half_extent) | (typical_half_extent == 0))
    first_valid = valid.argmax()
    max_half_extent = xp.maximum(xp.where(is_hashed, half_extents, 0).max(), 1e-30)
    # An IoU above t needs a fraction t of the box inside the query. Along an axis, at most that fraction of a box is
    # further than (1 - 2t) half extents to one side of its centre.
    margin_fraction = xp.clip(xp.asarray(1 - 2 * min_iou, dtype=half_extents.dtype), 0, 1)
    grid = _Grid(
        origin_x=boxes.x[first_valid],
        origin_y=boxes.y[first_valid],
        max_half_extent=max_half_extent,
        query_margin=margin_fraction * max_half_extent,
        bucket_count=2 ** box_count.bit_length(),
    )

    cells = grid.find_cells(*grid.compute_centres(boxes))
    # Oversized boxes sort after every bucket, and invalid boxes last.
    overflow_buckets = xp.where(valid, grid.bucket_count, grid.bucket_count + 1)
    buckets = xp.where(is_hashed, grid.hash_cells(*cells), overflow_buckets)
    bucket_sizes = backend.bincount(buckets, grid.bucket_count)
    bucket_ends = backend.cumsum(bucket_sizes)
    ranges = _compute_query_ranges(
        grid,
        queries,
        bucket_starts=bucket_ends - bucket_sizes.astype(xp.int32),
        bucket_ends=bucket_ends,
        valid_count=valid.sum(dtype=xp.int32),
    )
    return SpatialHash(sorted_indices=backend.argsort(buckets), hashed_count=bucket_ends[-1], ranges=ranges)
