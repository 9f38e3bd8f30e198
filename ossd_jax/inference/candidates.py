"""Decodes the network's output for a tile into the candidates that reach a minimum score, on NumPy or JAX arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.geometry.boxes import AnyArray, transform_boxes
from ossd_jax.inference.box_voting import average_boxes, get_neighbour_cells, supports_box_voting, vote_boxes
from ossd_jax.inference.tta import TRANSPOSE_BIT, apply_tta_transform, get_inverse_transform
from ossd_jax.models.box_coder import decode_outputs, split_outputs
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.priors import compute_feature_map_sizes, count_priors_per_cell, generate_prior_boxes
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

type TileOutputs = Sequence[Float[AnyArray, "priors channels"]]
"""The network's output for one tile under each of `TileDecoder.transforms`."""


class Predictions(NamedTuple):
    """The fields of `Detections`, as a tuple that JAX can trace."""

    boxes: Float[AnyArray, "*batch 5"]
    scores: Float[AnyArray, "*batch"]
    classes: Int[AnyArray, "*batch"]
    front_scores: Float[AnyArray, "*batch"]


class TileBounds(NamedTuple):
    """The (x, y) limits of a tile's core region and of the whole image, in the tile's pixels."""

    core_start: Float[AnyArray, "*batch 2"]
    core_stop: Float[AnyArray, "*batch 2"]
    image_start: Float[AnyArray, "*batch 2"]
    image_stop: Float[AnyArray, "*batch 2"]


def compute_min_logit(min_score: float) -> float:
    """Returns the logit of `min_score`, which is infinite at 0 and 1."""
    with np.errstate(divide="ignore"):
        return float(np.log(min_score) - np.log1p(-min_score))


@functools.lru_cache(maxsize=64)
def get_tta_prior_order(config: ModelConfig, height: int, width: int, transform: int) -> Int[np.ndarray, " priors"]:
    """Returns the index that each prior of a `config` tile of `height` and `width` has after `transform`."""
    sizes = zip(compute_feature_map_sizes(config, height), compute_feature_map_sizes(config, width), strict=True)
    cell_count = 0
    grids = []
    for row_count, column_count in sizes:
        grid = cell_count + np.arange(row_count * column_count, dtype=np.int32).reshape(row_count, column_count)
        grids.append(apply_tta_transform(grid, transform).ravel())
        cell_count += grid.size
    priors_per_cell = count_priors_per_cell(config)
    return (np.argsort(np.concatenate(grids))[:, None] * priors_per_cell + np.arange(priors_per_cell)).ravel()


def average_predictions(predictions: Sequence[Predictions], class_count: int) -> Predictions:
    """Returns the score-weighted mean of several `predictions` for the same cells, which have `class_count` classes."""
    xp = predictions[0].scores.__array_namespace__()
    box_parts, *other_parts = zip(*predictions, strict=True)
    scores, classes, front_scores = (xp.stack(parts, axis=-1) for parts in other_parts)
    mean_boxes, mean_front_scores = average_boxes(xp.stack(box_parts, axis=-2), front_scores, scores + 1e-12)
    class_votes = (scores[..., None] * (classes[..., None] == xp.arange(class_count))).sum(axis=-2)
    return Predictions(mean_boxes, scores.mean(axis=-1), class_votes.argmax(axis=-1), mean_front_scores)


@dataclasses.dataclass(frozen=True)
class TileDecoder:
    """The steps from a tile's outputs to its detections, except NMS. A cell is the index of a prior."""

    config: ModelConfig
    shape: tuple[int, int]
    """The height and width of the tile."""
    transforms: tuple[int, ...] = (0,)
    """The rotations and flips over which each cell's predictions are averaged. All of them map cells to cells."""

    def _get_order(self, transform: int) -> Int[np.ndarray, " priors"]:
        return get_tta_prior_order(self.config, *self.shape, transform)

    def find_candidates(self, outputs: TileOutputs, min_logit: Float[AnyArray, ""]) -> Bool[AnyArray, " priors"]:
        """Returns a mask of the cells whose objectness reaches `min_logit` in any of `outputs`."""
        is_candidate: AnyArray = False
        for transform, output in zip(self.transforms, outputs, strict=True):
            is_above = split_outputs(output, self.config).objectness >= min_logit
            is_candidate = is_candidate | (is_above[self._get_order(transform)] if transform else is_above)
        return is_candidate

    def _decode_transformed_cells(
        self, output: Float[AnyArray, "priors channels"], cells: Int[AnyArray, "*batch"], transform: int
    ) -> Predictions:
        xp = output.__array_namespace__()
        height, width = self.shape[::-1] if transform & TRANSPOSE_BIT else self.shape
        priors = xp.asarray(generate_prior_boxes(self.config, height, width))
        if transform:
            cells = xp.asarray(self._get_order(transform))[cells]
        rows = output.take(cells, axis=0).astype(float)
        predictions = Predictions(*decode_outputs(rows, priors.take(cells, axis=0).astype(float), self.config))
        if not transform:
            return predictions
        to_tile = get_inverse_transform(transform, *self.shape)
        return predictions._replace(boxes=transform_boxes(predictions.boxes, to_tile))

    def decode_cells(self, outputs: TileOutputs, cells: Int[AnyArray, "*batch"]) -> Predictions:
        """Returns the predictions in `outputs` of `cells`, whatever their scores."""
        predictions = [
            self._decode_transformed_cells(output, cells, transform)
            for transform, output in zip(self.transforms, outputs, strict=True)
        ]
        if len(predictions) == 1:
            return predictions[0]
        return average_predictions(predictions, len(self.config.class_names))

    def filter_candidates(
        self, candidates: Predictions, cells: Int[AnyArray, " n"], bounds: TileBounds, min_score: Float[AnyArray, ""]
    ) -> Bool[AnyArray, " n"]:
        """Returns which `candidates` of `cells` reach `min_score` and belong to the tile with `bounds`."""
        xp = cells.__array_namespace__()
        # Tiles are assigned by cell and not by predicted centre, so that two tiles cannot both drop a vehicle.
        cell_centres = xp.asarray(generate_prior_boxes(self.config, *self.shape))[cells, :2]
        is_in_core = (bounds.core_start <= cell_centres) & (cell_centres < bounds.core_stop)
        centres = candidates.boxes[:, :2]
        is_in_image = (bounds.image_start <= centres) & (centres <= bounds.image_stop)
        return (is_in_core & is_in_image).all(axis=1) & (candidates.scores >= min_score)

    def vote_cells(self, outputs: TileOutputs, cells: Int[AnyArray, " n"]) -> Predictions:
        """Returns the predictions in `outputs` of `cells`, with the box and front that their neighbours vote for."""
        if not supports_box_voting(self.config):
            return self.decode_cells(outputs, cells)
        neighbours = self.decode_cells(outputs, get_neighbour_cells(cells, self.config, *self.shape))
        boxes, front_scores = vote_boxes(neighbours.boxes, neighbours.scores, neighbours.front_scores)
        return Predictions(boxes, neighbours.scores[:, 0], neighbours.classes[:, 0], front_scores)


class Candidates(NamedTuple):
    """A tile's detections before NMS."""

    detections: Detections
    cells: Int[np.ndarray, " n"]
    """The index of each detection's prior."""


def decode_candidates(
    outputs: Float[np.ndarray, "priors channels"], shape: tuple[int, int], config: ModelConfig, min_score: float
) -> Candidates:
    """Decodes only the few priors that reach `min_score`.

    Args:
        outputs: The network's output for one tile.
        shape: The height and width of the tile.
        config: The model's configuration.
        min_score: The lowest score to keep.
    """
    decoder = TileDecoder(config, shape)
    cells = np.flatnonzero(decoder.find_candidates([outputs], compute_min_logit(min_score)))
    return Candidates(Detections(*decoder.decode_cells([outputs], cells)), cells)
