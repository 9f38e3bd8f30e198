"""Map coordinates: the one plane, with y down, on which the page draws everything."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from ossd_jax.formats.detections.results import ImageResult
from ossd_jax.formats.georeference import LONLAT, compute_metres_per_degree, reproject_points
from ossd_jax.imaging.windows import Window

if TYPE_CHECKING:
    from jaxtyping import Float

    from ossd_jax.formats.vector_layers import Shapes

DECIMALS = 3
_GRID_SPACING = 1.03
_MAX_ORIGIN_LATITUDE = 89.9
"""The page's inverse projection is singular for an origin at a pole."""
_MAX_EDGE_DEGREES = 0.005
"""An edge this long is straight to a centimetre both in longitude and latitude and on the map."""
_MIN_OVERLAP_FRACTION = 0.1
_SEAM_OVERLAP = 0.2
_POLYNOMIAL_POWERS = [(x_power, y_power) for x_power in range(6) for y_power in range(6 - x_power)]


@dataclasses.dataclass(frozen=True)
class PixelPlane:
    """Images side by side in a grid, with `scale` map units per pixel."""

    offsets: dict[ImageResult, Float[np.ndarray, " 2"]]
    scale: float = 1

    def project_pixels(self, image: ImageResult, pixels: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        """Converts `pixels` of `image` to map coordinates."""
        return self.scale * pixels + self.offsets[image]

    def project_boxes(self, image: ImageResult) -> Float[np.ndarray, "n 5"]:
        """Returns the boxes of `image` in map coordinates."""
        boxes = image.detections.boxes.astype(float)
        return np.column_stack([self.project_pixels(image, boxes[:, :2]), self.scale * boxes[:, 2:4], boxes[:, 4]])


@dataclasses.dataclass(frozen=True)
class GroundPlane:
    """Metres in a stereographic projection, which is conformal. `assets/coordinates.js` inverts it."""

    origin: tuple[float, float]
    """Longitude and latitude."""
    inset: PixelPlane = dataclasses.field(default_factory=lambda: PixelPlane({}))
    """The images that have no georeference, to the right of those that have one."""

    def project_points(self, lonlat: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 2"]:
        """Converts `lonlat` to map coordinates."""
        crs = f"+proj=stere +lon_0={self.origin[0]} +lat_0={self.origin[1]} +datum=WGS84"
        return reproject_points(lonlat, LONLAT, crs) * (1, -1)

    def project_shapes(self, shapes: Shapes) -> Shapes:
        """Converts `shapes`, whose edges are straight in longitude and latitude, to map coordinates."""
        return np.asarray(shapely.transform(shapely.segmentize(shapes, _MAX_EDGE_DEGREES), self.project_points))

    def project_pixels(self, image: ImageResult, pixels: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 2"]:
        """Converts `pixels` of `image` to map coordinates."""
        if image.georeference is None:
            return self.inset.project_pixels(image, pixels)
        return self.project_points(image.georeference.to_crs(pixels, LONLAT))

    def project_boxes(self, image: ImageResult) -> Float[np.ndarray, "n 5"]:
        """Returns the boxes of `image` in map coordinates."""
        if not image.has_ground_boxes:
            return self.inset.project_boxes(image)
        ground_boxes = image.ground_boxes
        lonlat = ground_boxes[:, :2]
        bearings = np.radians(ground_boxes[:, 2])
        forward_metres = np.column_stack([np.sin(bearings), np.cos(bearings)])
        centres = self.project_points(lonlat)
        forward = self.project_points(lonlat + forward_metres / compute_metres_per_degree(lonlat[:, 1])) - centres
        sizes = ground_boxes[:, 3:] * np.linalg.norm(forward, axis=1, keepdims=True)
        return np.column_stack([centres, sizes, np.arctan2(forward[:, 1], forward[:, 0])])


Plane = GroundPlane | PixelPlane


def _find_origin(images: Sequence[ImageResult]) -> tuple[float, float]:
    """Returns the longitude and latitude of a point in the first of `images` that has a position."""
    for image in images:
        if image.georeference:
            centre = np.reshape(image.searched_window, (2, 2)).mean(axis=0, keepdims=True)
            points = image.georeference.to_crs(centre, LONLAT)
        else:
            points = np.concatenate([image.ground_boxes[:1, :2], shapely.get_coordinates(image.searched_area)])
        if len(points):
            longitude, latitude = points[0].round(6).tolist()
            return longitude, min(max(latitude, -_MAX_ORIGIN_LATITUDE), _MAX_ORIGIN_LATITUDE)
    return 0.0, 0.0


def _arrange_images(images: Sequence[ImageResult], *, scale: float = 1, corner: Sequence[float] = (0, 0)) -> PixelPlane:
    """Returns a grid of `images` whose top left is `corner`."""
    windows = [image.searched_window for image in images]
    cell_size = _GRID_SPACING * np.max([(window.width, window.height) for window in windows], axis=0)
    column_count = math.ceil(math.sqrt(len(images)))
    offsets = [cell_size * divmod(index, column_count)[::-1] - window[:2] for index, window in enumerate(windows)]
    return PixelPlane(dict(zip(images, scale * np.array(offsets) + corner, strict=True)), scale)


def create_plane(images: Sequence[ImageResult]) -> Plane:
    """Returns a `GroundPlane` if any of `images` has a position on the ground, and otherwise a `PixelPlane`."""
    located_images = [image for image in images if image.has_ground_boxes]
    other_images = [image for image in images if not image.has_ground_boxes]
    if not located_images:
        return _arrange_images(images)
    plane = GroundPlane(_find_origin(located_images))
    if not other_images:
        return plane
    left, top, right, _ = shapely.total_bounds([project_searched_area(plane, image) for image in located_images])
    gsd = np.median([image.georeference.gsd for image in located_images if image.georeference])
    inset = _arrange_images(other_images, scale=float(gsd), corner=(left + _GRID_SPACING * (right - left), top))
    return dataclasses.replace(plane, inset=inset)


def sample_window(window: Window, count: int) -> Float[np.ndarray, "n 2"]:
    """Returns a grid of `count` by `count` points that spans `window`."""
    axes = np.linspace(window[:2], window[2:], count).T
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)


def has_pixel_grid(image: ImageResult) -> bool:
    """Returns whether `project_pixels` is defined for `image`. A layer from another program has no pixel grid."""
    return image.georeference is not None or not image.has_ground_boxes


def fit_pixel_polynomial(plane: Plane, image: ImageResult) -> dict[str, Any]:
    """Returns a polynomial from map coordinates to the pixels of `image`, which the page evaluates."""
    pixels = sample_window(image.searched_window.add_margin(1), 10)
    points = plane.project_pixels(image, pixels)
    centre = points.mean(axis=0)
    radius = np.abs(points - centre).max()
    monomials = np.prod(((points - centre) / radius)[:, None] ** np.array(_POLYNOMIAL_POWERS), axis=-1)
    coefficients = np.linalg.lstsq(monomials, pixels)[0]
    terms = np.column_stack([_POLYNOMIAL_POWERS, coefficients.round(6)])
    return {"centre": centre.tolist(), "radius": float(radius), "terms": terms.tolist()}


def project_searched_area(plane: Plane, image: ImageResult) -> shapely.Geometry | None:
    """Returns the part of the map in which `image` was searched, or None if that is unknown."""
    if isinstance(plane, GroundPlane) and image.searched_area is not None:
        return plane.project_shapes(np.array([image.searched_area]))[0]
    if has_pixel_grid(image):
        return shapely.multipoints(plane.project_pixels(image, sample_window(image.searched_window, 2))).convex_hull
    return None


def compute_display_areas(areas: Shapes) -> Shapes:
    """Returns the part of each of the searched `areas` in which its image is drawn, or None for all of it.

    Of overlapping photos, the one with the nearest centre is drawn: it is the one that reports the vehicles there.
    """
    display_areas = np.full(len(areas), None)
    pairs = shapely.STRtree(areas).query(areas, "intersects")
    first, second = pairs[:, pairs[0] != pairs[1]]
    overlaps = shapely.area(shapely.intersection(areas[first], areas[second])) / shapely.area(areas[first])
    indices = np.unique(first[overlaps > _MIN_OVERLAP_FRACTION])
    centres = shapely.get_coordinates(shapely.centroid(areas[indices]))
    if len(np.unique(centres.round(1), axis=0)) < max(len(indices), 2):
        return display_areas
    extent = shapely.box(*shapely.total_bounds(areas))
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(centres), extend_to=extent, ordered=True))
    # A photo also fills the parts of other cells that their own photos do not cover.
    gaps = shapely.union_all(shapely.difference(cells, areas[indices]))
    display_areas[indices] = shapely.buffer(
        shapely.union(cells, shapely.intersection(gaps, areas[indices])), _SEAM_OVERLAP, quad_segs=1
    )
    return display_areas


def encode_rings(shape: shapely.Geometry) -> list[list[list[float]]]:
    """Returns the points of every exterior and interior ring of `shape`."""
    rings = shapely.get_rings(shapely.get_parts(shape))
    return [shapely.get_coordinates(ring).round(DECIMALS).tolist() for ring in rings]
