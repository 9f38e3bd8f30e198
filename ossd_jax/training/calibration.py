"""Calibrates a trained model: its score threshold, its front probabilities and its activation ranges."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Float, UInt8

from ossd_jax.evaluation.matches import MatchResult
from ossd_jax.evaluation.metrics import compute_precision_recall
from ossd_jax.geometry.angles import logit
from ossd_jax.inference.front_calibration import FrontCalibration
from ossd_jax.inference.weights import Weights
from ossd_jax.models.network import Network, Variables

_MIN_TRUE_POSITIVE_COUNT = 10
_MIN_FRONT_COUNT = 100
_POOLED_FRONT_COUNT = 50
_F1_TOLERANCE = 0.003
_ACTIVATION_QUANTILE = 0.95


def select_score_threshold(matches: MatchResult) -> float:
    """Returns the midpoint of the thresholds at which the F1 of `matches` is near its maximum.

    That is less noisy than the maximum itself.
    """
    curve = compute_precision_recall(matches)
    near_optimal = np.flatnonzero(curve.f1 >= curve.f1.max() - _F1_TOLERANCE)
    next_lower = np.append(curve.thresholds[1:], 0.9 * curve.thresholds[-1])
    return round(float(curve.thresholds[near_optimal[0]] + next_lower[near_optimal[-1]]) / 2, 3)


def fit_front_calibration(matches: MatchResult, class_count: int) -> FrontCalibration:
    """Returns the calibration under which the known fronts in `matches` are likeliest, for `class_count` classes.

    Each class also counts `_POOLED_FRONT_COUNT` fronts of all classes, which keeps a rare one from overfitting.
    """
    detections = matches.detections[matches.front_known]
    signs = np.where(matches.heading_error[matches.front_known] < 90, 1, -1)
    grid = np.stack(np.meshgrid(np.geomspace(0.1, 3, 50), np.linspace(0.7, 1.8, 12)), axis=-1).reshape(-1, 2)
    losses = np.zeros((len(grid), class_count))
    for row, (scale, exponent) in zip(losses, grid, strict=True):
        logits = signs * scale * np.abs(logit(detections.front_scores)) ** exponent
        row[:] = np.bincount(detections.classes, np.logaddexp(0, -logits), minlength=class_count)
    losses += losses.sum(axis=1, keepdims=True) * _POOLED_FRONT_COUNT / len(detections)
    return tuple((scale, exponent) for scale, exponent in grid[losses.argmin(axis=0)].round(3).tolist())


def calibrate_scores(weights: Weights, matches: MatchResult) -> Weights:
    """Returns `weights` with the score threshold and front calibration that fit its validation `matches`.

    With too few true positives, `weights` is returned unchanged.
    """
    if matches.hit.sum() < _MIN_TRUE_POSITIVE_COUNT:
        return weights
    threshold = select_score_threshold(matches)
    kept = matches.filter_by_score(threshold)
    if weights.config.heading == "axis_front" and kept.front_known.sum() >= _MIN_FRONT_COUNT:
        front_calibration = fit_front_calibration(kept, class_count=len(weights.config.class_names))
        weights = dataclasses.replace(weights, front_calibration=front_calibration)
    return dataclasses.replace(weights, score_threshold=threshold)


def calibrate_activation_ranges(
    weights: Weights, image_batches: Iterable[UInt8[np.ndarray, "batch height width 3"]]
) -> Weights:
    """Returns `weights` with the activation ranges for int8 quantization, measured on `image_batches`.

    A range is a quantile over the images, so that an outlier does not coarsen the quantization of the others. Only
    the compact backbones have ranges.
    """
    if weights.config.backbone not in ("compact", "closeup"):
        return weights
    network = Network(weights.config)

    @jax.jit
    def measure_ranges(variables: Variables, images: UInt8[np.ndarray, "batch height width 3"]) -> Variables:
        _, collections = network.apply(variables, images, mutable=["peaks"])
        return dict(collections["peaks"])

    def compute_quantile(*maxima: Float[np.ndarray, " batch"]) -> Float[np.ndarray, ""]:
        return np.array(np.quantile(np.concatenate(maxima), _ACTIVATION_QUANTILE), np.float32)

    batch_ranges = [measure_ranges(weights.network_variables, images) for images in image_batches]
    ranges = jax.tree.map(compute_quantile, *batch_ranges)
    return dataclasses.replace(weights, variables={**weights.variables, "peaks": ranges})
