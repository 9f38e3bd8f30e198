"""Vehicle detection on images in memory."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.geometry.nms import compute_nms_indices
from ossd_jax.imaging.nodata import is_in_nodata
from ossd_jax.imaging.radiometry import Normalization, convert_to_rgb
from ossd_jax.imaging.tiling import Span, compute_tile_spans
from ossd_jax.imaging.warping import FILL_VALUE, resample_image
from ossd_jax.inference.candidates import TileBounds, TileDecoder, decode_candidates
from ossd_jax.inference.engines.base import Engine
from ossd_jax.inference.engines.factory import create_engine
from ossd_jax.inference.fixed_size import detect_in_blocks
from ossd_jax.inference.front_calibration import calibrate_front_scores
from ossd_jax.inference.gsd_estimation import estimate_gsd, warn_undecided_gsd
from ossd_jax.inference.host_decoding import detect_tiles_on_host
from ossd_jax.inference.second_stage.factory import create_second_stage
from ossd_jax.inference.tta import ALL_TRANSFORMS
from ossd_jax.inference.weights import Weights, load_weights
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Real, UInt8


COARSEST_GSD = 0.45
MAX_DOWNSAMPLE_FACTOR = 400


def apply_nms(detections: Detections, threshold: float) -> Detections:
    """Applies class-agnostic NMS to `detections` at the IoU `threshold`, and sorts them by descending score."""
    return detections[compute_nms_indices(detections.boxes, detections.scores, threshold)]


def check_gsd(gsd: float, model_gsd: float) -> None:
    """Raises `InputError` if `gsd` is out of range. A model with a coarse `model_gsd` accepts coarser images."""
    if not (math.isfinite(gsd) and gsd > 0):
        raise InputError(f"gsd must be above 0, in metres per pixel, got {gsd:g}")
    if gsd < model_gsd / MAX_DOWNSAMPLE_FACTOR:
        raise InputError(f"gsd={gsd:.3g} m per pixel is too fine for an aerial image; is it in degrees?")
    max_gsd = max(COARSEST_GSD, 1.5 * model_gsd)
    if gsd > max_gsd:
        raise InputError(
            f"at {gsd:.3g} m per pixel a car is only {1.8 / gsd:.2g} pixels wide, too few to detect it; "
            f"the limit is {max_gsd:g} m"
        )


def _parse_pixel_size(gsd: float | tuple[float, float], model_gsd: float | None) -> tuple[float, float]:
    """Returns `gsd` along x and y, validated for a model with `model_gsd`."""
    try:
        x_gsd, y_gsd = np.broadcast_to(np.asarray(gsd, float), 2).tolist()
    except (TypeError, ValueError):
        raise InputError(f"gsd must be a number or a pair for x and y, in metres per pixel, got {gsd!r}") from None
    if model_gsd:
        check_gsd(x_gsd, model_gsd)
        check_gsd(y_gsd, model_gsd)
    return x_gsd, y_gsd


def _extract_tile(
    image: UInt8[np.ndarray, "height width 3"], top: int, left: int, shape: tuple[int, int]
) -> UInt8[np.ndarray, "tile_height tile_width 3"]:
    tile = image[top : top + shape[0], left : left + shape[1]]
    if tile.shape[:2] == shape:
        return tile
    bottom_padding = shape[0] - tile.shape[0]
    right_padding = shape[1] - tile.shape[1]
    fill = (FILL_VALUE,) * 3
    return np.asarray(cv2.copyMakeBorder(tile, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT, value=fill))


def _compute_tile_bounds(row: Span, column: Span, height: int, width: int) -> TileBounds:
    corners = [(column.core_start, row.core_start), (column.core_stop, row.core_stop), (0, 0), (width, height)]
    return TileBounds(*(np.array(corners, float) - (column.start, row.start)))


def _select_tile_decoding(engine: Engine) -> Callable[..., Iterator[Detections]]:
    """Returns the function from tiles to detections. On a CPU, NumPy saves the compilation of the device path."""
    if getattr(engine, "platform", "cpu") == "cpu":
        return detect_tiles_on_host
    from ossd_jax.inference.device_decoding import detect_tiles_on_device

    return detect_tiles_on_device


class Detector:
    """A vehicle detector for images of any size: `Detector.load()(rgb, gsd=0.2)`."""

    def __init__(self, weights: Weights, engine: str | None = None) -> None:
        self.weights = weights
        self.config = weights.config
        self.class_names = weights.config.class_names
        self.score_threshold = weights.score_threshold
        self.engine = create_engine(weights, engine)
        self.cascade = (weights.refiner or weights).cascade
        self._second_stage = create_second_stage(weights, self.engine.name)

    @classmethod
    def load(cls, name_or_path: str | Path = "fast", engine: str | None = None) -> Self:
        """Loads a model.

        Args:
            name_or_path: A bundled model, a weights file or a training workdir.
            engine: `jax` or `openvino`. None selects the faster one.
        """
        return cls(load_weights(name_or_path), engine)

    def __call__(
        self,
        image: Real[np.ndarray, "height width 3"],
        gsd: float | tuple[float, float] | None = None,
        *,
        min_score: float | None = None,
        tta: bool = False,
        normalize: Normalization = True,
    ) -> Detections:
        """Returns the vehicles in `image`, in its pixel coordinates, by descending score.

        Args:
            image: RGB [height, width, 3] of any integer or floating-point dtype. Masked and NaN pixels are nodata.
            gsd: Metres per pixel, or a pair for x and y. None estimates it from the image.
            min_score: The lowest score to keep. None selects the model's threshold.
            tta: Whether to average over eight rotations and flips.
            normalize: Whether to correct dark and low-range imagery. Deeper data is always stretched to 8 bits.
        """
        min_score = self.score_threshold if min_score is None else min_score
        if not 0 <= min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1, got {min_score:g}")
        pixel_size = None if gsd is None else _parse_pixel_size(gsd, self.config.gsd)
        rgb, valid = convert_to_rgb(image, normalize=normalize)
        if not rgb.size:
            return Detections.empty()
        detections = self.detect_without_validation(rgb, pixel_size, min_score, tta=tta)
        if valid is None:
            return detections
        scale_factor = min(pixel_size) / self.config.gsd if pixel_size and self.config.gsd else 1
        return detections[~is_in_nodata(detections.boxes[:, :2], valid, scale_factor)]

    def detect_without_validation(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        gsd: float | tuple[float, float] | None,
        min_score: float,
        *,
        tta: bool = False,
    ) -> Detections:
        """Detects like `__call__` in a uint8 `image`, with no normalization and no limit on `gsd` or `min_score`.

        Training and evaluation images may be coarser than `check_gsd` allows.
        """
        detections = self._run_stages(image, gsd, min_score, tta=tta)
        front_scores = calibrate_front_scores(
            detections.front_scores, detections.classes, self.weights.front_calibration
        )
        return dataclasses.replace(detections, front_scores=front_scores)

    def _run_stages(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        gsd: float | tuple[float, float] | None,
        min_score: float,
        *,
        tta: bool,
    ) -> Detections:
        if self.config.gsd is None:
            if tta:
                raise InputError("tta requires a model with a gsd, got one with a fixed input size")
            return self._detect_fixed_size(image, min_score)
        if gsd is None:
            gsd = estimate_gsd(self, image)
        if gsd is None:
            warn_undecided_gsd("image", stacklevel=4)
            return Detections.empty()
        scale_factors = tuple((np.broadcast_to(gsd, 2) / self.config.gsd).tolist())
        if not self._second_stage:
            return self.run_first_stage(image, scale_factors, min_score, tta=tta)

        resampled, to_image = resample_image(image, scale_factors)
        transforms = ALL_TRANSFORMS if tta else self.cascade.first_stage_transforms
        proposals = self._detect_tiled(resampled, self.cascade.get_min_proposal_score(min_score), transforms)
        detections = self._second_stage(image, to_image.diagonal(), proposals, tta=tta)
        detections.boxes[:, :2] = detections.boxes[:, :2].clip(0, resampled.shape[1::-1])
        detections = apply_nms(detections[detections.scores >= min_score], self.config.nms_threshold)
        return detections.replace_boxes(transform_boxes(detections.boxes, to_image))

    def run_first_stage(
        self,
        image: UInt8[np.ndarray, "height width 3"],
        scale_factors: tuple[float, float],
        min_score: float,
        *,
        tta: bool = False,
    ) -> Detections:
        """Returns the first stage's detections, in the pixels of `image`.

        Args:
            image: The input image.
            scale_factors: The factors along x and y that resize `image` to the model's gsd.
            min_score: The lowest score to keep.
            tta: Whether to average over eight rotations and flips.
        """
        resampled, to_image = resample_image(image, scale_factors)
        detections = self._detect_tiled(resampled, min_score, ALL_TRANSFORMS if tta else ())
        return detections.replace_boxes(transform_boxes(detections.boxes, to_image))

    def _detect_tiled(
        self, image: UInt8[np.ndarray, "height width 3"], min_score: float, transforms: Sequence[int]
    ) -> Detections:
        config = self.config
        height, width = image.shape[:2]
        shape = self.engine.choose_tile_shape(height, width)
        spans = list(itertools.product(compute_tile_spans(height, shape[0]), compute_tile_spans(width, shape[1])))
        tiles = (_extract_tile(image, row.start, column.start, shape) for row, column in spans)
        bounds = [_compute_tile_bounds(row, column, height, width) for row, column in spans]
        decoder = TileDecoder(config, shape, tuple(transforms) or (0,))
        tile_detections = _select_tile_decoding(self.engine)(self.engine, decoder, tiles, bounds, min_score)
        parts = []
        for (row, column), detections in zip(spans, tile_detections, strict=True):
            origin = (column.start, row.start)
            detections.boxes[:, :2] = (detections.boxes[:, :2] + origin).clip(0, (width, height))
            parts.append(detections)
        return parts[0] if len(parts) == 1 else apply_nms(Detections.concatenate(parts), config.nms_threshold)

    def _detect_fixed_size(self, image: UInt8[np.ndarray, "height width 3"], min_score: float) -> Detections:
        def detect_batch(blocks: UInt8[np.ndarray, "batch size size 3"]) -> list[Detections]:
            shape = blocks.shape[1:3]
            return [
                decode_candidates(outputs, shape, self.config, min_score).detections for outputs in self.engine(blocks)
            ]

        detections = apply_nms(detect_in_blocks(image, self.weights, detect_batch), self.config.nms_threshold)
        return self._second_stage(image, np.ones(2), detections, tta=False) if self._second_stage else detections
