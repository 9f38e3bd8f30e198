"""Aligned crops: the pixels of each vehicle, rotated so that its front faces right."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.detections.overlay import check_imagery, get_mirrored_paths, open_imagery
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.georeference import LONLAT, compute_ground_corners
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.imaging.drawing import save_image
from ossd_jax.imaging.warping import FILL_VALUE, extract_rotated_crops
from ossd_jax.imaging.windows import MaskedImage, Window

if TYPE_CHECKING:
    from jaxtyping import Float, Int, UInt8

SUFFIX = ".crop.png"
CROP_FIELD = "crop"
DEFAULT_MARGIN = 0.25
"""The context on each side of a vehicle, as a fraction of its width."""
MAX_MARGIN = 10
_CELL_SIZE = 1024
"""The vehicles in a cell of this many pixels are read together."""


def _compute_crop_regions(
    image: ImageResult, margin: float
) -> tuple[Float[np.ndarray, "n 4 2"], Int[np.ndarray, "n 2"]]:
    """Returns the corners of each crop in the pixels of `image`, and its height and width."""
    boxes = np.array(image.detections.boxes, float)
    georeference = image.georeference
    if georeference is None:
        boxes[:, 2:4] += 2 * margin * boxes[:, 3:4]
        corners = box_corners(boxes)
        shapes = boxes[:, [3, 2]]
    else:
        # A rectangle on the ground keeps the vehicle's proportions where pixels are not square.
        ground_boxes = georeference.places(boxes)
        ground_boxes[:, 3:5] += 2 * margin * ground_boxes[:, 4:5]
        corners = georeference.to_pixels(compute_ground_corners(ground_boxes)[:, [1, 0, 3, 2]], LONLAT)
        shapes = ground_boxes[:, [4, 3]] / min(georeference.pixel_size)
    return corners, np.maximum(shapes.round(), 1).astype(int)


def _sample_crop(pixels: MaskedImage, corners: Float[np.ndarray, "4 2"], shape: tuple[int, int]) -> MaskedImage:
    """Returns one crop of `pixels`, with a mask if any of it is nodata or outside them."""
    (rgb,) = extract_rotated_crops(pixels.rgb, corners[None], shape, cubic=True)
    left, top = np.maximum(np.floor(corners.min(axis=0)).astype(int) - 1, 0)
    right, bottom = np.maximum(np.ceil(corners.max(axis=0)).astype(int) + 1, 0)
    coverage = np.full_like(pixels.rgb[top:bottom, left:right], 255)
    if not coverage.size:
        return MaskedImage(rgb, np.zeros(shape, bool))
    if pixels.valid is not None:
        coverage[~pixels.valid[top:bottom, left:right]] = 0
    (coverage,) = extract_rotated_crops(coverage, corners[None] - (left, top), shape, fill=0)
    valid = coverage[..., 0] >= 128
    return MaskedImage(rgb, None if valid.all() else valid)


def _read_crops(
    image: ImageResult, corners: Float[np.ndarray, "n 4 2"], shapes: Int[np.ndarray, "n 2"]
) -> Iterator[tuple[int, MaskedImage]]:
    """Yields the index and the content of each region of `image`, in the order of the file's pixels."""
    with contextlib.closing(open_imagery(image)) as raster:
        cells = corners.mean(axis=1)[:, ::-1] // _CELL_SIZE
        if raster.layout == "rows":
            cells[:, 1] = 0
        get_cell = cells.tolist().__getitem__
        for _, group in itertools.groupby(sorted(range(len(cells)), key=get_cell), get_cell):
            indices = list(group)
            size = np.array([raster.width, raster.height])
            start = (np.floor(corners[indices].min(axis=(0, 1))) - 2).clip(0, size - 1).astype(int)
            stop = (np.ceil(corners[indices].max(axis=(0, 1))) + 2).clip(start + 1, size).astype(int)
            pixels = raster.read(Window(*start.tolist(), *stop.tolist()))
            for index in indices:
                yield index, _sample_crop(pixels, corners[index] - start, tuple(shapes[index].tolist()))


def _fill_from_neighbours(
    crops: list[MaskedImage], corners: Float[np.ndarray, "n 4 2"], image: ImageResult, images: Sequence[ImageResult]
) -> None:
    """Completes the `crops` at `corners` of `image` in place, from those of `images` that adjoin it."""
    import shapely

    assert image.georeference
    lonlat = image.georeference.to_crs(corners, LONLAT)
    shapes = np.array([crop.rgb.shape[:2] for crop in crops])
    tree = shapely.STRtree(shapely.polygons(lonlat))
    image_indices, crop_indices = tree.query([other.searched_area for other in images], "intersects")
    for image_index in np.unique(image_indices):
        neighbour = images[image_index]
        if neighbour is image or neighbour.date != image.date or not (neighbour.has_imagery and neighbour.georeference):
            continue
        indices = crop_indices[image_indices == image_index]
        neighbour_corners = neighbour.georeference.to_pixels(lonlat[indices], LONLAT)
        for index, (neighbour_rgb, neighbour_valid) in _read_crops(neighbour, neighbour_corners, shapes[indices]):
            rgb, valid = crops[indices[index]]
            assert valid is not None
            is_filled = ~valid if neighbour_valid is None else ~valid & neighbour_valid
            rgb[is_filled] = neighbour_rgb[is_filled]
            valid |= is_filled


def generate_crops(
    image: ImageResult, images: Sequence[ImageResult] = (), *, margin: float = DEFAULT_MARGIN
) -> Iterator[tuple[int, UInt8[np.ndarray, "height width 3"]]]:
    """Yields the index and the crop of each vehicle, in no particular order, at the image's own resolution.

    Args:
        image: The image and its vehicles.
        images: All images of the run. They complete a vehicle on a seam. What none of them shows is grey.
        margin: The context on each side of a vehicle, as a fraction of its width.
    """
    if not len(image.detections):
        return
    check_imagery(image)
    corners, shapes = _compute_crop_regions(image, margin)
    partial_crops = {}
    for index, crop in _read_crops(image, corners, shapes):
        if crop.valid is None:
            yield index, crop.rgb
        else:
            crop.rgb[~crop.valid] = FILL_VALUE
            partial_crops[index] = crop
    if partial_crops and image.georeference and len(images) > 1:
        _fill_from_neighbours(list(partial_crops.values()), corners[list(partial_crops)], image, images)
    for index, crop in partial_crops.items():
        yield index, crop.rgb


def get_crop_directories(output_directory: Path, image_paths: Sequence[Path]) -> dict[Path, Path]:
    """Maps each of `image_paths` to the subdirectory of `output_directory` that holds its crops."""
    return dict(zip(image_paths, get_mirrored_paths(output_directory, image_paths), strict=True))


def _list_existing_crops(directory: Path) -> list[Path]:
    """Returns the files in `directory` that have the name of a crop."""
    return sorted(directory.glob(f"[0-9]*{SUFFIX}"))


def _get_crop_path(directory: Path, index: int) -> Path:
    return directory / f"{index:05d}{SUFFIX}"


def list_checked_paths(directory: Path) -> list[Path]:
    """Returns the paths in `directory` to check before the number of vehicles is known."""
    return _list_existing_crops(directory) or [_get_crop_path(directory, 0)]


def _list_crop_paths(directory: Path, image: ImageResult) -> list[Path]:
    return [_get_crop_path(directory, index) for index in range(len(image.detections))]


def add_crop_names(results: DetectionResults, directories: dict[Path, Path], *, root: Path) -> DetectionResults:
    """Returns `results` with the attribute `crop`: the path of each vehicle's crop in `directories`, from `root`."""
    images = []
    for image in results.images:
        paths = _list_crop_paths(directories[image.entry.path].relative_to(root), image)
        names = [path.as_posix().encode(errors="backslashreplace").decode() for path in paths]
        images.append(image.replace_attributes({**image.attributes, CROP_FIELD: names}))
    return dataclasses.replace(results, images=images)


def write_crops(directory: Path, image: ImageResult, images: Sequence[ImageResult], policy: OutputPolicy) -> None:
    """Writes `generate_crops(image, images)` to `directory` under `policy`, and deletes an earlier run's surplus."""
    paths = _list_crop_paths(directory, image)
    with policy.protect(paths, stale=_list_existing_crops(directory)):
        for index, crop in generate_crops(image, images):
            save_image(crop, paths[index])
