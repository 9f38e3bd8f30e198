"""Exports the whole `Detector` for one tile: the first stage, NMS, box voting, the refiner and NMS again.

The arithmetic is traced from the functions that the `Detector` calls. Between them, detections are the rows of a
float32 table of (x, y, length, width, angle, score, class, front score), whose length depends on the image.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from jaxtyping import Bool, Float, UInt8

from ossd_jax.errors import InputError
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.warping import FILL_VALUE
from ossd_jax.inference.box_voting import get_neighbour_cells, supports_box_voting, vote_boxes
from ossd_jax.inference.candidates import Predictions, average_predictions, get_tta_prior_order
from ossd_jax.inference.closeups import compute_roi_corners
from ossd_jax.inference.export.builder import IMAGES, GraphBuilder, Tensor
from ossd_jax.inference.export.graph import add_function
from ossd_jax.inference.export.models import add_metadata, check_exportable
from ossd_jax.inference.export.nms import add_nms
from ossd_jax.inference.front_calibration import calibrate_front_scores
from ossd_jax.inference.stage_fusion import combine_stages
from ossd_jax.inference.tta import TRANSPOSE_BIT, apply_tta_transform, get_inverse_transform
from ossd_jax.inference.weights import Weights
from ossd_jax.models.box_coder import decode_outputs
from ossd_jax.models.network import Network
from ossd_jax.models.priors import generate_prior_boxes
from ossd_jax.records import Detections

type _Table = Float[Array, "*rows 8"]

_OUTPUTS: tuple[tuple[str, type, tuple[str | int, ...]], ...] = (
    ("boxes", np.float32, ("detections", 5)),
    ("scores", np.float32, ("detections",)),
    ("classes", np.int32, ("detections",)),
    ("front_scores", np.float32, ("detections",)),
)
_ROW_SHAPE = (8,)
_REJECTED_SCORE = -1.0
"""Below every threshold, so that the next selection drops the row."""


def _pack_table(boxes: Array, scores: Array, classes: Array, front_scores: Array) -> _Table:
    return jnp.concat([boxes, jnp.stack([scores, classes.astype(jnp.float32), front_scores], axis=-1)], axis=-1)


def _unpack_table(table: _Table) -> tuple[Array, Array, Array, Array]:
    return table[..., :5], table[..., 5], table[..., 6], table[..., 7]


def _reject_rows(table: _Table, *, keep: Bool[Array, " n"]) -> _Table:
    boxes, scores, classes, front_scores = _unpack_table(table)
    return _pack_table(boxes, jnp.where(keep, scores, _REJECTED_SCORE), classes, front_scores)


def _clip_centres(boxes: Float[Array, "n 5"], size: int) -> Float[Array, "n 5"]:
    return jnp.concat([boxes[:, :2].clip(0, size), boxes[:, 2:]], axis=1)


def _add_network(graph: GraphBuilder, weights: Weights, images: Tensor, shape: tuple[int, int]) -> Tensor:
    def apply_network(batch: UInt8[Array, "batch height width 3"]) -> Array:
        return Network(weights.config).apply(weights.network_variables, batch)  # type: ignore[return-value]

    return add_function(graph, apply_network, (images, (*shape, 3)), dtype=np.uint8)


def _add_table_nms(graph: GraphBuilder, table: Tensor, *, min_score: float, iou_threshold: float) -> Tensor:
    boxes, scores = add_function(graph, lambda rows: _unpack_table(rows)[:2], (table, _ROW_SHAPE))
    return add_nms(graph, boxes, scores, min_score=min_score, iou_threshold=iou_threshold)


def _add_cell_predictions(graph: GraphBuilder, weights: Weights, size: int, transforms: Sequence[int]) -> Tensor:
    """Returns the table of every prior's prediction, averaged over `transforms`."""
    config = weights.config

    def transform_image(image: UInt8[Array, "1 size size 3"]) -> UInt8[Array, "transforms size size 3"]:
        views = []
        for transform in transforms:
            view = image[:, :: -1 if transform & 2 else 1, :: -1 if transform & 1 else 1]
            views.append(view.swapaxes(1, 2) if transform & TRANSPOSE_BIT else view)
        return jnp.concat(views)

    def decode_and_average(
        raw: Float[Array, "cells transforms channels"], priors: Float[Array, "cells transforms 4"]
    ) -> _Table:
        columns = decode_outputs(raw, priors, config)
        predictions = []
        for index, transform in enumerate(transforms):
            boxes, *other_columns = (column[:, index] for column in columns)
            boxes = transform_boxes(boxes, get_inverse_transform(transform, size, size))
            predictions.append(Predictions(boxes, *other_columns))
        return _pack_table(*average_predictions(predictions, len(config.class_names)))

    views = add_function(graph, transform_image, (IMAGES, (size, size, 3)), dtype=np.uint8)
    raw = graph.add_node("Reshape", _add_network(graph, weights, views, (size, size)), np.array([-1, config.channels]))
    all_priors = generate_prior_boxes(config, size, size)
    order = np.stack([get_tta_prior_order(config, size, size, transform) for transform in transforms], axis=1)
    raw = graph.add_node("Gather", raw, (order + len(all_priors) * np.arange(len(transforms))).astype(np.int32))
    cell_priors = graph.add_node("Identity", all_priors[order])
    return add_function(
        graph, decode_and_average, (raw, (len(transforms), config.channels)), (cell_priors, (len(transforms), 4))
    )


def _add_first_stage(
    graph: GraphBuilder, weights: Weights, size: int, *, min_score: float, transforms: Sequence[int]
) -> Tensor:
    """Returns the table of the first stage's detections, after NMS and box voting."""
    config = weights.config

    def reject_outside_tile(table: _Table) -> _Table:
        return _reject_rows(table, keep=abs(table[:, :2] - size / 2).max(axis=1) <= size / 2)

    def apply_box_voting(table: _Table, neighbours: _Table) -> _Table:
        _, scores, classes, _ = _unpack_table(table)
        neighbour_boxes, neighbour_scores, _, neighbour_front_scores = _unpack_table(neighbours)
        boxes, front_scores = vote_boxes(neighbour_boxes, neighbour_scores, neighbour_front_scores)
        return _pack_table(_clip_centres(boxes, size), scores, classes, front_scores)

    predictions = _add_cell_predictions(graph, weights, size, transforms or (0,))
    candidates = add_function(graph, reject_outside_tile, (predictions, _ROW_SHAPE))
    cells = _add_table_nms(graph, candidates, min_score=min_score, iou_threshold=config.nms_threshold)
    detections = graph.add_node("Gather", candidates, cells)
    if not supports_box_voting(config):
        return detections
    all_cells = np.arange(len(generate_prior_boxes(config, size, size)))
    neighbour_cells = get_neighbour_cells(all_cells, config, size, size).astype(np.int32)
    neighbours = graph.add_node("Gather", predictions, graph.add_node("Gather", neighbour_cells, cells))
    neighbours_shape = (neighbour_cells.shape[1], *_ROW_SHAPE)
    return add_function(graph, apply_box_voting, (detections, _ROW_SHAPE), (neighbours, neighbours_shape))


def _add_roi_crops(graph: GraphBuilder, refiner: Weights, proposals: Tensor, size: int) -> Tensor:
    """Returns the uint8 RoI crops [proposals * transforms, height, width, 3], sampled bilinearly from the tile."""
    assert refiner.config.input_shape
    height, width = refiner.config.input_shape
    # The position of each pixel's centre along and across the RoI, from 0 to 1.
    fractions = np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height), axis=-1)
    fractions = np.stack([apply_tta_transform(fractions, flip) for flip in refiner.cascade.refiner_transforms])
    along, across = fractions.reshape(-1, 2, 1).swapaxes(0, 1)

    def compute_grid(table: _Table) -> Float[Array, "n pixels 2"]:
        corners = compute_roi_corners(_unpack_table(table)[0], refiner.cascade.roi_margins) * (2 / size) - 1
        front_left, _, back_right, back_left = (corners[:, index : index + 1] for index in range(4))
        return back_left + along * (front_left - back_left) + across * (back_right - back_left)

    grid = graph.add_node("Unsqueeze", add_function(graph, compute_grid, (proposals, _ROW_SHAPE)), np.array([0]))
    # GridSample pads with zeros, so the fill value is subtracted first.
    pixels = graph.add_elementwise("Cast", graph.to_layout(IMAGES, channels_first=True), to=onnx.TensorProto.FLOAT)
    pixels = graph.add_elementwise("Sub", pixels, np.float32(FILL_VALUE))
    crops = graph.add_node("GridSample", pixels, grid, channels_first=True)
    crops = graph.add_elementwise("Round", graph.add_elementwise("Add", crops, np.float32(FILL_VALUE)))
    crops = graph.add_elementwise("Cast", crops, to=onnx.TensorProto.UINT8)
    return graph.add_node("Reshape", graph.to_batched(crops), np.array([-1, height, width, 3]))


def _add_refiner(graph: GraphBuilder, refiner: Weights, proposals: Tensor, size: int) -> Tensor:
    """Returns the table of `proposals` after `refiner`, before NMS."""
    cascade = refiner.cascade
    transforms = cascade.refiner_transforms
    if cascade.finest_source > 1:
        raise InputError(f"--nms requires a refiner whose finest_source is at most 1, got {cascade.finest_source:g}")

    def refine_proposals(table: _Table, raw: Float[Array, "n transforms channels"]) -> _Table:
        unrefined = Detections(*_unpack_table(table))  # type: ignore[arg-type]
        refined = combine_stages(raw, unrefined, config=refiner.config, cascade=cascade, transforms=transforms)
        boxes, scores, classes, front_scores = map(jnp.asarray, vars(refined).values())
        refined_table = _pack_table(_clip_centres(boxes, size), scores, classes, front_scores)
        table = jnp.where(unrefined.scores[:, None] < cascade.refinement_score, table, refined_table)
        return _reject_rows(table, keep=jnp.asarray(unrefined.scores >= cascade.proposal_score))

    assert refiner.config.input_shape
    raw = _add_network(graph, refiner, _add_roi_crops(graph, refiner, proposals, size), refiner.config.input_shape)
    raw_shape = (len(transforms), refiner.config.channels)
    raw = graph.add_node("Reshape", raw, np.array([-1, *raw_shape]))
    return add_function(graph, refine_proposals, (proposals, _ROW_SHAPE), (raw, raw_shape))


def _add_outputs(graph: GraphBuilder, weights: Weights, table: Tensor, *, min_score: float) -> None:
    """Outputs the rows of `table` that reach `min_score`, with calibrated front scores."""

    def compute_columns(rows: _Table) -> tuple[Array, ...]:
        boxes, scores, classes, front_scores = _unpack_table(rows)
        front_scores = calibrate_front_scores(front_scores, classes, weights.front_calibration)
        return scores >= min_score, boxes, scores, classes.astype(jnp.int32), front_scores

    is_kept, *columns = add_function(graph, compute_columns, (table, _ROW_SHAPE))
    for (name, dtype, shape), column in zip(_OUTPUTS, columns, strict=True):
        graph.add_output(name, graph.add_node("Compress", column, is_kept, axis=0), dtype, shape)


def export_end_to_end(weights: Weights, size: int, *, min_score: float | None = None) -> onnx.ModelProto:
    """Exports the model that maps one tile to its final detections, by descending score.

    Args:
        weights: The model, with its refiner if it has one.
        size: The height and width of the tile.
        min_score: The lowest score to keep. None selects the model's threshold.
    """
    check_exportable(weights, size)
    min_score = weights.score_threshold if min_score is None else min_score
    graph = GraphBuilder()
    if weights.refiner:
        cascade = weights.refiner.cascade
        proposals = _add_first_stage(
            graph,
            weights,
            size,
            min_score=cascade.get_min_proposal_score(min_score),
            transforms=cascade.first_stage_transforms,
        )
        table = _add_refiner(graph, weights.refiner, proposals, size)
        rows = _add_table_nms(graph, table, min_score=min_score, iou_threshold=weights.config.nms_threshold)
        table = graph.add_node("Gather", table, rows)
    else:
        table = _add_first_stage(graph, weights, size, min_score=min_score, transforms=())
    _add_outputs(graph, weights, table, min_score=min_score)
    return add_metadata(graph.build_model([1, size, size, 3]), weights.build_header() | {"score_threshold": min_score})
