"""The georeference of a drone photo: a pinhole camera with radial distortion, above a ground plane."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.formats.georeference import LONLAT, Georeference, compute_metres_per_degree, parse_crs, reproject_points
from ossd_jax.imaging.registration import apply_homography

if TYPE_CHECKING:
    from jaxtyping import Float
    from rasterio.crs import CRS

_MIN_DIVISOR = 0.1
"""Keeps the distortion model finite far outside the image."""


def undistort_points(
    points: Float[np.ndarray, "*batch 2"], distortion: float | Float[np.ndarray, "*batch 1"]
) -> Float[np.ndarray, "*batch 2"]:
    """Applies the division model to `points`, in focal lengths from the centre: `points / (1 + distortion * r^2)`."""
    squared_radii = np.square(points).sum(axis=-1, keepdims=True)
    return np.asarray(points / np.maximum(1 + distortion * squared_radii, _MIN_DIVISOR))


def _distort_points(points: Float[np.ndarray, "*batch 2"], distortion: float) -> Float[np.ndarray, "*batch 2"]:
    squared_radii = np.square(points).sum(axis=-1, keepdims=True)
    return np.asarray(2 * points / (1 + np.sqrt(np.maximum(1 - 4 * distortion * squared_radii, 0))))


def compute_ground_offsets(
    lonlat: Float[np.ndarray, "*#batch 2"], origin: Float[np.ndarray, "*#batch 2"]
) -> Float[np.ndarray, "*batch 2"]:
    """Returns the metres east and north of `lonlat` from a nearby `origin`, across the antimeridian too."""
    return np.asarray(((lonlat - origin + 180) % 360 - 180) * compute_metres_per_degree(origin[..., 1]))


def compute_cartesian_positions(lonlat: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n 3"]:
    """Returns `lonlat` in metres on a sphere of the Earth's radius, for nearest-neighbour queries."""
    longitude, latitude = np.radians(lonlat).T
    directions = [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    return 6_371_000 * np.column_stack(directions)


class GroundProjection(NamedTuple):
    """The mapping between the pixels of a photo and the ground."""

    centre: Float[np.ndarray, " 2"]
    focal_length: float
    """In pixels."""
    distortion: float
    homography: Float[np.ndarray, "3 3"]
    """From the result of `undistort_points` to metres east and north of `origin`."""
    origin: Float[np.ndarray, " 2"]
    """Longitude and latitude."""

    def project_to_ground(self, pixels: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 2"]:
        """Returns the longitude and latitude of `pixels`."""
        rays = undistort_points((pixels - self.centre) / self.focal_length, self.distortion)
        return self.origin + apply_homography(self.homography, rays) / compute_metres_per_degree(self.origin[1])

    def project_to_image(self, lonlat: Float[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch 2"]:
        """Returns the pixel coordinates of `lonlat`, which must be near the photo's footprint."""
        rays = apply_homography(np.linalg.inv(self.homography), compute_ground_offsets(lonlat, self.origin))
        return self.centre + self.focal_length * _distort_points(rays, self.distortion)


@dataclasses.dataclass(frozen=True, eq=False)
class PhotoGeoreference(Georeference):
    """A perspective georeference. `crs` is the photo's UTM zone, and `transform` an affine approximation in it."""

    projection: GroundProjection

    @classmethod
    def from_projection(cls, projection: GroundProjection, width: int, height: int) -> PhotoGeoreference:
        """Returns the georeference of a photo of `width` by `height` pixels with `projection`."""
        from affine import Affine

        longitude, latitude = projection.origin
        zone = int((longitude + 180) // 6) % 60 + 1
        crs = parse_crs(f"EPSG:{(32600 if latitude >= 0 else 32700) + zone}")
        pixels = np.array([[1, 1], [3, 1], [3, 3], [1, 3]]) * (width / 4, height / 4)
        points = reproject_points(projection.project_to_ground(pixels), LONLAT, crs)
        matrix = np.linalg.lstsq(np.column_stack([pixels, np.ones(4)]), points)[0].T
        return cls(crs, Affine(*matrix.ravel().tolist()), width, height, projection)

    def to_crs(self, pixels: Float[np.ndarray, "*batch 2"], crs: CRS | str) -> Float[np.ndarray, "*batch 2"]:
        """Converts the pixel coordinates `pixels` to coordinates in `crs`."""
        return reproject_points(self.projection.project_to_ground(pixels), LONLAT, crs)

    def to_pixels(self, points: Float[np.ndarray, "*batch 2"], crs: CRS | str) -> Float[np.ndarray, "*batch 2"]:
        """Converts `points`, which are in `crs`, to pixel coordinates."""
        return self.projection.project_to_image(reproject_points(points, crs, LONLAT))

    @property
    def may_be_placeholder(self) -> bool:
        """False, since the position is a GPS fix."""
        return False
