"""Polygons in longitude and latitude, including those that cross longitude 180 or contain a pole.

A *normalized* polygon is valid, has longitudes from -180 to 180 and is cut at the antimeridian, as in RFC 7946. Planar
predicates and set operations are correct on normalized polygons.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import shapely
import shapely.affinity
from numpy.typing import NDArray

if TYPE_CHECKING:
    from jaxtyping import Float

type Geometries = NDArray[np.object_]

_EQUATOR_RADIUS = 6378137.0
_ECCENTRICITY = 0.0818191908426215
_POLAR_LATITUDE = 85.0
"""Beyond this latitude an edge is a geodesic, because a straight line in longitude and latitude is visibly an arc."""
_POLAR_SEGMENT_COUNT = 1024
_MAX_SEGMENT_DEGREES = 0.1


def wrap_longitudes(longitudes: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    """Returns `longitudes` in the range from -180 to 180."""
    return np.asarray(longitudes - 360 * np.round(longitudes / 360))


def repair_polygons(polygons: Geometries) -> Geometries:
    """Returns valid `polygons`. A ring that intersects itself keeps all of its loops."""
    return np.asarray(shapely.make_valid(polygons, method="structure", keep_collapsed=False))


def _densify_polar_ring(ring: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
    """Adds vertices along the geodesic edges of `ring`, which are straight in a polar azimuthal projection."""
    radius = 90 - np.abs(ring[:, 1])
    azimuth = np.radians(ring[:, 0])
    line = shapely.LineString(np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth)]))
    if not line.length:
        return ring
    x, y = shapely.get_coordinates(line.segmentize(line.length / _POLAR_SEGMENT_COUNT)).T
    return np.column_stack([np.degrees(np.arctan2(y, x)), np.copysign(90 - np.hypot(x, y), ring[0, 1])])


def _is_planar_ring(ring: Float[np.ndarray, "n 2"]) -> bool:
    """Returns whether `ring` runs along the edge of the world map, as a global bounding box or a cap does."""
    longitude_steps = np.abs(np.diff(ring[:, 0]))
    is_at_pole = np.abs(ring[:, 1]) == 90
    is_meridian = (longitude_steps == 0) & (np.diff(ring[:, 1]) != 0)
    spans_map = (longitude_steps == 360) & np.roll(is_meridian, 1) & np.roll(is_meridian, -1)
    return bool(spans_map.any() or (is_at_pole[:-1] & is_at_pole[1:]).any())


def _normalize_ring(ring: Float[np.ndarray, "n 2"]) -> shapely.Geometry:
    """Returns the normalized region inside the closed `ring`."""
    if not _is_planar_ring(ring):
        if np.abs(ring[:, 1]).min() > _POLAR_LATITUDE:
            ring = _densify_polar_ring(ring)
        ring = np.column_stack([np.unwrap(ring[:, 0], period=360), ring[:, 1]])
        if abs(ring[-1, 0] - ring[0, 0]) > 180:
            pole_latitude = math.copysign(90, ring[:, 1].mean())
            ring = np.vstack([ring, [ring[-1, 0], pole_latitude], [ring[0, 0], pole_latitude]])
    region = repair_polygons(np.array([shapely.Polygon(ring)]))[0]
    revolutions = range(round(ring[:, 0].min() / 360), round(ring[:, 0].max() / 360) + 1)
    shifted = [shapely.affinity.translate(region, xoff=-360 * revolution) for revolution in revolutions]
    return shapely.union_all(extract_polygons(shapely.intersection(shifted, shapely.box(-180, -90, 180, 90))))


def extract_polygons(geometries: Geometries | shapely.Geometry) -> Geometries:
    """Returns the single polygons in `geometries`, without the lines and points that an intersection can leave."""
    parts = shapely.get_parts(shapely.get_parts(geometries))
    return np.asarray(parts[shapely.area(parts) > 0])


def _normalize_polygon(geometry: shapely.Geometry) -> shapely.Geometry:
    regions = []
    for polygon in shapely.get_parts(geometry):
        shell, *holes = (_normalize_ring(shapely.get_coordinates(ring)) for ring in shapely.get_rings(polygon))
        regions.append(shapely.difference(shell, shapely.union_all(holes)))
    return shapely.union_all(regions)


def normalize_polygons(polygons: Geometries) -> Geometries:
    """Returns `polygons` [n] normalized.

    Longitudes may have any range, such as 0 to 360. An edge takes the shorter way around the globe, and a ring that
    circles the globe contains the nearer pole.
    """
    west, south, east, north = shapely.bounds(polygons).T
    is_wrapped = (west < -180) | (east > 180) | (east - west > 180)
    is_polar = (south > _POLAR_LATITUDE) | (north < -_POLAR_LATITUDE)
    normalized = repair_polygons(polygons)
    for index in np.flatnonzero(is_wrapped | is_polar):
        normalized[index] = _normalize_polygon(polygons[index])
    return normalized


def _project_equal_area(lonlat: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
    """Projects `lonlat` to the cylindrical equal-area map of WGS 84, in metres (Snyder 1987, equation 3-12)."""
    longitude, latitude = np.radians(lonlat).T
    sine = np.sin(latitude)
    series = sine / (1 - (_ECCENTRICITY * sine) ** 2) + np.arctanh(_ECCENTRICITY * sine) / _ECCENTRICITY
    return _EQUATOR_RADIUS * np.column_stack([longitude, (1 - _ECCENTRICITY**2) * series / 2])


def compute_areas(polygons: Geometries) -> Float[np.ndarray, " n"]:
    """Returns the areas of the normalized `polygons` [n] on the WGS 84 ellipsoid, in square metres."""
    densified = shapely.segmentize(polygons, _MAX_SEGMENT_DEGREES)
    return np.asarray(shapely.area(shapely.transform(densified, _project_equal_area)))


def subdivide_polygon(geometry: shapely.Geometry, *, max_vertex_count: int = 256) -> Geometries:
    """Splits `geometry` into disjoint polygons of up to `max_vertex_count` vertices, for use in a spatial index."""
    finished = []
    pending = extract_polygons(geometry)
    while len(pending):
        west, south, east, north = shapely.bounds(pending).T
        # The size limit ends the loop where many vertices coincide.
        is_small = (shapely.get_num_coordinates(pending) <= max_vertex_count) | (shapely.length(pending) < 1e-7)
        finished.append(pending[is_small])
        is_wide = east - west > north - south
        middle_x, middle_y = (west + east) / 2, (south + north) / 2
        first = shapely.box(west, south, np.where(is_wide, middle_x, east), np.where(is_wide, north, middle_y))
        second = shapely.box(np.where(is_wide, middle_x, west), np.where(is_wide, south, middle_y), east, north)
        halves = np.stack([first, second])[:, ~is_small]
        pending = extract_polygons(shapely.intersection(pending[~is_small], halves).ravel())
    return np.concatenate([*finished, pending])
