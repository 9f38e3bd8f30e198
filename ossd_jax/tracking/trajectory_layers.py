"""Trajectories as map layers: one line for each moving vehicle, with the columns of its summary."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from ossd_jax.analysis.movements import Table
from ossd_jax.formats.detections.geojson import write_features
from ossd_jax.formats.detections.geopackage import edit_geopackage, write_layer
from ossd_jax.formats.detections.ogr_layers import build_fields
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.tracking.results import TrackingResults

_SIMPLIFICATION_METRES = 0.05


def _build_trajectories(results: TrackingResults, crs: CRS | str) -> tuple[np.ndarray, Table]:
    """Returns the path in `crs` and the summary of each moving track that has a map position."""
    georeference = results.georeference
    assert georeference
    indices = [index for index, track in enumerate(results.tracks) if track.is_moving and track.shot == 0]
    paths = np.array([shapely.LineString(results.tracks[index].positions) for index in indices], object)
    paths = shapely.simplify(paths, _SIMPLIFICATION_METRES)
    columns = {
        name: [values[index] for index in indices] for name, values in results.summary.items() if name != "moving"
    }
    return shapely.transform(paths, lambda points: georeference.to_crs(points, crs)), columns


def write_geojson(path: Path, results: TrackingResults) -> None:
    """Writes the trajectories of `results` to `path`, in longitude and latitude."""
    shapes, columns = _build_trajectories(results, LONLAT)
    features = (
        {"properties": dict(zip(columns, values, strict=True)), "geometry": shape.__geo_interface__}
        for shape, *values in zip(
            shapely.transform(shapes, lambda points: points.round(8)), *columns.values(), strict=True
        )
    )
    write_features(path, features)


def write_geopackage(path: Path, results: TrackingResults, *, layer: str, tables: Mapping[str, Table]) -> None:
    """Writes the trajectories of `results` as `layer`, and `tables` by their names, into the GeoPackage at `path`."""
    assert results.georeference
    crs = results.georeference.crs
    shapes, columns = _build_trajectories(results, crs)
    with edit_geopackage(path) as ogr_path:
        write_layer(ogr_path, layer, shapes, build_fields(columns), crs=crs, geometry_type="LineString")
        for name, table in tables.items():
            write_layer(ogr_path, name, None, build_fields(table))
