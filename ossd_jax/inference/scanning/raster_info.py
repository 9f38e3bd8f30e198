"""The metadata of image files, read without their pixels: size, gsd, georeference and adjacency."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.georeference import LONLAT, Georeference, read_georeference
from ossd_jax.formats.rasters.base import Bands
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.formats.rasters.versions import read_versions
from ossd_jax.imaging.radiometry import Normalization
from ossd_jax.inference.gsd_estimation import compute_gsd_ratio
from ossd_jax.records import ImageEntry

if TYPE_CHECKING:
    from rasterio.crs import CRS
    from shapely import Geometry

NEIGHBOUR_MARGIN_METRES = 15.0
"""Rasters this near each other can hold parts of one vehicle."""
MAX_EQUAL_GSD_RATIO = 1.1
_MAX_OVERRIDE_RATIO = 2.0
"""A gsd further than this from the georeference's is no adjustment of it: one of the two is wrong."""


@dataclasses.dataclass(frozen=True, eq=False)
class RasterInfo:
    """The metadata of one image file. Instances compare by identity."""

    entry: ImageEntry
    path: Path
    """Absolute, since a worker has another working directory."""
    width: int
    height: int
    layout: str
    bands: Bands | None
    georeference: Georeference | None
    pixel_size: tuple[float, float] | None
    """Metres along x and along y."""
    fingerprint: str
    """Changes when the pixels or their georeference may have changed."""
    normalize: Normalization = True
    """Selects the tone curve that the pixels are read with."""
    rejected_georeference: Georeference | None = None
    """The file's georeference, if `entry.gsd` contradicts it; `georeference` is then None."""

    def compute_footprint(self, margin_metres: float = 0) -> Geometry:
        """Returns the extent of a georeferenced raster plus `margin_metres`, in normalized longitude and latitude."""
        import shapely

        from ossd_jax.geometry.geographic import normalize_polygons

        assert self.georeference
        ring = self.georeference.compute_outline(LONLAT, margin_metres / min(self.georeference.pixel_size))
        return normalize_polygons(np.array([shapely.Polygon(ring)]))[0]


def _contradicts_georeference(gsd: float, georeference: Georeference) -> bool:
    max_ratio = MAX_EQUAL_GSD_RATIO if georeference.may_be_placeholder else _MAX_OVERRIDE_RATIO
    return compute_gsd_ratio(gsd, georeference.gsd) > max_ratio


def read_raster_info(
    entry: ImageEntry, bands: Bands | None = None, default_crs: CRS | None = None, *, normalize: bool = True
) -> RasterInfo:
    """Reads the header of `entry`. Its `gsd` overrides the georeference's, and rejects one that contradicts it.

    Args:
        entry: The image file.
        bands: The 1-based indices of the red, green and blue bands, or of one grey band.
        default_crs: The coordinate system of a file that has a geotransform but no CRS.
        normalize: Whether to correct dark and low-range imagery.
    """
    with contextlib.closing(open_image(entry.path, bands)) as raster:
        width, height = raster.width, raster.height
        layout = raster.layout
        versions = read_versions(raster.files, is_compressed=raster.is_compressed)
    georeference = read_georeference(entry.path, default_crs)
    rejected_georeference = None
    if georeference and entry.gsd is not None and _contradicts_georeference(entry.gsd, georeference):
        rejected_georeference = georeference
        georeference = None
    pixel_size = georeference.pixel_size if georeference else None
    if entry.gsd is not None:
        along_x, along_y = np.divide(pixel_size, georeference.gsd).tolist() if georeference and pixel_size else (1, 1)
        pixel_size = along_x * entry.gsd, along_y * entry.gsd
    position = georeference and (georeference.crs.to_wkt(), georeference.transform[:6])
    return RasterInfo(
        entry=entry,
        path=entry.path.absolute(),
        width=width,
        height=height,
        layout=layout,
        bands=bands,
        georeference=georeference,
        pixel_size=pixel_size,
        fingerprint=repr((versions, bands, normalize, position)),
        normalize=normalize,
        rejected_georeference=rejected_georeference,
    )


def find_neighbours(rasters: Sequence[RasterInfo]) -> dict[RasterInfo, tuple[RasterInfo, ...]]:
    """Maps each of `rasters` to the others that overlap or adjoin it on the ground, in input order."""
    neighbours: dict[RasterInfo, list[RasterInfo]] = {raster: [] for raster in rasters}
    georeferenced = [raster for raster in rasters if raster.georeference]
    if len(georeferenced) > 1:
        import shapely

        footprints = [raster.compute_footprint(NEIGHBOUR_MARGIN_METRES / 2) for raster in georeferenced]
        for first, second in sorted(shapely.STRtree(footprints).query(footprints, "intersects").T.tolist()):
            if first != second:
                neighbours[georeferenced[first]].append(georeferenced[second])
    return {raster: tuple(others) for raster, others in neighbours.items()}


def find_connected_components(
    rasters: Sequence[RasterInfo],
    neighbours: Mapping[RasterInfo, Sequence[RasterInfo]],
    *,
    is_linked: Callable[[RasterInfo, RasterInfo], bool] = lambda *_: True,
) -> list[list[RasterInfo]]:
    """Groups `rasters` breadth-first. The edges are the pairs in `neighbours` for which `is_linked` is true."""
    unvisited = set(rasters)
    components = []
    for start in rasters:
        if start not in unvisited:
            continue
        unvisited.remove(start)
        component = [start]
        for raster in component:
            linked = [other for other in neighbours[raster] if other in unvisited and is_linked(raster, other)]
            unvisited.difference_update(linked)
            component.extend(linked)
        components.append(component)
    return components
