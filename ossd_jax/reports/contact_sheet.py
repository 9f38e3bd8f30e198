"""Contact sheets: crops of labelled vehicles, rotated to face right."""

import contextlib
import math

import numpy as np
from jaxtyping import Float, Int, UInt8

from ossd_jax.errors import InputError
from ossd_jax.evaluation.inspection import DatasetReport
from ossd_jax.formats.rasters.base import Raster
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.imaging.drawing import draw_boxes
from ossd_jax.imaging.warping import extract_rotated_crops
from ossd_jax.imaging.windows import Window, get_full_window

CELL_SIZE = (120, 72)
_COLUMN_COUNT = 9
_MAX_CELLS_PER_SHEET = 36
_MAX_IMAGES_PER_SHEET = 12
_MAX_SHEETS = 24
# The fraction of a cell's width or height that the box spans.
_BOX_FRACTION = 0.7


def extract_aligned_crop(
    raster: Raster, box: Float[np.ndarray, " 5"]
) -> tuple[UInt8[np.ndarray, "height width 3"], Float[np.ndarray, " 5"]]:
    """Returns a crop of `raster` of `CELL_SIZE`, centred on and aligned with `box`, and the box in its pixels."""
    x, y, length, width, angle = box.tolist()
    scale = max(length / CELL_SIZE[0], width / CELL_SIZE[1], 0.01) / _BOX_FRACTION
    downsample_factor = min(2 ** max(math.floor(math.log2(scale)), 0), raster.width, raster.height)
    source_corners = (
        box_corners(np.array([x, y, CELL_SIZE[0] * scale, CELL_SIZE[1] * scale, angle])) / downsample_factor
    )
    full_window = get_full_window(raster.width, raster.height, downsample_factor)
    window = Window.from_points(source_corners).add_margin(2).intersect_with(full_window)
    cell = np.zeros((CELL_SIZE[1], CELL_SIZE[0], 3), np.uint8)
    if window.width and window.height:
        pixels = raster.read(window, downsample_factor).rgb
        (cell,) = extract_rotated_crops(
            pixels, (source_corners - window[:2])[None], CELL_SIZE[::-1], fill=0, cubic=True
        )
    return cell, np.array([CELL_SIZE[0] / 2, CELL_SIZE[1] / 2, length / scale, width / scale, 0])


def _sample_rows(
    rows: Int[np.ndarray, " n"], image_indices: Int[np.ndarray, " boxes"], rng: np.random.Generator
) -> Int[np.ndarray, " samples"]:
    """Samples `rows` evenly from a few images only, since each image must be decoded."""
    images = rng.permutation(np.unique(image_indices[rows]))[:_MAX_IMAGES_PER_SHEET]
    image_rows = [rng.permutation(rows[image_indices[rows] == image]) for image in images]
    ranks = np.concatenate([np.arange(len(candidates)) for candidates in image_rows])
    return np.sort(np.concatenate(image_rows)[np.argsort(ranks, kind="stable")[:_MAX_CELLS_PER_SHEET]])


def _arrange_grid(cells: list[UInt8[np.ndarray, "height width 3"]]) -> UInt8[np.ndarray, "height width 3"]:
    column_count = min(len(cells), _COLUMN_COUNT)
    padded = [*cells, *[np.full_like(cells[0], 255)] * (-len(cells) % column_count)]
    framed = [np.pad(cell, ((0, 3), (0, 3), (0, 0)), constant_values=255) for cell in padded]
    return np.vstack([np.hstack(framed[start : start + column_count]) for start in range(0, len(framed), column_count)])


def create_contact_sheets(
    inspection: DatasetReport,
) -> tuple[dict[str, UInt8[np.ndarray, "height width 3"]], list[str]]:
    """Returns a sheet for each frequent class of `inspection`, and the errors of images that failed to decode."""
    labels = inspection.labels
    image_indices = inspection.image_indices
    rng = np.random.default_rng(0)
    is_eligible = inspection.is_readable[image_indices] & ~labels.ignore
    counts = np.bincount(labels.classes[is_eligible])
    class_indices = [
        class_index for class_index in np.argsort(-counts, kind="stable")[:_MAX_SHEETS].tolist() if counts[class_index]
    ]
    samples = {
        class_index: _sample_rows(np.flatnonzero(is_eligible & (labels.classes == class_index)), image_indices, rng)
        for class_index in class_indices
    }
    rows = np.concatenate([np.zeros(0, int), *samples.values()])
    cells = {}
    errors = []
    for image_index in np.unique(image_indices[rows]).tolist():
        try:
            with contextlib.closing(open_image(inspection.dataset.images[image_index].path)) as raster:
                for row in rows[image_indices[rows] == image_index].tolist():
                    cell, box = extract_aligned_crop(raster, labels.boxes[row])
                    cells[row] = draw_boxes(cell, box[None], front_known=labels.front_known[[row]], thickness=1)
        except InputError as error:
            errors.append(str(error))
    class_cells = {
        class_index: [cells[row] for row in sample.tolist() if row in cells] for class_index, sample in samples.items()
    }
    return {
        inspection.dataset.class_names[class_index]: _arrange_grid(images)
        for class_index, images in class_cells.items()
        if images
    }, errors
