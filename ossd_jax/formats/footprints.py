"""The ground that georeferenced images cover, as polygons in longitude and latitude."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import shapely

from ossd_jax.formats.georeference import LONLAT, Georeference

if TYPE_CHECKING:
    from jaxtyping import Float, Int


# Without an inset, rounding would make tiles that only share an edge overlap.
_INSET_PIXELS = 0.5


def compute_footprint(georeference: Georeference, window: Sequence[int] | None = None) -> shapely.Polygon:
    """Returns the footprint of `window` (left, top, right, bottom), by default of the full raster.

    The longitudes of a footprint that crosses the antimeridian continue past 180 degrees.
    """
    bounds = np.array(window or (0, 0, georeference.width, georeference.height), float)
    left, top, right, bottom = bounds + _INSET_PIXELS * np.array([1, 1, -1, -1])
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    ring = np.array(georeference.to_crs(corners, LONLAT))
    longitudes = np.unwrap(ring[:, 0], period=360)
    ring[:, 0] = longitudes - 360 * np.floor((longitudes.min() + 180) / 360)
    return shapely.Polygon(ring)


def find_overlapping_pairs(footprints: Sequence[shapely.Polygon | None]) -> Int[np.ndarray, "2 pairs"]:
    """Returns the indices of intersecting `footprints` in both orders. None intersects nothing."""
    polygons = np.array(footprints, object)
    tree = shapely.STRtree(polygons)
    shifted = shapely.transform(polygons, lambda points: points + np.array([360, 0]))
    wrapped_pairs = tree.query(shifted, predicate="intersects")
    return np.hstack([tree.query(polygons, predicate="intersects"), wrapped_pairs, wrapped_pairs[::-1]])


def compute_long_axis_positions(footprints: Sequence[shapely.Polygon | None]) -> Float[np.ndarray, " n"]:
    """Returns the position of each of `footprints` to the east or to the north, whichever they spread along more."""
    centres = shapely.get_coordinates(shapely.centroid(np.array(footprints, object)))
    east = ((centres[:, 0] - centres[0, 0] + 180) % 360 - 180) * np.cos(np.radians(centres[0, 1]))
    north = centres[:, 1]
    return np.asarray(east if np.ptp(east) >= np.ptp(north) else north)
