"""False negatives, false positives and reversed fronts, grouped by attributes of the box and its image."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8

from ossd_jax.evaluation.box_pairs import find_nearby_pairs
from ossd_jax.evaluation.matches import MatchResult
from ossd_jax.evaluation.subgroups import LENGTH_EDGES, format_bin_names
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.reports.report_table import ReportTable

_BIN_EDGES = {
    "length, m": LENGTH_EDGES,
    "brightness": (60, 110, 170),
    "close neighbours": (1, 2),
    "gsd, m": (0.15, 0.25),
}


def _measure_brightness(
    image: UInt8[np.ndarray, "height width 3"], boxes: Float[np.ndarray, "n 5"]
) -> Float[np.ndarray, " n"]:
    """Returns the mean level of `image` at the centre of each box and halfway to its four corners."""
    points = np.concatenate([boxes[:, None, :2], (box_corners(boxes) + boxes[:, None, :2]) / 2], axis=1)
    x, y = np.moveaxis(points.clip(0, np.array(image.shape[1::-1]) - 1).astype(int), -1, 0)
    return np.asarray(image[y, x].mean(axis=(1, 2)))


def create_error_table(
    matches: MatchResult,
    images: Iterable[UInt8[np.ndarray, "height width 3"]],
    gsds: Float[np.ndarray, " images"],
    class_names: Sequence[str],
) -> ReportTable:
    """Returns the error counts of `matches` by class, length, brightness, neighbour count and GSD.

    A false positive is grouped by the detected box. A close neighbour is a label whose enclosing circle intersects
    that of the box.

    Args:
        matches: The matches at the operating threshold.
        images: The pixels of each image.
        gsds: The metres per pixel of each image.
        class_names: The names of the classes, which labels and detections have in common.
    """
    ground_truth = matches.ground_truth
    false_positives = matches.select_rows(~matches.hit)
    boxes = np.concatenate([ground_truth.boxes, false_positives.detections.boxes])
    classes = np.concatenate([ground_truth.classes, false_positives.detections.classes])
    image_indices = np.concatenate([matches.ground_truth_image, false_positives.image])
    is_label = np.arange(len(boxes)) < len(ground_truth)

    order = np.argsort(image_indices, kind="stable")
    rows_by_image = np.split(order, np.searchsorted(image_indices[order], np.arange(1, len(gsds))))
    brightness = np.zeros(len(boxes))
    for image, image_rows in zip(images, rows_by_image, strict=True):
        brightness[image_rows] = _measure_brightness(image, boxes[image_rows])
    pair_rows, _ = find_nearby_pairs(boxes, image_indices, ground_truth.boxes, matches.ground_truth_image)
    neighbour_counts = np.bincount(pair_rows, minlength=len(boxes)) - is_label
    attributes = [boxes[:, 2] * gsds[image_indices], brightness, neighbour_counts, gsds[image_indices]]

    groupings: dict[str, tuple[Sequence[str], Int[np.ndarray, " n"]]] = {"class": (class_names, classes)}
    for (attribute, edges), values in zip(_BIN_EDGES.items(), attributes, strict=True):
        groupings[attribute] = format_bin_names(edges), np.digitize(values, edges)
    columns = {
        "vehicles": np.flatnonzero(is_label),
        "false negatives": np.flatnonzero(matches.false_negative),
        "false positives": np.flatnonzero(~is_label),
        "known fronts": matches.label[matches.front_known],
        "reversed": matches.label[matches.front_known & (matches.heading_error > 90)],
    }
    rows = [
        [f"{attribute}: {bin_name}", *(f"{(bins[members] == index).sum():,}" for members in columns.values())]
        for attribute, (bin_names, bins) in groupings.items()
        for index, bin_name in enumerate(bin_names)
    ]
    return ReportTable(["group", *columns], rows, title="Errors")
