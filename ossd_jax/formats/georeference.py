"""Georeferencing: pixel to map coordinates, in float64. rasterio is imported on first use."""

from __future__ import annotations

import dataclasses
import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.sources.paths import VirtualPath
from ossd_jax.formats.text.text_files import read_text
from ossd_jax.geometry.boxes import box_corners, transform_boxes

if TYPE_CHECKING:
    from affine import Affine
    from jaxtyping import Float
    from rasterio.crs import CRS

LONLAT = "EPSG:4326"
_EQUATOR_RADIUS = 6378137.0
_ECCENTRICITY_SQUARED = 6.69437999014e-3
_SIDECAR_ONLY_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp"})
_UNIT_OFFSETS = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])


def parse_crs(text: str) -> CRS:
    """Parses `text`, which is an EPSG code, WKT or a PROJ string."""
    import rasterio

    try:
        with rasterio.Env():
            return rasterio.crs.CRS.from_user_input(text.strip())
    except ValueError:
        raise InputError(
            f"{text[:40]!r} is not a coordinate system; expected an EPSG code, WKT or a PROJ string, such as EPSG:25832"
        ) from None


def reproject_points(
    points: Float[np.ndarray, "*batch 2"], source: CRS | str, target: CRS | str
) -> Float[np.ndarray, "*batch 2"]:
    """Reprojects `points` from the CRS `source` to `target`, with x or longitude first."""
    import rasterio.warp
    from rasterio._err import CPLE_BaseError

    if source == target or not points.size:
        return points
    try:
        transformed = np.array(rasterio.warp.transform(source, target, *points.reshape(-1, 2).T.tolist()))
        if np.isfinite(transformed).all():
            return transformed.T.reshape(points.shape)
    except (CPLE_BaseError, rasterio.errors.RasterioError):
        pass
    raise InputError(f"coordinates do not fit {str(source)[:40]}, or cannot be converted to {str(target)[:40]}")


def compute_metres_per_degree(latitude: Float[np.ndarray, " *batch"]) -> Float[np.ndarray, "*batch 2"]:
    """Returns the metres per degree of longitude and of latitude at `latitude`, on the WGS 84 ellipsoid."""
    phi = np.radians(latitude)
    curvature_term = 1 - _ECCENTRICITY_SQUARED * np.sin(phi) ** 2
    prime_vertical_scale = math.radians(_EQUATOR_RADIUS) / np.sqrt(curvature_term)
    return np.stack(
        [prime_vertical_scale * np.cos(phi), prime_vertical_scale * (1 - _ECCENTRICITY_SQUARED) / curvature_term],
        axis=-1,
    )


def compute_ground_corners(ground_boxes: Float[np.ndarray, "n 5"]) -> Float[np.ndarray, "n 4 2"]:
    """Returns the (lon, lat) corners of `ground_boxes` (see `Georeference.places`), anticlockwise from front right."""
    _, latitude, bearing, length, width = ground_boxes.T
    zero = np.zeros_like(bearing)
    east_north = box_corners(np.stack([zero, zero, length, width, np.radians(90 - bearing)], axis=-1))
    return np.asarray(ground_boxes[:, None, :2] + east_north / compute_metres_per_degree(latitude)[:, None])


def apply_affine(
    matrix: Float[np.ndarray, "2 3"], points: Float[np.ndarray, "*batch 2"]
) -> Float[np.ndarray, "*batch 2"]:
    """Applies the affine transform `matrix` to `points`."""
    return points[..., :1] * matrix[:, 0] + points[..., 1:] * matrix[:, 1] + matrix[:, 2]


@dataclasses.dataclass(frozen=True)
class Georeference:
    """The CRS, geotransform and size in pixels of a raster."""

    crs: CRS
    transform: Affine
    """Maps pixel coordinates to `crs`."""
    width: int
    height: int

    def to_crs(self, pixels: Float[np.ndarray, "*batch 2"], crs: CRS | str) -> Float[np.ndarray, "*batch 2"]:
        """Converts the pixel coordinates `pixels` to coordinates in `crs`."""
        return reproject_points(apply_affine(np.reshape(self.transform[:6], (2, 3)), pixels), self.crs, crs)

    def to_pixels(self, points: Float[np.ndarray, "*batch 2"], crs: CRS | str) -> Float[np.ndarray, "*batch 2"]:
        """Converts `points`, which are in `crs`, to pixel coordinates."""
        native = reproject_points(points, crs, self.crs)
        if self.crs.is_geographic:
            # The raster's longitudes may run from 0 to 360, or past 180.
            centre = self.to_crs(np.array([self.width / 2, self.height / 2]), self.crs)
            period = round(math.tau / self.crs.units_factor[1], 6)
            native = native - np.round((native - centre) / period) * [period, 0]
        return apply_affine(np.reshape((~self.transform)[:6], (2, 3)), native)

    def _compute_ground_jacobians(
        self, pixels: Float[np.ndarray, "n 2"]
    ) -> tuple[Float[np.ndarray, "n 2"], Float[np.ndarray, "n 2 2"]]:
        """Returns the (lon, lat) of `pixels`, and the metres east and north of one pixel along x and along y."""
        lonlat = self.to_crs(pixels[:, None] + _UNIT_OFFSETS, LONLAT)
        lonlat[..., 0] = (lonlat[..., 0] + 180) % 360 - 180
        degrees = (lonlat[:, 1:] - lonlat[:, :1] + 180) % 360 - 180
        return lonlat[:, 0], degrees * compute_metres_per_degree(lonlat[:, :1, 1])

    @functools.cached_property
    def pixel_size(self) -> tuple[float, float]:
        """The ground size of a pixel along x and along y, in metres, at the centre of the raster."""
        lonlat, jacobians = self._compute_ground_jacobians(np.array([[self.width / 2, self.height / 2]]))
        if abs(lonlat[0, 1]) > 90:
            raise InputError(f"coordinates do not fit {str(self.crs)[:40]}")
        size_x, size_y = np.linalg.norm(jacobians[0], axis=-1).tolist()
        return size_x, size_y

    @property
    def gsd(self) -> float:
        """The ground sample distance in metres: the geometric mean of `pixel_size`."""
        return math.sqrt(math.prod(self.pixel_size))

    @property
    def may_be_placeholder(self) -> bool:
        """Whether the raster lies at the origin of its CRS, where photogrammetry tools put one that has no position."""
        origin = self.to_pixels(np.zeros(2), self.crs)
        size = np.array([self.width, self.height])
        if (np.abs(origin - size / 2) > size).any():
            return False
        # The origin of a polar CRS is the pole, which is a real position.
        return bool(abs(self.to_crs(origin, LONLAT)[1]) < 89)

    def places(self, boxes: Float[np.ndarray, "n 5"]) -> Float[np.ndarray, "n 5"]:
        """Converts pixel `boxes` to (lon, lat, bearing in degrees from true north, length and width in metres)."""
        boxes = np.asarray(boxes, float)
        lonlat, jacobians = self._compute_ground_jacobians(boxes[:, :2])
        matrices = np.concatenate([jacobians, np.zeros((len(boxes), 1, 2))], axis=1).T
        _, _, length, width, angle_from_east = transform_boxes(boxes, matrices).T
        return np.column_stack([lonlat, (90 - np.degrees(angle_from_east)) % 360, length, width])

    def compute_transform_to(self, other: Georeference, point: Float[np.ndarray, " 2"]) -> Float[np.ndarray, "2 3"]:
        """Returns the affine transform from this raster's pixels to those of `other`, linearized at `point`."""
        mapped_point, *mapped_offsets = other.to_pixels(self.to_crs(point + _UNIT_OFFSETS, other.crs), other.crs)
        linear = (np.array(mapped_offsets) - mapped_point).T
        return np.column_stack([linear, mapped_point - linear @ point])

    def compute_outline(self, crs: CRS | str, margin: float = 0) -> Float[np.ndarray, "n 2"]:
        """Returns the raster's boundary in `crs`, expanded by `margin` pixels and densified to follow curved edges."""
        left = top = -margin
        right = self.width + margin
        bottom = self.height + margin
        corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)
        ring = np.linspace(corners, np.roll(corners, -1, axis=0), 8, endpoint=False, axis=1)
        return self.to_crs(ring.reshape(-1, 2), crs)


def list_sidecars(path: Path) -> list[Path]:
    """Returns the files beside `path` from which GDAL reads a geotransform, a CRS or a mask."""
    extension = path.suffix[1:].lower()
    replacing_suffixes = [f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".jpw", ".wld", ".tab", ".aux"]
    parts = [(path.stem, suffix) for suffix in replacing_suffixes]
    parts += [(path.name, suffix) for suffix in (".aux.xml", ".aux", ".msk")]
    candidates = [
        path.with_name(base + case(suffix)) for base, suffix in parts for case in (str.lower, str.upper, str.title)
    ]
    return [file for file in candidates if file.is_file()]


def has_sidecar(path: Path) -> bool:
    """Returns whether `list_sidecars` finds a file for `path`."""
    return bool(list_sidecars(path))


def read_georeference(path: Path, default_crs: CRS | None = None) -> Georeference | None:
    """Returns the georeference of `path`, or None if it lacks a geotransform or a geographic or projected CRS.

    The CRS comes from the file, else from a `.prj` sidecar, else from `default_crs`.
    """
    if path.suffix.lower() in _SIDECAR_ONLY_SUFFIXES and not isinstance(path, VirtualPath) and not has_sidecar(path):
        return None
    from ossd_jax.formats.gdal_dataset import open_dataset

    with open_dataset(path) as dataset:
        crs = dataset.crs
        transform = dataset.transform
        size = (dataset.width, dataset.height)
    if transform.is_identity or transform.is_degenerate:
        return None
    prj_path = next((file for file in map(path.with_suffix, (".prj", ".PRJ")) if file.is_file()), None)
    prj_text = read_text(prj_path) if prj_path and not crs else None
    try:
        candidates = (crs, parse_crs(prj_text) if prj_text else None, default_crs)
        crs = next((candidate for candidate in candidates if candidate and _is_terrestrial(candidate)), None)
        georeference = Georeference(crs, transform, *size) if crs else None
        return georeference if georeference and georeference.gsd > 0 else None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _is_terrestrial(crs: CRS) -> bool:
    return bool(crs.is_geographic or crs.is_projected)
