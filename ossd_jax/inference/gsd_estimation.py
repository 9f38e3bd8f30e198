"""Estimates an image's ground sample distance (gsd) from the vehicles in it.

The first stage proposes vehicles at several trial gsds, from fine to coarse. A proposal implies the gsd at which it
has its class's median width. The full detector then rescores it at that gsd, and it votes for that gsd with a weight
that grows with its margin over the score threshold. An estimate exists only if one gsd wins the vote decisively.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

from ossd_jax.errors import UndecidedGsdWarning
from ossd_jax.geometry.angles import logit
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.geometry.nms import compute_nms_indices
from ossd_jax.imaging.warping import FILL_VALUE, resample_image
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8


CAR_WIDTH = 2.0
"""Metres, as labels draw it."""
_FINEST_TRIAL_GSD = 0.007
_MIN_IMAGE_METRES = 8.0
"""A trial at which the image spans less than this could not show a whole car with its context."""
_MAX_ESTIMATED_GSD = 0.36
"""Below the limit for a known gsd, since blur widens the boxes in coarser imagery and biases its estimate down."""
_CROP_SIZE = 768
"""In pixels at the model's gsd."""
_MAX_CROPS_PER_TRIAL = 16
_MAX_PROPOSALS_PER_CROP = 8
_PROPOSAL_THRESHOLD_RATIO = 0.6
_CONTEXT_WIDTHS = 6
"""The size of the crop in which a proposal is rescored, in widths of the widest class."""
_WIDE_CLASS_WEIGHT = 0.25
"""A magnified car resembles a lorry, so only the narrowest class votes with full weight."""
_LOG_GSD_BANDWIDTH = 0.2
_LOG_GSD_STEP = 0.02
_MIN_RIVAL_RATIO = 2.0
_MIN_VOTE_MARGIN = 2.5
"""The winning gsd's lead over its best rival that is decisive on up to one hectare."""
_EARLY_STOP_CONFIDENCE = 2.0
_MAX_TRIAL_MISMATCH = 1.1
"""A trial finer than the true gsd takes lorries for cars, so a vote for a coarser gsd needs the next trial."""


class SupportsDetection(Protocol):
    """The part of `Detector` that gsd estimation uses."""

    weights: Weights
    config: ModelConfig
    class_names: tuple[str, ...]
    score_threshold: float

    def detect_without_validation(
        self, image: UInt8[np.ndarray, "height width 3"], gsd: float | None, min_score: float
    ) -> Detections: ...

    def run_first_stage(
        self, image: UInt8[np.ndarray, "height width 3"], scale_factors: tuple[float, float], min_score: float, /
    ) -> Detections: ...


class GsdVote(NamedTuple):
    """The winner of a vote."""

    gsd: float
    confidence: float
    """The winner's margin as a multiple of the decisive margin."""

    @property
    def is_decisive(self) -> bool:
        """Whether `gsd` may be used."""
        return self.confidence >= 1


@dataclasses.dataclass(frozen=True)
class GsdEvidence:
    """One vote per vehicle in `pixel_count` searched pixels: `log_gsds` with `weights`."""

    pixel_count: float
    log_gsds: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]

    @classmethod
    def concatenate(cls, parts: Sequence[GsdEvidence]) -> Self:
        """Pools `parts`, the evidence of one or more regions that have the same gsd."""
        log_gsds = np.concatenate([part.log_gsds for part in parts])
        weights = np.concatenate([part.weights for part in parts])
        return cls(sum(part.pixel_count for part in parts), log_gsds, weights)

    def to_array(self) -> Float[np.ndarray, " values"]:
        """Serializes the evidence as a task result."""
        return np.concatenate([[self.pixel_count], self.log_gsds, self.weights]).astype(float)

    @classmethod
    def from_array(cls, values: Float[np.ndarray, " values"]) -> Self:
        """Deserializes `values`, a result of `to_array`."""
        log_gsds, weights = values[1:].reshape(2, -1)
        return cls(float(values[0]), log_gsds, weights)

    def count_votes(self) -> GsdVote:
        """Returns the mode of the votes. With no votes, its gsd is NaN and its confidence 0."""
        if not len(self.weights):
            return GsdVote(math.nan, 0.0)
        bins, bin_indices = np.unique(np.round(self.log_gsds / _LOG_GSD_STEP), return_inverse=True)
        grid = np.arange(bins[0], bins[-1] + 1) * _LOG_GSD_STEP
        kernel = np.exp(-0.5 * ((grid[:, None] - bins * _LOG_GSD_STEP) / _LOG_GSD_BANDWIDTH) ** 2)
        density = kernel @ np.bincount(bin_indices, self.weights)
        mode = grid[density.argmax()]
        rival_density = density[np.abs(grid - mode) > math.log(_MIN_RIVAL_RATIO)].max(initial=0)
        gsd = math.exp(mode)
        # False positives accumulate with the ground area, so a larger area needs a larger margin.
        hectares = self.pixel_count * gsd**2 / 10_000
        decisive_margin = _MIN_VOTE_MARGIN * math.sqrt(max(hectares, 1))
        return GsdVote(gsd, float(density.max() - rival_density) / decisive_margin)


def compute_gsd_ratio(first: float, second: float) -> float:
    """Returns the larger of the gsds `first` and `second` divided by the smaller."""
    return max(first, second) / min(first, second)


def get_max_estimated_gsd(model_gsd: float) -> float:
    """Returns the coarsest estimate that is used with a model whose gsd is `model_gsd`."""
    return max(_MAX_ESTIMATED_GSD, 1.5 * model_gsd)


def _get_class_widths(detector: SupportsDetection) -> Float[np.ndarray, " classes"]:
    return np.array(detector.weights.typical_widths or [CAR_WIDTH] * len(detector.class_names))


def _compute_implied_gsds(detector: SupportsDetection, detections: Detections) -> Float[np.ndarray, " n"]:
    return np.asarray(_get_class_widths(detector)[detections.classes] / detections.boxes[:, 2:4].min(axis=1))


def _list_trial_gsds(model_gsd: float, image_size: int) -> list[float]:
    """Returns ascending gsds an octave apart, which puts every usable gsd within a factor of 1.41 of one."""
    finest_gsd = max(_FINEST_TRIAL_GSD, _MIN_IMAGE_METRES / image_size)
    gsds = [get_max_estimated_gsd(model_gsd) / math.sqrt(2)]
    while gsds[0] / 2 >= finest_gsd:
        gsds.insert(0, gsds[0] / 2)
    return gsds


def _sample_crops(
    image: UInt8[np.ndarray, "height width 3"], max_size: float
) -> Iterator[tuple[UInt8[np.ndarray, "crop_height crop_width 3"], tuple[int, int]]]:
    """Yields disjoint crops of at most `max_size` pixels, each with its (left, top), in a fixed random order."""
    row_edges, column_edges = (
        np.linspace(0, length, math.ceil(length / max_size) + 1).astype(int).tolist() for length in image.shape[:2]
    )
    cells = list(itertools.product(itertools.pairwise(row_edges), itertools.pairwise(column_edges)))
    for index in np.random.default_rng(0).permutation(len(cells))[:_MAX_CROPS_PER_TRIAL]:
        (top, bottom), (left, right) = cells[index]
        yield image[top:bottom, left:right], (left, top)


def _paste_context(
    image: UInt8[np.ndarray, "height width 3"],
    centre: Float[np.ndarray, 2],
    scale_factor: float,
    cell: UInt8[np.ndarray, "size size 3"],
) -> Float[np.ndarray, "2 3"]:
    """Fills `cell` with the surroundings of `centre`, scaled by `scale_factor`. Returns its transform to `image`."""
    cell_size = len(cell)
    radius = cell_size / 2 / scale_factor
    left, top = np.maximum(centre - radius, 0).astype(int)
    right, bottom = np.ceil(centre + radius).astype(int)
    context, to_image = resample_image(image[top:bottom, left:right], (scale_factor, scale_factor))
    x, y = np.clip(np.round(cell_size / 2 - (centre - (left, top)) * scale_factor), 0, None).astype(int)
    context = context[: cell_size - y, : cell_size - x]
    cell[y : y + context.shape[0], x : x + context.shape[1]] = context
    to_image[:, 2] = (left, top) - to_image.diagonal() * (x, y)
    return to_image


def _rescore_proposals(
    detector: SupportsDetection,
    image: UInt8[np.ndarray, "height width 3"],
    centres: Float[np.ndarray, "n 2"],
    gsds: Float[np.ndarray, " n"],
) -> Detections:
    """Runs the full detector around each of `centres` at the corresponding one of `gsds`, in one mosaic.

    Returns:
        The proposals that reach the score threshold, in the pixels of `image`.
    """
    model_gsd = detector.config.gsd
    assert model_gsd
    class_widths = _get_class_widths(detector) / model_gsd
    cell_size = math.ceil(_CONTEXT_WIDTHS * class_widths.max())
    cells = np.full((len(centres), cell_size, cell_size, 3), FILL_VALUE, np.uint8)
    transforms = [
        _paste_context(image, centre, gsd / model_gsd, cell)
        for centre, gsd, cell in zip(centres, gsds, cells, strict=True)
    ]
    # A false positive is less likely than a vehicle to persist in the flipped image.
    mosaic = np.ascontiguousarray(cells[:, :, ::-1]).reshape(-1, cell_size, 3)
    detections = detector.detect_without_validation(mosaic, model_gsd, detector.score_threshold)
    rescored = [Detections.empty()]
    for index, to_image in enumerate(transforms):
        to_cell = np.array([[-1.0, 0, cell_size], [0, 1, -index * cell_size]])
        boxes = transform_boxes(detections.boxes, to_cell)
        is_central = np.linalg.norm(boxes[:, :2] - cell_size / 2, axis=1) < class_widths.min() / 2
        rescored.append(detections.replace_boxes(transform_boxes(boxes, to_image))[is_central])
    return Detections.concatenate(rescored)


def _build_evidence(detector: SupportsDetection, vehicles: Detections, pixel_counts: dict[float, int]) -> GsdEvidence:
    """`pixel_counts` maps each trial gsd to the pixels searched at it. The trial nearest to the mode is reported."""
    class_widths = _get_class_widths(detector)
    margins = logit(vehicles.scores) - logit(np.array(detector.score_threshold))
    class_weights = np.where(class_widths == class_widths.min(), 1, _WIDE_CLASS_WEIGHT)
    log_gsds = np.log(_compute_implied_gsds(detector, vehicles))
    weights = margins**2 * class_weights[vehicles.classes]
    evidence = GsdEvidence(max(pixel_counts.values(), default=0), log_gsds, weights)
    if not len(vehicles):
        return evidence
    mode = evidence.count_votes().gsd
    nearest_trial = min(pixel_counts, key=lambda trial_gsd: compute_gsd_ratio(trial_gsd, mode))
    return dataclasses.replace(evidence, pixel_count=pixel_counts[nearest_trial])


def collect_gsd_evidence(detector: SupportsDetection, image: UInt8[np.ndarray, "height width 3"]) -> GsdEvidence:
    """Searches `image`, uint8 RGB, at ever coarser trial gsds, and stops as soon as the vote is clear.

    Args:
        detector: A detector with a model gsd, not a fixed input size.
        image: The image to search.
    """
    model_gsd = detector.config.gsd
    assert model_gsd
    pixel_counts: dict[float, int] = collections.defaultdict(int)
    vehicles = Detections.empty()
    for trial_gsd in _list_trial_gsds(model_gsd, max(image.shape[:2])):
        scale_factor = trial_gsd / model_gsd
        for crop, origin in _sample_crops(image, _CROP_SIZE / scale_factor):
            pixel_counts[trial_gsd] += crop.shape[0] * crop.shape[1]
            proposals = detector.run_first_stage(
                crop, (scale_factor, scale_factor), _PROPOSAL_THRESHOLD_RATIO * detector.score_threshold
            )
            proposals = proposals[:_MAX_PROPOSALS_PER_CROP]
            if not len(proposals):
                continue
            centres = proposals.boxes[:, :2] + origin
            rescored = _rescore_proposals(detector, image, centres, _compute_implied_gsds(detector, proposals))
            vehicles = Detections.concatenate([vehicles, rescored])
            vehicles = vehicles[compute_nms_indices(vehicles.boxes, vehicles.scores, detector.config.nms_threshold)]
            evidence = _build_evidence(detector, vehicles, pixel_counts)
            vote = evidence.count_votes()
            if vote.confidence >= _EARLY_STOP_CONFIDENCE:
                if vote.gsd <= _MAX_TRIAL_MISMATCH * trial_gsd:
                    return evidence
                break
    return _build_evidence(detector, vehicles, pixel_counts)


def estimate_gsd(detector: SupportsDetection, image: UInt8[np.ndarray, "height width 3"]) -> float | None:
    """Returns the metres per pixel of `image`, or None unless the vehicles that `detector` finds decide it."""
    if detector.config.gsd is None:
        return None
    vote = collect_gsd_evidence(detector, image).count_votes()
    return vote.gsd if vote.is_decisive and vote.gsd <= get_max_estimated_gsd(detector.config.gsd) else None


def warn_undecided_gsd(image_name: str, *, stacklevel: int) -> None:
    """Issues an `UndecidedGsdWarning` about `image_name`. `stacklevel` counts from the caller."""
    message = f"{image_name}: gsd is not set and cannot be estimated, so no vehicles are reported; pass gsd"
    warnings.warn(message, UndecidedGsdWarning, stacklevel=stacklevel + 1)
