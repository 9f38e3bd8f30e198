"""Precision, recall, AP and heading errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ossd_jax.evaluation.matches import AxisAligned, MatchResult, match_detections
from ossd_jax.records import Detections, Labels

MAX_DIRECTION_ERROR_DEGREES = 22.5
"""The largest heading error, in degrees, that counts as a correct direction."""


class PrecisionRecallCurve(NamedTuple):
    """One point for each distinct score, in descending order. A threshold cannot separate equal scores."""

    thresholds: Float[np.ndarray, " points"]
    precision: Float[np.ndarray, " points"]
    recall: Float[np.ndarray, " points"]

    @property
    def ap(self) -> float:
        """The area under the interpolated curve, in which each precision is the maximum at any higher recall."""
        return float((np.maximum.accumulate(self.precision[::-1])[::-1] * np.diff(self.recall, prepend=0)).sum())

    @property
    def f1(self) -> Float[np.ndarray, " points"]:
        """The F1 at each threshold (Tang et al., Equation 12)."""
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)


def compute_precision_recall(matches: MatchResult) -> PrecisionRecallCurve:
    """Returns the precision and recall of `matches` at each score threshold."""
    last_rows = np.flatnonzero(np.diff(matches.scores, append=-np.inf) < 0)
    true_positives = matches.hit.cumsum()[last_rows]
    return PrecisionRecallCurve(
        matches.scores[last_rows], true_positives / (last_rows + 1), true_positives / max(len(matches.ground_truth), 1)
    )


def compute_heading_metrics(matches: MatchResult) -> dict[str, float]:
    """Returns the angle metrics of `matches`, in degrees. One that no true positive defines is omitted."""
    axis_errors = matches.heading_error[matches.axis_known]
    heading_errors = matches.heading_error[matches.front_known]
    metrics = {}
    if len(axis_errors):
        metrics["axis_error_median"] = float(np.median(np.minimum(axis_errors, 180 - axis_errors)))
    if len(heading_errors):
        metrics["direction_accuracy"] = float((heading_errors <= MAX_DIRECTION_ERROR_DEGREES).mean())
        metrics["heading_rmse"] = float(np.sqrt((heading_errors**2).mean()))
    return metrics


def score_matches(matches: MatchResult) -> dict[str, float]:
    """Returns the AP of `matches`, and the other metrics at the threshold with the best F1.

    With no true positive there are only `vehicles`, `ap` and `f1`.
    """
    if not matches.hit.any():
        return {"vehicles": len(matches.ground_truth), "ap": 0.0, "f1": 0.0}
    curve = compute_precision_recall(matches)
    best_index = int(curve.f1.argmax())
    return {
        "vehicles": len(matches.ground_truth),
        "ap": curve.ap,
        "f1": float(curve.f1[best_index]),
        "precision": float(curve.precision[best_index]),
        "recall": float(curve.recall[best_index]),
        "score_at_best_f1": float(curve.thresholds[best_index]),
        **compute_heading_metrics(matches.filter_by_score(curve.thresholds[best_index])),
    }


def score(
    labels: Sequence[Labels], found: Sequence[Detections], *, iou: float = 0.5, axis_aligned: AxisAligned = False
) -> dict[str, float]:
    """Returns `score_matches` of `match_detections(labels, found, iou=iou, axis_aligned=axis_aligned)`."""
    return score_matches(match_detections(labels, found, iou=iou, axis_aligned=axis_aligned))
