"""Converts between detection results and the document of `formats.run_document`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.georeference import Georeference, parse_crs
from ossd_jax.formats.photo_georeference import GroundProjection, PhotoGeoreference
from ossd_jax.formats.run_document import (
    VERSION,
    ImageMetadata,
    ProjectionMetadata,
    RunMetadata,
    get_metadata_path,
    locate_image,
    read_run_document,
)
from ossd_jax.formats.sources.paths import VirtualPath
from ossd_jax.imaging.windows import Window
from ossd_jax.records import Detections, ImageEntry


def _get_relative_path(image_path: Path, directory: Path) -> str | None:
    if isinstance(image_path, VirtualPath) or not image_path.name:
        return None
    try:
        relative_path = Path(os.path.relpath(image_path.parent.resolve() / image_path.name, directory.resolve()))
    except ValueError:  # On Windows, the two are on different drives.
        relative_path = image_path.absolute()
    return relative_path.as_posix().encode(errors="backslashreplace").decode()


def _encode_image(image: ImageResult, directory: Path, crs_indices: dict[str, int]) -> ImageMetadata:
    georeference = image.georeference
    projection = None
    if isinstance(georeference, PhotoGeoreference):
        projection = ProjectionMetadata(*(np.asarray(value).tolist() for value in georeference.projection))
    return ImageMetadata(
        name=image.entry.name,
        path=_get_relative_path(image.entry.path, directory),
        size=(georeference.width, georeference.height) if georeference else image.entry.size,
        gsd=image.entry.gsd,
        crs_index=crs_indices.setdefault(georeference.crs.to_wkt(), len(crs_indices)) if georeference else None,
        transform=georeference.transform[:6] if georeference else None,
        bands=image.bands,
        normalize=image.normalize,
        searched_window=image.searched_window,
        searched_area=None if image.searched_area is None else image.searched_area.wkt,
        date=image.date,
        projection=projection,
    )


def encode_run_metadata(results: DetectionResults, layer_path: Path) -> str:
    """Returns the metadata of `results` as JSON, with image paths relative to the output `layer_path`."""
    crs_indices: dict[str, int] = {}
    images = [_encode_image(image, layer_path.parent, crs_indices) for image in results.images]
    metadata = RunMetadata(
        version=VERSION,
        class_names=results.class_names,
        min_score=results.min_score,
        score_threshold=results.score_threshold,
        is_mosaic=results.is_mosaic,
        coordinate_systems=list(crs_indices),
        images=images,
    )
    return msgspec.json.encode(metadata, enc_hook=lambda numpy_scalar: numpy_scalar.item()).decode()


def write_metadata_sidecar(layer_path: Path, results: DetectionResults) -> None:
    """Writes the metadata of `results` beside `layer_path`."""
    with write_atomically(get_metadata_path(layer_path)) as temporary_path:
        temporary_path.write_text(encode_run_metadata(results, layer_path), encoding="utf-8")


def _decode_image(image: ImageMetadata, directory: Path, coordinate_systems: list[Any]) -> ImageResult:
    import shapely
    from affine import Affine

    georeference = None
    if image.crs_index is not None and image.transform and image.size:
        georeference = Georeference(coordinate_systems[image.crs_index], Affine(*image.transform), *image.size)
        if stored := image.projection:
            centre, homography, origin = map(np.array, (stored.centre, stored.homography, stored.origin))
            projection = GroundProjection(centre, stored.focal_length, stored.distortion, homography, origin)
            georeference = PhotoGeoreference(georeference.crs, georeference.transform, *image.size, projection)
    path = locate_image(image, directory)
    return ImageResult(
        ImageEntry(image.name, path, gsd=image.gsd, size=image.size),
        Detections.empty(),
        Window(*image.searched_window),
        georeference,
        image.bands,
        normalize=image.normalize,
        searched_area=shapely.from_wkt(image.searched_area),
        has_imagery=image.path is not None and path.is_file(),
        date=image.date,
    )


def read_run_metadata(layer_path: Path) -> DetectionResults | None:
    """Returns the run that `layer_path` stores, with no detections in its images, or None if it stores none.

    `layer_path` may end in `.gpkg:LAYER`. The images are not opened, and only local files have `has_imagery`.
    """
    import shapely

    metadata = read_run_document(layer_path)
    if metadata is None:
        return None
    try:
        coordinate_systems = [parse_crs(text) for text in metadata.coordinate_systems]
        images = [_decode_image(image, layer_path.parent, coordinate_systems) for image in metadata.images]
    except (InputError, shapely.errors.GEOSException, IndexError) as error:
        raise InputError(f"{layer_path}: its run metadata is corrupt ({error})") from None
    return DetectionResults(
        images,
        metadata.class_names,
        metadata.min_score,
        score_threshold=metadata.score_threshold,
        is_mosaic=metadata.is_mosaic,
    )
