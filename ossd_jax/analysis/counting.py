"""`count_vehicles`: zone counts and new outputs from an existing vehicle layer, with no detection."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely

from ossd_jax.analysis.arguments import (
    PathArgument,
    PolygonArgument,
    list_paths,
    load_area,
    load_zones,
    validate_min_score,
)
from ossd_jax.analysis.vehicle_results import VehicleResults
from ossd_jax.analysis.zone_assignment import add_zones
from ossd_jax.errors import InputError
from ossd_jax.formats.detections import geopackage
from ossd_jax.formats.detections.layer_results import read_layer_results, select_vehicles
from ossd_jax.formats.detections.registry import VEHICLE_LAYER, ZONE_LAYER, check_outputs
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.geopackage_tables import join_layer, split_layer
from ossd_jax.formats.manifest import Manifest
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.formats.vector_layers import pause_garbage_collection
from ossd_jax.geometry.geographic import extract_polygons

_LOGGER = logging.getLogger(__name__)


def list_imagery_paths(results: DetectionResults) -> list[Path]:
    """Returns the paths of those images of `results` that can be read."""
    return [image.entry.path for image in results.images if image.has_imagery]


def clip_to_area(results: DetectionResults, area: shapely.Geometry) -> DetectionResults:
    """Returns `results` as if only the normalized `area` had been searched."""
    shapely.prepare(area)
    images = []
    for image in results.images:
        searched_area = area if image.searched_area is None else image.searched_area.intersection(area)
        rows = np.flatnonzero(shapely.intersects_xy(area, image.ground_boxes[:, :2]))
        searched_area = shapely.MultiPolygon(list(extract_polygons(searched_area)))
        images.append(dataclasses.replace(select_vehicles(image, rows), searched_area=searched_area))
    if all(shapely.is_empty(image.searched_area) for image in images):
        raise InputError("area covers no part of the ground that was searched")
    return dataclasses.replace(results, images=images)


def _filter_by_score(results: DetectionResults, min_score: float) -> DetectionResults:
    images = [select_vehicles(image, np.flatnonzero(image.detections.scores >= min_score)) for image in results.images]
    return dataclasses.replace(results, images=images, min_score=max(min_score, results.min_score))


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CountResults(VehicleResults):
    """The results of `count_vehicles`.

    Attributes:
        layer_path: The layer that was read. It is the first of `input_paths`.
    """

    layer_path: Path

    def _is_source_geopackage(self, path: Path) -> bool:
        source = split_layer(self.layer_path)[0]
        return source.suffix.lower() == ".gpkg" and path.exists() and path.samefile(source)

    def _create_zone_layer_policy(self, path: Path, *, overwrite: bool) -> OutputPolicy:
        """Returns the policy that replaces the zone counts in the source GeoPackage, whichever command wrote them."""
        if self.detection_results.zones is None:
            raise InputError(f"{path}: is the input, so only zone counts can be written to it; zones is required")
        resolved = path.resolve()
        record = Manifest(resolved.parent).records.get(f"{resolved.name}:{ZONE_LAYER}")
        vehicle_layer = join_layer(path, split_layer(self.layer_path)[1] or VEHICLE_LAYER)
        return OutputPolicy(
            record.producer if record else "detect",
            inputs=[vehicle_layer, *self.input_paths[1:]],
            overwrite=overwrite,
            backup=record is None,  # A copied file has no record, so its counts may have been edited.
        )

    def check_files(self, paths: Sequence[Path], *, overwrite: bool = False) -> None:
        """Raises InputError unless `to_file` would write all of `paths`, given `overwrite`."""
        for path in filter(self._is_source_geopackage, paths):
            self._create_zone_layer_policy(path, overwrite=overwrite).check([join_layer(path, ZONE_LAYER)])
        policy = OutputPolicy(self.producer, inputs=self.input_paths, overwrite=overwrite)
        other_paths = [path for path in paths if not self._is_source_geopackage(path)]
        check_outputs(other_paths, policy, has_zones=self.detection_results.zones is not None)

    def to_file(self, path: PathArgument, *, format: str | None = None, overwrite: bool = False) -> list[Path]:
        """Extends `VehicleResults.to_file`. In the GeoPackage that was read, only the zone counts are replaced."""
        path = Path(path).expanduser()
        missing = next((image for image in self.detection_results.images if not image.has_imagery), None)
        if format and missing:
            raise InputError(f"{missing.entry.name}: its image was not found, which labels need; pass --images")
        with pause_garbage_collection():
            if format or not self._is_source_geopackage(path):
                return super().to_file(path, format=format, overwrite=overwrite)
            with self._create_zone_layer_policy(path, overwrite=overwrite).protect([join_layer(path, ZONE_LAYER)]):
                geopackage.write_results(path, self.detection_results, zones_only=True)
        return [path]


def count_vehicles(
    layer: PathArgument,
    *,
    zones: PolygonArgument | None = None,
    area: PolygonArgument | None = None,
    images: PathArgument | None = None,
    min_score: float | None = None,
    capacity_field: str | None = None,
    title: str | None = None,
) -> CountResults:
    """Reads a vehicle layer, which may have been edited, and counts it by zone. It writes nothing.

    Args:
        layer: A georeferenced output of `ossd detect`, the map's download, or any layer of polygons or points.
        zones: A polygon layer or GeoDataFrame whose features each get a vehicle count.
        area: A polygon layer or GeoDataFrame. Only the vehicles and the ground inside it count.
        images: The directory of the images, if they were moved. A map and labels need them, and counts do not.
        min_score: The lowest score to count. By default every vehicle of `layer` counts.
        capacity_field: The field of `zones` that holds their number of parking spaces, for the map's occupancy.
        title: The heading of the map.
    """
    validate_min_score(min_score)
    layer_path = Path(layer).expanduser()
    zone_polygons = load_zones(zones, capacity_field=capacity_field)
    area_polygon = load_area(area)
    warnings: list[str] = []
    with pause_garbage_collection():
        results = read_layer_results(layer_path, image_directories=list_paths(images), on_warning=warnings.append)
        if min_score is not None:
            if min_score < results.min_score:
                warnings.append(
                    f"{layer_path}: holds no score below {results.min_score:g}, got min_score={min_score:g}"
                )
            results = _filter_by_score(results, min_score)
        if area_polygon is not None:
            results = clip_to_area(results, area_polygon)
        if zone_polygons:
            results = add_zones(results, zone_polygons)
    for warning in warnings:
        _LOGGER.warning("%s", warning)
    return CountResults(
        dataclasses.replace(results, capacity_field=capacity_field, title=title),
        producer="count",
        input_paths=[layer_path, *list_paths(zones, area), *list_imagery_paths(results)],
        warnings=warnings,
        layer_path=layer_path,
    )
