"""Metrics by vehicle length, class and ground sample distance (GSD)."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ossd_jax.evaluation.matches import MatchResult
from ossd_jax.evaluation.metrics import MAX_DIRECTION_ERROR_DEGREES
from ossd_jax.geometry.boxes import compute_axis_aligned_boxes

LENGTH_EDGES = (4, 6, 10)
"""In metres: small cars, other cars and vans, lorries, and buses and trailers."""
PIXEL_LENGTH_EDGES = (16, 32, 64)
GSD_EDGES = (0.1, 0.16, 0.25)
CONFIDENT_FRONT_SCORE = 0.9


def format_bin_names(edges: Sequence[float], unit: str = "") -> list[str]:
    """Returns a name for each bin of `np.digitize(values, edges)`, with `unit` after the numbers."""
    suffix = f" {unit}" if unit else ""
    inner_names = [f"{low:g} to {high:g}{suffix}" for low, high in itertools.pairwise(edges)]
    return [f"under {edges[0]:g}{suffix}", *inner_names, f"{edges[-1]:g}{suffix} or more"]


def _assign_bins(values: Float[np.ndarray, " n"], edges: Sequence[float]) -> Int[np.ndarray, " n"]:
    """Returns `np.digitize(values, edges)`, with one more bin at the end for NaN."""
    return np.where(np.isnan(values), len(edges) + 1, np.digitize(values.round(6), edges))


def _measure_lengths(
    boxes: Float[np.ndarray, "n 5"], pixel_sizes: Float[np.ndarray, "n 2"], axis_aligned: Bool[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """Returns the longer side of each box, or where `axis_aligned` of its bounding box, scaled by `pixel_sizes`."""
    boxes = np.where(axis_aligned[:, None], compute_axis_aligned_boxes(boxes), boxes)
    direction = np.column_stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])])
    length = boxes[:, 2] * np.linalg.norm(direction * pixel_sizes, axis=1)
    width = boxes[:, 3] * np.linalg.norm(direction[:, ::-1] * pixel_sizes, axis=1)
    return np.asarray(np.maximum(length, width))


def split_by_length(matches: MatchResult, pixel_sizes: Float[np.ndarray, "images 2"]) -> dict[str, MatchResult]:
    """Returns `matches` for each range of vehicle length that has a label, as COCO does for areas.

    A true positive is binned by the length of its label, and a false positive by its own.

    Args:
        matches: The matches of all vehicles.
        pixel_sizes: Metres per pixel along x and y, or NaN. If all are NaN, lengths are in pixels.
    """
    edges = LENGTH_EDGES
    unit = "m"
    if np.isnan(pixel_sizes).all():
        edges = PIXEL_LENGTH_EDGES
        unit = "px"
        pixel_sizes = np.ones_like(pixel_sizes)

    def assign_length_bins(boxes: Float[np.ndarray, "n 5"], images: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return _assign_bins(_measure_lengths(boxes, pixel_sizes[images], matches.axis_aligned[images]), edges)

    label_bins = assign_length_bins(matches.ground_truth.boxes, matches.ground_truth_image)
    detection_bins = assign_length_bins(matches.detections.boxes, matches.image)
    detection_bins[matches.hit] = label_bins[matches.label[matches.hit]]
    bin_names = [*format_bin_names(edges, unit), "unknown GSD"]
    groups = {}
    for index in np.unique(label_bins).tolist():
        is_member = label_bins == index
        group = matches.select_rows(detection_bins == index)
        groups[bin_names[index]] = dataclasses.replace(
            group,
            label=(np.cumsum(is_member) - 1)[group.label].clip(0),
            ground_truth=matches.ground_truth[is_member],
            ground_truth_image=matches.ground_truth_image[is_member],
        )
    return groups


def compute_confusion_matrix(
    matches: MatchResult, *, label_names: Sequence[str], detection_names: Sequence[str]
) -> dict[str, Any]:
    """Counts `matches` by label class (rows, `label_names`) and detected class (columns, `detection_names`).

    `counts` has a last row for false positives and a last column for false negatives.
    """
    rows = np.full(len(matches.hit), len(label_names))
    rows[matches.hit] = matches.ground_truth.classes[matches.label[matches.hit]]
    counts = np.zeros((len(label_names) + 1, len(detection_names) + 1), int)
    np.add.at(counts, (rows, matches.detections.classes), 1)
    counts[:-1, -1] = np.bincount(matches.ground_truth.classes[matches.false_negative], minlength=len(label_names))
    return {"label_classes": list(label_names), "detection_classes": list(detection_names), "counts": counts.tolist()}


def _compute_mean(flags: Bool[np.ndarray, " n"]) -> float | None:
    return float(flags.mean()) if len(flags) else None


def compute_direction_metrics(
    matches: MatchResult, pixel_sizes: Float[np.ndarray, "images 2"], *, class_names: Sequence[str]
) -> list[dict]:
    """Returns direction accuracy over the true positives with a known front: of all, by class, by GSD, and by both.

    A row's `class` or `gsd` is None where it covers all. Groups with no such true positive have no row.

    Args:
        matches: The matches at the operating threshold.
        pixel_sizes: Metres per pixel along x and y, or NaN.
        class_names: The names of the labels' classes.
    """
    known = matches.select_rows(matches.front_known)
    is_correct = known.heading_error <= MAX_DIRECTION_ERROR_DEGREES
    is_confident = known.detections.front_scores >= CONFIDENT_FRONT_SCORE
    classes = known.ground_truth.classes[known.label]
    gsd_bins = _assign_bins(np.sqrt(pixel_sizes.prod(axis=1)), GSD_EDGES)[known.image]
    gsd_names = [*format_bin_names(GSD_EDGES, "m"), "unknown"]

    all_rows = np.ones(len(classes), bool)
    class_groups = {None: all_rows} | {class_names[index]: classes == index for index in np.unique(classes)}
    gsd_groups = {None: all_rows} | {gsd_names[index]: gsd_bins == index for index in np.unique(gsd_bins)}
    rows = []
    for (class_name, in_class), (gsd_name, in_gsd_bin) in itertools.product(class_groups.items(), gsd_groups.items()):
        is_member = in_class & in_gsd_bin
        if is_member.any():
            metrics = {
                "vehicles": int(is_member.sum()),
                "accuracy": _compute_mean(is_correct[is_member]),
                "confident_accuracy": _compute_mean(is_correct[is_member & is_confident]),
                "confident_fraction": _compute_mean(is_confident[is_member]),
            }
            rows.append({"class": class_name, "gsd": gsd_name, **metrics})
    return rows
