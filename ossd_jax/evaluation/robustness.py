"""Metrics of a model under rotation, GSD error, reduced brightness and blur."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from tqdm import tqdm

from ossd_jax.evaluation.filters import filter_by_classes
from ossd_jax.evaluation.metrics import score
from ossd_jax.evaluation.predictions import Predictions
from ossd_jax.formats.rasters.images import read_image
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.radiometry import convert_to_rgb
from ossd_jax.imaging.warping import warp_image
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.records import Detections, Labels, LabelSet


class Sample(NamedTuple):
    """The input of the model, with its labels."""

    image: UInt8[np.ndarray, "height width 3"]
    labels: Labels
    gsd: float | None


def _warp_sample(sample: Sample, linear: Float[np.ndarray, "2 2"]) -> Sample:
    """Applies the matrix `linear` to `sample`, on a canvas that contains all of the warped image."""
    height, width = sample.image.shape[:2]
    corners = np.array([(0, 0), (width, 0), (0, height), (width, height)]) @ linear.T
    matrix = np.column_stack([linear, -corners.min(axis=0)])
    output_width, output_height = np.ceil(np.ptp(corners, axis=0)).astype(int)
    image = warp_image(sample.image, matrix, int(max(output_width, output_height)))[:output_height, :output_width]
    return Sample(image, sample.labels.replace_boxes(transform_boxes(sample.labels.boxes, matrix)), sample.gsd)


def rotate_sample(sample: Sample, degrees: float, *, flip: bool = False) -> Sample:
    """Flips `sample` left to right if `flip`, then rotates it clockwise by `degrees`: losslessly for right angles."""
    cos, sin = (round(function(math.radians(degrees)), 12) for function in (math.cos, math.sin))
    return _warp_sample(sample, np.array([[cos, -sin], [sin, cos]]) * [-1 if flip else 1, 1])


def perturb_gsd(sample: Sample, factor: float) -> Sample:
    """Multiplies the gsd of `sample` by `factor`, and leaves its pixels unchanged."""
    return sample._replace(gsd=sample.gsd and sample.gsd * factor)


def scale_brightness(sample: Sample, gain: float) -> Sample:
    """Multiplies the pixel values of `sample` by `gain`."""
    return sample._replace(image=np.asarray(cv2.convertScaleAbs(sample.image, alpha=gain)))


def blur_sample(sample: Sample, sigma: float) -> Sample:
    """Applies a Gaussian blur of `sigma` pixels to `sample`."""
    return sample._replace(image=np.asarray(cv2.GaussianBlur(sample.image, (0, 0), sigma))) if sigma else sample


class Sweep(NamedTuple):
    """A perturbation, and the values of its parameter at which the model is scored."""

    caption: str
    perturb: Callable[[Sample, float], Sample]
    values: tuple[float, ...]
    is_photometric: bool = False
    """Whether it changes pixel values, and so precedes tone normalization as a change in the file would."""


SWEEPS = {
    "turn": Sweep("rotation, degrees", rotate_sample, tuple(range(0, 360, 30))),
    "mirror": Sweep("rotation after a flip, degrees", functools.partial(rotate_sample, flip=True), (0, 90, 180, 270)),
    "gsd": Sweep("assumed gsd / true gsd", perturb_gsd, (0.5, 0.63, 0.8, 1, 1.25, 1.6, 2)),
    "brightness": Sweep("brightness", scale_brightness, (0.125, 0.25, 0.5, 1), is_photometric=True),
    "blur": Sweep("blur sigma, pixels", blur_sample, (0, 0.5, 1, 2, 3), is_photometric=True),
}


def _resample_to_square_pixels(sample: Sample, pixel_size: tuple[float, float] | None) -> Sample:
    """Makes the pixels of `sample` square on the ground, without which a rotation would shear the vehicles."""
    if pixel_size is None:
        return sample
    stretch = np.array(pixel_size) / min(pixel_size)
    if stretch.max() > 1.01:
        sample = _warp_sample(sample, np.diag(stretch))
    return sample._replace(gsd=min(pixel_size))


def _normalize_sample(sample: Sample) -> Sample:
    """Applies to `sample` the tone normalization that detection applies by default."""
    image, _ = convert_to_rgb(sample.image)
    return sample._replace(image=image)


def evaluate_robustness(
    detector: Detector,
    dataset: LabelSet,
    *,
    min_score: float,
    iou: float = 0.5,
    tta: bool = False,
    axis_aligned: bool = False,
    classes: Sequence[str] = (),
) -> dict[str, Any]:
    """Scores `detector` on `dataset` at each value of each of `SWEEPS`.

    The `gsd` sweep covers the images whose gsd is known, and none for a model that takes no gsd.

    Args:
        detector: The model to run.
        dataset: The images and their labels.
        min_score: The lowest score to keep.
        iou: The minimum IoU of a true positive.
        tta: Whether to apply test-time augmentation.
        axis_aligned: Whether the labels are axis-aligned. If so, only rotations by multiples of 90 degrees are run,
            since no other keeps them the extents of the vehicles.
        classes: The classes to score, as in `filter_by_classes`. By default all.

    Returns:
        `sweeps`, the metrics at each value, and `symmetry_ap_range`, the range of AP over the eight lossless rotations
            and flips.
    """
    results: dict[str, dict[float, list[tuple[Labels, Detections]]]] = {name: {} for name in SWEEPS}
    pairs = zip(dataset.images, dataset.labels, strict=True)
    progress_bar = tqdm(
        pairs, "robustness", total=len(dataset.images), leave=False, unit="image", delay=1, disable=None
    )
    for entry, labels in progress_bar:
        pixel_size = read_raster_info(entry).pixel_size
        raw = _resample_to_square_pixels(Sample(read_image(entry.path, normalize=False), labels, None), pixel_size)
        # Rotations start from the normalized image, since their grey padding would bias the tone estimate.
        normalized = _resample_to_square_pixels(Sample(read_image(entry.path), labels, None), pixel_size)
        for name, sweep in SWEEPS.items():
            if name == "gsd" and not (detector.config.gsd and normalized.gsd):
                continue
            for value in sweep.values:
                if axis_aligned and name == "turn" and value % 90:
                    continue
                if sweep.is_photometric:
                    sample = _normalize_sample(sweep.perturb(raw, value))
                else:
                    sample = sweep.perturb(normalized, value)
                detections = detector.detect_without_validation(sample.image, sample.gsd, min_score, tta=tta)
                results[name].setdefault(value, []).append((sample.labels, detections))

    def score_samples(samples: list[tuple[Labels, Detections]]) -> dict[str, float]:
        sample_labels, detections = zip(*samples, strict=True)
        predictions = Predictions(
            "", dataclasses.replace(dataset, labels=sample_labels), detections, detector.class_names, min_score
        )
        if classes:
            predictions = filter_by_classes(predictions, classes, iou=iou, axis_aligned=axis_aligned)
        return score(predictions.dataset.labels, predictions.detections, iou=iou, axis_aligned=axis_aligned)

    sweeps = {
        name: [
            {"value": value, "images": len(samples), **score_samples(samples)} for value, samples in by_value.items()
        ]
        for name, by_value in results.items()
    }
    symmetry_aps = [row["ap"] for row in sweeps["turn"] + sweeps["mirror"] if row["value"] % 90 == 0]
    return {"symmetry_ap_range": max(symmetry_aps) - min(symmetry_aps), "sweeps": sweeps}
