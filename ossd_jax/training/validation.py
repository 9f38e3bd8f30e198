"""Runs a detector on the validation split."""

from collections.abc import Sequence

from ossd_jax.evaluation.matches import MatchResult, match_detections
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.weights import Weights
from ossd_jax.training.examples import ExampleRef

_MIN_SCORE = 0.05


def match_validation_set(weights: Weights, records: Sequence[ExampleRef]) -> MatchResult:
    """Matches the detections of `weights` against the labels of `records`, by extent where those are axis-aligned."""
    detector = Detector(weights, engine="jax")
    detections = [detector.detect_without_validation(record.load().image, record.gsd, _MIN_SCORE) for record in records]
    axis_aligned = [record.label_kind == "axis_aligned" for record in records]
    return match_detections([record.labels for record in records], detections, axis_aligned=axis_aligned)
