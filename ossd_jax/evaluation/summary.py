"""Every metric that is reported for one model. docs/evaluation.md defines them."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Float

from ossd_jax.evaluation import subgroups
from ossd_jax.evaluation.filters import create_class_mask, filter_by_classes
from ossd_jax.evaluation.matches import IouTable, MatchResult, match_detections
from ossd_jax.evaluation.metrics import compute_heading_metrics, compute_precision_recall, score_matches
from ossd_jax.evaluation.orientation import compute_orientation_metrics
from ossd_jax.evaluation.predictions import Predictions
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.records import LabelSet

PAPER_IOU = 0.3


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """The metrics of one model, and the matches behind them."""

    predictions: Predictions
    metrics: dict[str, Any]
    """JSON-serializable values. An undefined metric is None."""
    matches: MatchResult
    paper_matches: MatchResult
    """At `PAPER_IOU`, by descending score."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """Warnings for the user, a line each."""


def _find_best_threshold(matches: MatchResult) -> float:
    """Returns the score with the best F1. With no true positive, that is one which keeps all detections."""
    return score_matches(matches).get("score_at_best_f1", -math.inf)


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _compute_ap(matches: MatchResult, predictions: Predictions) -> float | None:
    """Returns None if the detections that a threshold has cut from `predictions` could change the AP.

    They cannot once every label is matched: any further detection is a false positive at full recall.
    """
    if predictions.cut_at is not None and matches.false_negative.any():
        return None
    return compute_precision_recall(matches).ap


def _average_aps(aps: list[float | None]) -> float | None:
    defined = [ap for ap in aps if ap is not None]
    return float(np.mean(defined)) if aps and len(defined) == len(aps) else None


def _count_outcomes(matches: MatchResult) -> dict[str, Any]:
    true_positive_count = int(matches.hit.sum())
    detection_count = len(matches.hit)
    label_count = len(matches.ground_truth)
    return {
        "hits": true_positive_count,
        "false_alarms": detection_count - true_positive_count,
        "misses": label_count - true_positive_count,
        "precision": _divide_or_none(true_positive_count, detection_count),
        "recall": _divide_or_none(true_positive_count, label_count),
        "f1": _divide_or_none(2 * true_positive_count, detection_count + label_count),
    }


def _compute_paper_metrics(iou_table: IouTable, *, threshold: float) -> dict[str, Any]:
    matches = iou_table.match_by_iou(PAPER_IOU, min_score=threshold)
    known = matches.front_known
    orientation = compute_orientation_metrics(matches.detections.boxes[known, 4], matches.true_angles[known])
    return _count_outcomes(matches) | {"orientation": orientation}


def measure_images(dataset: LabelSet) -> tuple[Float[np.ndarray, "images 2"], Float[np.ndarray, " images"]]:
    """Returns the metres per pixel along x and y, and the square kilometres, of each image of `dataset`.

    An unknown value is NaN.
    """
    pixel_sizes = np.full((len(dataset.images), 2), math.nan)
    pixel_counts = np.full(len(dataset.images), math.nan)
    for index, entry in enumerate(dataset.images):
        if entry.path.is_file():
            raster = read_raster_info(entry)
            pixel_sizes[index] = raster.pixel_size or math.nan
            pixel_counts[index] = raster.width * raster.height
        elif entry.gsd:
            pixel_sizes[index] = entry.gsd
    return pixel_sizes, pixel_counts * pixel_sizes.prod(axis=1) / 1e6


def _compute_operating_point(
    matches: MatchResult, predictions: Predictions, areas: Float[np.ndarray, " images"]
) -> dict[str, Any]:
    """`matches` are those from `run.threshold`, and `areas` the square kilometres of each image."""
    detection_counts = np.bincount(matches.image, minlength=len(areas))
    count_errors = detection_counts - np.bincount(matches.ground_truth_image, minlength=len(areas))
    is_empty = np.array([not len(labels) for labels in predictions.dataset.labels]) & ~np.isnan(areas)
    empty_area = float(areas[is_empty].sum())
    empty_false_positives = int(detection_counts[is_empty].sum())
    return {
        "threshold": predictions.threshold,
        **_count_outcomes(matches),
        **compute_heading_metrics(matches),
        "count_error_mean_absolute": float(np.abs(count_errors).mean()),
        "count_error_mean": float(count_errors.mean()),
        "empty_images": int(is_empty.sum()),
        "empty_km2": empty_area,
        "empty_false_alarms": empty_false_positives,
        "false_alarms_per_km2": _divide_or_none(empty_false_positives, empty_area),
    }


def _compute_class_metrics(
    matches: MatchResult, predictions: Predictions, *, iou: float, axis_aligned: bool
) -> dict[str, Any]:
    best_matches = matches.filter_by_score(_find_best_threshold(matches))
    rows = {}
    for index in np.unique(best_matches.ground_truth.classes).tolist():
        name = predictions.dataset.class_names[index]
        is_member = best_matches.ground_truth.classes == index
        ap = f1 = None
        if create_class_mask(predictions.class_names, [name]).any():
            class_predictions = filter_by_classes(predictions, [name])
            class_matches = match_detections(
                class_predictions.dataset.labels, class_predictions.detections, iou=iou, axis_aligned=axis_aligned
            )
            ap = _compute_ap(class_matches, predictions)
            f1 = score_matches(class_matches)["f1"]
        headings = compute_heading_metrics(best_matches.select_rows(best_matches.hit & is_member[best_matches.label]))
        rows[name] = {
            "vehicles": int(is_member.sum()),
            "ap": ap,
            "f1": f1,
            "recall_as_any_class": float(1 - best_matches.false_negative[is_member].mean()),
            "direction_accuracy": headings.get("direction_accuracy"),
        }
    return rows


def _compute_length_metrics(
    matches: MatchResult, predictions: Predictions, pixel_sizes: Float[np.ndarray, "images 2"]
) -> dict[str, Any]:
    rows = {}
    for name, group in subgroups.split_by_length(matches, pixel_sizes).items():
        outcomes = _count_outcomes(group.filter_by_score(predictions.threshold))
        rows[name] = {"vehicles": len(group.ground_truth), "ap": _compute_ap(group, predictions), **outcomes}
    return rows


def _clear_fronts(predictions: Predictions) -> Predictions:
    """Returns `predictions` with no known front in its labels, so that only axes are scored."""
    labels = [
        dataclasses.replace(image_labels, front_known=np.zeros(len(image_labels), bool))
        for image_labels in predictions.dataset.labels
    ]
    return dataclasses.replace(predictions, dataset=dataclasses.replace(predictions.dataset, labels=labels))


def summarize_predictions(predictions: Predictions, *, iou: float = 0.5, axis_aligned: bool = False) -> Summary:
    """Computes every metric of `predictions`. `iou` and `axis_aligned` are those of `match_detections`."""
    predictions = predictions if predictions.has_fronts else _clear_fronts(predictions)
    dataset = predictions.dataset
    pixel_sizes, areas = measure_images(dataset)
    iou_table = IouTable(dataset.labels, predictions.detections, axis_aligned=axis_aligned)
    matches = iou_table.match_greedily(iou)
    paper_matches = iou_table.match_greedily(PAPER_IOU)
    operating_matches = matches.filter_by_score(predictions.threshold)
    aps = [_compute_ap(iou_table.match_greedily(percent / 100), predictions) for percent in range(50, 100, 5)]
    class_metrics = _compute_class_metrics(matches, predictions, iou=iou, axis_aligned=axis_aligned)
    metrics = {
        "name": predictions.name,
        "images": len(dataset.images),
        "at_threshold": _compute_operating_point(operating_matches, predictions, areas),
        **score_matches(matches),
        "ap": _compute_ap(matches, predictions),
        "ap_30": _compute_ap(paper_matches, predictions),
        "ap_50": aps[0],
        "ap_50_95": _average_aps(aps),
        "class_mean_ap": _average_aps([row["ap"] for row in class_metrics.values()]),
        "cut_at": predictions.cut_at,
        "seconds_per_image": predictions.seconds_per_image,
        "paper": _compute_paper_metrics(iou_table, threshold=_find_best_threshold(paper_matches)),
        "classes": class_metrics,
        "lengths": _compute_length_metrics(matches, predictions, pixel_sizes),
        "confusion": subgroups.compute_confusion_matrix(
            operating_matches, label_names=dataset.class_names, detection_names=predictions.class_names
        ),
        "directions": subgroups.compute_direction_metrics(
            operating_matches, pixel_sizes, class_names=dataset.class_names
        ),
    }
    return Summary(predictions, metrics, matches, paper_matches)
