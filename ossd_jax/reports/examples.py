"""Example images of true positives, false positives and false negatives."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from ossd_jax.evaluation.matches import MatchResult
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.drawing import draw_boxes
from ossd_jax.imaging.windows import Window, get_full_window
from ossd_jax.records import ImageEntry

LEGEND = (
    "True positives are blue, false positives red and false negatives yellow. "
    "An arrowhead marks the front, and a thick line the subject."
)
# True positive, false positive, false negative.
_COLOURS = ((0, 200, 255), (255, 48, 48), (255, 224, 0))
_MAX_CROP_COUNT = 12
_CROP_SIZE = 160
_MAX_OVERVIEW_COUNT = 2
_OVERVIEW_SIZE = 530
_MAX_SOURCE_SIZE = 4096


class ExampleImage(NamedTuple):
    pixels: UInt8[np.ndarray, "height width 3"]
    caption: str


def _draw_crop(
    entry: ImageEntry,
    matches: MatchResult,
    *,
    image_index: int,
    centre: Float[np.ndarray, " 2"],
    source_size: float,
    output_size: int,
) -> UInt8[np.ndarray, "height width 3"]:
    """Draws `matches` on a square crop of `entry`, as near to `centre` as the image allows.

    The crop covers up to `source_size` pixels and is resized to `output_size`. The box at `centre` is drawn thicker.
    """
    with contextlib.closing(open_image(entry.path)) as raster:
        image_size = np.array([raster.width, raster.height])
        source_size = int(np.clip(source_size, 1, min(image_size.min(), _MAX_SOURCE_SIZE)))
        left, top = np.clip(centre - source_size / 2, 0, image_size - source_size).astype(int).tolist()
        window = Window(left, top, left + source_size, top + source_size)
        crop = raster.read(window.intersect_with(get_full_window(raster.width, raster.height))).rgb
    interpolation = cv2.INTER_CUBIC if source_size < output_size else cv2.INTER_AREA
    crop = np.asarray(cv2.resize(crop, (output_size, output_size), interpolation=interpolation))

    in_image = matches.image == image_index
    false_negatives = matches.ground_truth[matches.false_negative & (matches.ground_truth_image == image_index)]
    boxes = np.concatenate([matches.detections.boxes[in_image], false_negatives.boxes])
    is_subject = (boxes[:, :2] == centre).all(axis=1)
    boxes = transform_boxes(boxes, output_size / source_size * np.array([[1, 0, -left], [0, 1, -top]]))
    colour_indices = np.concatenate([~matches.hit[in_image], np.full(len(false_negatives), 2)])
    front_known = np.concatenate([np.ones(in_image.sum(), bool), false_negatives.front_known])
    is_visible = np.abs(boxes[:, :2] - output_size / 2).max(axis=1) < output_size / 2 + boxes[:, 2]
    for rows, thickness in [(is_visible, 1), (is_subject, 2)]:
        crop = draw_boxes(
            crop,
            boxes[rows],
            colour_indices[rows],
            front_known=front_known[rows],
            colours=_COLOURS,
            thickness=thickness,
        )
    return crop


def _select_evenly(mask: Bool[np.ndarray, " n"]) -> Int[np.ndarray, " selected"]:
    """Returns up to `_MAX_CROP_COUNT` evenly spaced rows of those in `mask`."""
    rows = np.flatnonzero(mask)
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MAX_CROP_COUNT)).astype(int)]


def _draw_overviews(
    images: Sequence[ImageEntry],
    matches: MatchResult,
    *,
    is_false_positive: Bool[np.ndarray, " n"],
    is_false_negative: Bool[np.ndarray, " labels"],
) -> list[ExampleImage]:
    """Draws the images with the most errors, each around the error that is nearest to their median position."""
    error_images = np.concatenate([matches.image[is_false_positive], matches.ground_truth_image[is_false_negative]])
    error_centres = np.concatenate(
        [matches.detections.boxes[is_false_positive, :2], matches.ground_truth.boxes[is_false_negative, :2]]
    )
    error_counts = np.bincount(error_images)
    overview_count = min(_MAX_OVERVIEW_COUNT, np.count_nonzero(error_counts))
    overviews = []
    for index in np.argsort(-error_counts, kind="stable")[:overview_count].tolist():
        centres = error_centres[error_images == index]
        centre = centres[np.abs(centres - np.median(centres, axis=0)).sum(axis=1).argmin()]
        pixels = _draw_crop(
            images[index],
            matches,
            image_index=index,
            centre=centre,
            source_size=_OVERVIEW_SIZE,
            output_size=_OVERVIEW_SIZE,
        )
        overviews.append(ExampleImage(pixels, f"{images[index].name}, errors: {error_counts[index]}"))
    return overviews


def create_example_images(images: Sequence[ImageEntry], matches: MatchResult) -> dict[str, list[ExampleImage]]:
    """Returns groups of examples of `matches` by title, from those `images` whose files exist."""
    has_file = np.array([entry.path.is_file() for entry in images])
    is_true_positive = matches.hit & has_file[matches.image]
    is_false_positive = ~matches.hit & has_file[matches.image]
    is_false_negative = matches.false_negative & has_file[matches.ground_truth_image]
    is_reversed = is_true_positive & matches.front_known & (matches.heading_error > 90)

    def draw_example(index: int, box: Float[np.ndarray, " 5"], caption: str) -> ExampleImage:
        source_size = max(3 * float(box[2:4].max()), 48)
        pixels = _draw_crop(
            images[index], matches, image_index=index, centre=box[:2], source_size=source_size, output_size=_CROP_SIZE
        )
        return ExampleImage(pixels, f"{images[index].path.name}, {caption}")

    def draw_detection(row: int) -> ExampleImage:
        return draw_example(matches.image[row], matches.detections.boxes[row], f"score {matches.scores[row]:.2f}")

    def draw_label(row: int) -> ExampleImage:
        box = matches.ground_truth.boxes[row]
        return draw_example(matches.ground_truth_image[row], box, f"{box[2]:.0f} px long")

    top_false_positives = np.flatnonzero(is_false_positive)[:_MAX_CROP_COUNT].tolist()
    groups = {
        "True positives, by descending score": list(map(draw_detection, _select_evenly(is_true_positive))),
        "The false positives with the highest scores": list(map(draw_detection, top_false_positives)),
        "False negatives": list(map(draw_label, _select_evenly(is_false_negative))),
        "True positives with a reversed front": list(map(draw_detection, _select_evenly(is_reversed))),
        "The images with the most errors": _draw_overviews(
            images, matches, is_false_positive=is_false_positive, is_false_negative=is_false_negative
        ),
    }
    return {title: examples for title, examples in groups.items() if examples}
