"""Reads a vehicle layer back as detection results, so that it can be recounted, compared and written in any format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import DEFAULT_CLASS_NAME, index_class_names
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.detections.run_metadata import read_run_metadata
from ossd_jax.formats.detections.vehicle_table import GROUND_COLUMNS
from ossd_jax.formats.geopackage_tables import split_layer
from ossd_jax.formats.georeference import LONLAT, Georeference, read_georeference
from ossd_jax.formats.labels.common.vehicle_layer import (
    UNCLASSIFIED,
    VehicleLayer,
    convert_to_pixel_boxes,
    read_vehicle_layer,
)
from ossd_jax.formats.labels.native_csv import BOX_COLUMNS, group_rows
from ossd_jax.geometry.geographic import normalize_polygons, wrap_longitudes
from ossd_jax.imaging.windows import Window, get_full_window
from ossd_jax.records import Detections, ImageEntry

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

BOX_KNOWN_FIELD = "box_known"

_REWRITTEN_FIELDS = ("image", "score", "class", "front_score", "front_known", BOX_KNOWN_FIELD, *GROUND_COLUMNS)
_UNMOVED_TOLERANCE = (2e-7, 2e-7, 0.5, 0.02, 0.02)
"""For each of `GROUND_COLUMNS`, a little more than the rounding of the stored geometry."""
_MAX_MEDIAN_WIDTH_METRES = 8.0


def _find_raster(name: str, directories: Sequence[Path]) -> tuple[Path, Georeference] | None:
    """Returns the georeferenced file that an output's `image` field calls `name`, if `directories` have it."""
    for directory in directories:
        for path in (directory / name, directory / PureWindowsPath(name).name):
            try:
                georeference = read_georeference(path) if path.is_file() else None
            except (InputError, OSError):
                continue
            if georeference:
                return path, georeference
    return None


def _create_image(name: str, directories: Sequence[Path], centres: Float[np.ndarray, "n 2"]) -> ImageResult:
    """Returns the image `name`, for which no run metadata is stored. It must show most of `centres`."""
    if raster := _find_raster(name, directories):
        path, georeference = raster
        extent = normalize_polygons(np.array([shapely.Polygon(georeference.compute_outline(LONLAT))]))[0]
        if shapely.intersects_xy(extent, centres).mean() >= 0.5:
            size = (georeference.width, georeference.height)
            entry = ImageEntry(name, path, gsd=georeference.gsd, size=size)
            return ImageResult(entry, Detections.empty(), get_full_window(*size), georeference, searched_area=extent)
    return ImageResult(ImageEntry(name, Path(name)), Detections.empty(), Window(0, 0, 1, 1), has_imagery=False)


def _relocate_image(image: ImageResult, directories: Sequence[Path]) -> ImageResult:
    """Returns `image` with a file from `directories`, if its stored path is gone and that has its georeference."""
    raster = None if image.has_imagery else _find_raster(image.entry.name, directories)
    if not raster or raster[1] != image.georeference:
        return image
    return dataclasses.replace(image, entry=dataclasses.replace(image.entry, path=raster[0]), has_imagery=True)


def _assign_images(
    layer: VehicleLayer, stored_images: Sequence[ImageResult], directories: Sequence[Path]
) -> tuple[list[ImageResult], Int[np.ndarray, " n"]]:
    """Returns the images of `layer`, and the index of each vehicle's image.

    A vehicle that has no `image`, or that was moved out of its image's searched area, goes to the nearest such area.
    """
    images = [_relocate_image(image, directories) for image in stored_images]
    indices_by_name = {image.entry.name: index for index, image in enumerate(images)}
    centres = layer.ground_boxes[:, :2]
    image_indices = np.zeros(len(layer), int)
    is_unassigned = np.ones(len(layer), bool)
    for name, rows in group_rows(layer.fields.get_strings("image")).items():
        if not name:
            continue
        if name not in indices_by_name:
            indices_by_name[name] = len(images)
            images.append(_create_image(name, directories, centres[rows]))
        image_indices[rows] = indices_by_name[name]
        area = images[indices_by_name[name]].searched_area
        is_unassigned[rows] = False if area is None else ~shapely.intersects_xy(area, centres[rows])
    if not images:
        entry = ImageEntry(layer.fields.path.name, layer.fields.path)
        images.append(ImageResult(entry, Detections.empty(), Window(0, 0, 1, 1), has_imagery=False))
    tree = shapely.STRtree([image.searched_area for image in images])
    if len(tree) and len(images) > 1:
        image_indices[is_unassigned] = tree.nearest(shapely.points(centres[is_unassigned]))
    return images, image_indices


def _find_unmoved(layer: VehicleLayer) -> Bool[np.ndarray, " n"]:
    """Returns where the geometry still agrees with the fields that were computed from it."""
    stored = np.column_stack([layer.fields.parse_numbers(name) for name in GROUND_COLUMNS])
    return np.asarray((np.abs(wrap_longitudes(stored - layer.ground_boxes)) < _UNMOVED_TOLERANCE).all(axis=1))


def _has_pixel_boxes(layer: VehicleLayer) -> bool:
    return all(layer.fields.find_field(name) for name in BOX_COLUMNS)


def _build_detections(
    layer: VehicleLayer, declared_classes: Sequence[str], is_unmoved: Bool[np.ndarray, " n"], *, keep_pixel_boxes: bool
) -> tuple[Detections, tuple[str, ...]]:
    """Returns the vehicles and the class names. A pixel box is NaN unless `keep_pixel_boxes` and `is_unmoved`."""
    null_name = UNCLASSIFIED if declared_classes or any(layer.class_names) else DEFAULT_CLASS_NAME
    names = [name or null_name for name in layer.class_names]
    classes, class_names = index_class_names(names, declared=declared_classes)
    boxes = np.full((len(layer), 5), np.nan)
    if keep_pixel_boxes and _has_pixel_boxes(layer):
        # A review may update the ground columns and leave the pixel columns.
        rows = is_unmoved & ~layer.front_known & ~layer.fields.parse_flags("reviewed")
        boxes[rows] = np.column_stack([layer.fields.parse_numbers(name) for name in BOX_COLUMNS])[rows]
        boxes[:, 4] = np.radians(boxes[:, 4])
    scores = np.nan_to_num(layer.fields.parse_numbers("score"), nan=1.0)
    front_scores = np.where(layer.front_known, 1.0, np.nan_to_num(layer.fields.parse_numbers("front_score"), nan=0.5))
    return Detections(boxes, scores, classes, front_scores), class_names or (null_name,)


def _collect_attributes(layer: VehicleLayer, is_unmoved: Bool[np.ndarray, " n"]) -> dict[str, list[Any]]:
    """Returns the fields of `layer` that the writers do not compute."""
    rewritten = {*_REWRITTEN_FIELDS, *(BOX_COLUMNS if _has_pixel_boxes(layer) else ())}
    attributes = {name: layer.fields.get_values(name) for name in layer.fields.columns if name.lower() not in rewritten}
    if "zone" in attributes and _has_pixel_boxes(layer):
        attributes["zone"] = [
            name if is_valid else None for name, is_valid in zip(attributes["zone"], is_unmoved.tolist(), strict=True)
        ]
    if layer.front_known.any():
        attributes["front_known"] = layer.front_known.tolist()
    if not layer.has_box.all():
        attributes[BOX_KNOWN_FIELD] = layer.has_box.tolist()
    return attributes


def select_vehicles(image: ImageResult, rows: Int[np.ndarray, " selected"]) -> ImageResult:
    """Returns `image`, which has ground boxes, with only the vehicles `rows`."""
    indices = rows.tolist()
    return dataclasses.replace(
        image,
        detections=image.detections[rows],
        known_ground_boxes=image.ground_boxes[rows],
        attributes={name: [values[index] for index in indices] for name, values in image.attributes.items()},
    )


def _fill_image(image: ImageResult, vehicles: ImageResult) -> ImageResult:
    """Returns `image` with the content of `vehicles`, whose pixel boxes it computes if it is georeferenced."""
    detections = vehicles.detections
    if image.georeference:
        detections = detections.replace_boxes(convert_to_pixel_boxes(vehicles.ground_boxes, image.georeference))
    return dataclasses.replace(
        image, detections=detections, known_ground_boxes=vehicles.ground_boxes, attributes=vehicles.attributes
    )


def _validate_layer(layer: VehicleLayer, run: DetectionResults | None) -> None:
    path = layer.fields.path
    changes = set(layer.fields.get_strings("change"))
    if (run and any(image.date for image in run.images)) or {"arrived", "departed"} <= changes:
        raise InputError(f"{path}: is a comparison, which holds two dates; pass the layer of one date")
    median_width = np.median(layer.ground_boxes[:, 4]) if len(layer) else 0
    if median_width > _MAX_MEDIAN_WIDTH_METRES:
        raise InputError(f"{path}: its polygons are about {median_width:,.0f} m wide, so they are not vehicles")


def read_layer_results(
    path: Path, *, image_directories: Sequence[Path] = (), on_warning: Callable[[str], None]
) -> DetectionResults:
    """Reads the vehicle layer `path`, with the images and searched areas that it stores.

    If it stores none, an image is searched for by the field `image`, and its extent is taken as the searched area.
    An image that is not found has no `searched_area`.

    Args:
        path: A layer or table that `read_vehicle_layer` reads.
        image_directories: Are searched for the images, before the layer's directory and the working directory.
        on_warning: Receives a line about skipped features, and one if the searched area is not stored.
    """
    layer = read_vehicle_layer(path)
    run = read_run_metadata(path)
    _validate_layer(layer, run)
    if len(layer.skipped_features):
        count, first = len(layer.skipped_features), layer.skipped_features[0] + 1
        on_warning(f"{path}: skipped features with no readable geometry: {count:,}, starting with feature {first}")
    stored = run or DetectionResults([], ())
    directories = [*image_directories, split_layer(path)[0].parent, Path()]
    images, image_indices = _assign_images(layer, stored.images, directories)
    if any(image.searched_area is None for image in images):
        on_warning(f"{path}: stores no searched area and its images were not found, so all ground counts as searched")
    elif len(images) > len(stored.images):
        on_warning(f"{path}: stores no searched area, so the full extent of its images counts as searched")

    is_unmoved = _find_unmoved(layer)
    keep_pixel_boxes = not all(image.georeference for image in images)
    detections, class_names = _build_detections(
        layer, stored.class_names, is_unmoved, keep_pixel_boxes=keep_pixel_boxes
    )
    vehicles = dataclasses.replace(
        images[0],
        detections=detections,
        known_ground_boxes=layer.ground_boxes,
        attributes=_collect_attributes(layer, is_unmoved),
    )
    order = np.argsort(image_indices, kind="stable")
    image_rows = np.split(order, np.searchsorted(image_indices[order], np.arange(1, len(images))))
    images = [
        _fill_image(image, select_vehicles(vehicles, rows)) for image, rows in zip(images, image_rows, strict=True)
    ]
    # A user's score may be below the stored threshold, and the map would hide that vehicle.
    min_score = min(stored.min_score, float(detections.scores.min(initial=1)))
    return dataclasses.replace(stored, images=images, class_names=class_names, min_score=min_score)
