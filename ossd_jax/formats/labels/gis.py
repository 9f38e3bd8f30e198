"""A map layer of vehicles, drawn over one or more georeferenced images; see `common.vehicle_layer`.

As in the CSV format, a detector's front, which comes with a `score`, counts as known only if a user set it.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.geopackage_tables import split_layer
from ossd_jax.formats.georeference import LONLAT, Georeference, compute_ground_corners, parse_crs, read_georeference
from ossd_jax.formats.image_list import list_images
from ossd_jax.formats.labels.common.fronts import HALF_CIRCLE_WARNING
from ossd_jax.formats.labels.common.label_set_builder import build_label_set, format_warning
from ossd_jax.formats.labels.common.polygons import MIN_VISIBLE_FRACTION, compute_visible_fraction
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.common.unsearched import cover_unsearched_imagery
from ossd_jax.formats.run_document import RunMetadata, locate_image, read_run_document
from ossd_jax.geometry.geographic import normalize_polygons
from ossd_jax.records import ImageEntry, LabelSet

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    from ossd_jax.formats.labels.common.vehicle_layer import VehicleLayer

_POINT_WARNING = "ignored points, which need `bearing`, `length_m` and `width_m` to be boxes"
_POINT_REGION_METRES = 5.0


class _Raster(NamedTuple):
    path: Path
    georeference: Georeference


def _list_stored_rasters(source: LabelSource, file: Path, run: RunMetadata) -> list[_Raster]:
    """Returns the images that `run` searched: from the directories of `source`, or else from their stored paths."""
    from affine import Affine

    directories = source.list_image_directories(file.parent)
    rasters = []
    for image in run.images:
        if image.crs_index is None or not image.transform or not image.size:
            continue
        stored = Georeference(parse_crs(run.coordinate_systems[image.crs_index]), Affine(*image.transform), *image.size)
        paths = [source.find_image(file, image.name, directories), locate_image(image, file.parent)]
        existing = (path for path in paths if path and path.is_file())
        # Another date of the site may have the same name, but rarely the same georeference.
        path = next((path for path in existing if read_georeference(path, stored.crs) == stored), None)
        if path:
            rasters.append(_Raster(path, stored))
    return rasters


def _find_rasters(source: LabelSource, file: Path, image_names: set[str]) -> list[_Raster]:
    """Returns the images in `image_names`, or else the one with the stem of the layer `file`, or else all beside it."""
    if source.images and source.images.is_file():
        paths = [source.images]
    else:
        directories = source.list_image_directories(file.parent)
        named_paths = [source.find_image(file, name, directories) for name in sorted(image_names)]
        if not (named_paths and all(named_paths)):
            named_paths = [source.find_image(file, file.stem, directories)]
        paths = list(dict.fromkeys(filter(None, named_paths))) or sorted(
            {path for directory in directories for path in list_images(directory, recursive=False)}
        )
    georeferences = {path: read_georeference(path) for path in paths}
    rasters = [_Raster(path, georeference) for path, georeference in georeferences.items() if georeference]
    if not rasters:
        raise InputError(f"{file}: no georeferenced image was found for this layer; put the GeoTIFF in its directory")
    return rasters


def _build_label_table(layer: VehicleLayer) -> Float[np.ndarray, "n 8"]:
    """Returns the columns: the ground box, front_known, ignore and score. A point becomes an ignored square."""
    ground_boxes = layer.ground_boxes.copy()
    ground_boxes[~layer.has_box, 3:] = _POINT_REGION_METRES
    is_ignored = layer.fields.parse_flags("ignore") | ~layer.has_box
    return np.column_stack([ground_boxes, layer.front_known, is_ignored, layer.fields.parse_numbers("score")])


@dataclasses.dataclass
class _LabelCollector:
    """Accumulates the labels of several layers."""

    source: LabelSource
    images: list[ImageEntry] = dataclasses.field(default_factory=list)
    label_files: list[Path] = dataclasses.field(default_factory=list)
    tables: list[Float[np.ndarray, "_ 8"]] = dataclasses.field(default_factory=lambda: [np.zeros((0, 8))])
    """The columns of `_build_label_table`, with the boxes in pixels."""
    image_indices: list[int] = dataclasses.field(default_factory=list)
    class_names: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def _add_image(self, file: Path, raster: _Raster, table: Float[np.ndarray, "n 8"], class_names: list[str]) -> None:
        size = (raster.georeference.width, raster.georeference.height)
        table[compute_visible_fraction(table[:, :5], *size) < MIN_VISIBLE_FRACTION, 6] = True
        entry = self.source.create_entry(raster.path, split=self.source.get_split(file))
        self.tables.append(table)
        self.image_indices += [len(self.images)] * len(table)
        self.class_names += class_names
        self.images.append(dataclasses.replace(entry, gsd=raster.georeference.gsd, size=size))
        self.label_files.append(file)

    def _warn_of_features(self, file: Path, problem: str, feature_indices: Int[np.ndarray, " _"]) -> None:
        self.warnings += format_warning(problem, [f"{file}, feature {index + 1}" for index in feature_indices])

    def add_layer(self, file: Path) -> None:
        """Adds the labels of the layer `file`."""
        # OGR is slow to load, and only this format needs it.
        from ossd_jax.formats.labels.common.vehicle_layer import convert_to_pixel_boxes, read_vehicle_layer

        layer = read_vehicle_layer(file)
        run = read_run_document(file)
        path = split_layer(file)[0]
        rasters = _list_stored_rasters(self.source, path, run) if run else []
        searched_area = None
        if run and rasters:
            searched_area = shapely.union_all(shapely.from_wkt([image.searched_area for image in run.images]))
        rasters = rasters or _find_rasters(self.source, path, set(layer.fields.get_strings("image")) - {""})
        table = _build_label_table(layer)
        tree = shapely.STRtree(shapely.linestrings(compute_ground_corners(table[:, :5])))
        region_class = next(filter(None, [*layer.class_names, *(run.class_names if run else ())]), "")
        is_used = np.zeros(len(layer), bool)
        for raster in rasters:
            extent = normalize_polygons(np.array([shapely.Polygon(raster.georeference.compute_outline(LONLAT))]))[0]
            rows = np.sort(tree.query(extent, predicate="intersects"))
            if not (len(rows) or searched_area):
                continue
            regions = cover_unsearched_imagery(*raster, searched_area) if searched_area else np.zeros((0, 5))
            vehicles = np.column_stack([convert_to_pixel_boxes(table[rows, :5], raster.georeference), table[rows, 5:]])
            ignored = np.column_stack([regions, np.tile([False, True, np.nan], (len(regions), 1))])
            class_names = [layer.class_names[row] for row in rows.tolist()] + [region_class] * len(regions)
            self._add_image(file, raster, np.vstack([vehicles, ignored]), class_names)
            is_used[rows] = True
        if len(layer) and not is_used.any():
            raise InputError(f"{file}: none of its polygons intersects an image in its directory")
        if layer.has_axial_bearings:
            self.warnings.append(f"{file}: {HALF_CIRCLE_WARNING}")
        self._warn_of_features(file, "skipped polygons that intersect no image", layer.fields.feature_indices[~is_used])
        self._warn_of_features(file, "skipped features with no readable geometry", layer.skipped_features)
        self._warn_of_features(file, _POINT_WARNING, layer.fields.feature_indices[~layer.has_box])


def read_gis(source: LabelSource) -> LabelSet:
    """Reads the layers of `source`. A box mostly outside its image is ignored.

    An image with no polygon is skipped, unless the layer says that it was searched. Imagery outside the searched area
    is covered with ignored boxes, because its vehicles have no labels.
    """
    collector = _LabelCollector(source)
    for file in source.files:
        collector.add_layer(file)
    table = np.concatenate(collector.tables)
    return build_label_set(
        collector.images,
        collector.image_indices,
        table[:, :5],
        collector.class_names,
        front_known=table[:, 5] > 0,
        ignore=table[:, 6] > 0,
        label_files=collector.label_files,
        scores=table[:, 7] if len(table) and not np.isnan(table[:, 7]).any() else None,
        warnings=collector.warnings,
    )
