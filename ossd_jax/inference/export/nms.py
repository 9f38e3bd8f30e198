"""Greedy rotated NMS as an ONNX loop. ONNX's own NonMaxSuppression takes only axis-aligned boxes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from jaxtyping import Bool, Float

from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.inference.export.builder import GraphBuilder, Tensor, describe_tensor
from ossd_jax.inference.export.graph import add_function

_FIRST_AXIS = np.array([0])


def _compute_circumcircles(boxes: Float[Array, "n 5"]) -> Float[Array, "n 3"]:
    return jnp.concat([boxes[:, :2], jnp.sqrt((boxes[:, 2:4] ** 2).sum(axis=1, keepdims=True)) / 2], axis=1)


def _are_circles_intersecting(x: Any, y: Any, radius: Any, circle: Float[Array, "1 3"]) -> Bool[Array, " n"]:
    return jnp.square(x - circle[:, 0]) + jnp.square(y - circle[:, 1]) <= jnp.square(radius + circle[:, 2])


def _add_greedy_loop(graph: GraphBuilder, boxes: Tensor, iou_threshold: float) -> Tensor:
    """Returns the indices of the kept `boxes`, which are sorted by descending score.

    Each iteration keeps the first remaining box and computes the IoU with its neighbours only, so memory is linear.
    """
    circles = add_function(graph, _compute_circumcircles, (boxes, [5]))
    circle_columns = [(graph.add_node("Gather", circles, np.array(column), axis=1), ()) for column in range(3)]

    body = graph.create_subgraph()
    iteration, condition, remaining = (body.create_tensor() for _ in range(3))
    body_inputs = [
        describe_tensor(iteration.name, np.int64, []),
        describe_tensor(condition.name, bool, []),
        describe_tensor(remaining.name, bool, [None]),
    ]
    best = body.add_node("ArgMax", body.add_node("Cast", remaining, to=onnx.TensorProto.UINT8))
    best_circle = body.add_node("Gather", circles, best)
    is_near = add_function(body, _are_circles_intersecting, *circle_columns, (best_circle, [3]))
    near_indices = body.add_node("NonZero", body.add_node("And", remaining, is_near))
    near_indices = body.add_node("Squeeze", near_indices, _FIRST_AXIS)
    iou = add_function(
        body,
        compute_paired_iou,
        (body.add_node("Gather", boxes, near_indices), [5]),
        (body.add_node("Gather", boxes, best), [5]),
    )
    is_retained = body.add_node("LessOrEqual", iou, np.float32(iou_threshold))
    remaining = body.add_node("ScatterElements", remaining, near_indices, is_retained)
    remaining = body.add_node("ScatterElements", remaining, best, np.array([False]))
    any_remaining = body.add_node("ReduceMax", body.add_node("Cast", remaining, to=onnx.TensorProto.UINT8), keepdims=0)
    should_continue = body.add_node("Cast", any_remaining, to=onnx.TensorProto.BOOL)
    body.add_output(body.create_tensor().name, should_continue, bool, [])
    body.add_output(body.create_tensor().name, remaining, bool, [None])
    body.add_output(body.create_tensor().name, body.add_node("Squeeze", best, _FIRST_AXIS), np.int64, [])

    all_boxes = graph.add_node("Expand", np.array(True), graph.add_node("Shape", boxes, end=1))
    body_graph = onnx.helper.make_graph(body.nodes, "nms", body_inputs, body.outputs)
    kept_indices = graph.add_node("Loop", None, np.array(True), all_boxes, body=body_graph)
    graph.nodes[-1].output.insert(0, graph.create_tensor().name)  # A loop outputs its final state first.
    return kept_indices


def add_nms(graph: GraphBuilder, boxes: Tensor, scores: Tensor, *, min_score: float, iou_threshold: float) -> Tensor:
    """Adds thresholding and NMS to `graph`, and returns the indices of the kept boxes by descending score.

    If no score reaches `min_score`, the best box is still returned, because many operators reject empty tensors.

    Args:
        graph: Receives the nodes.
        boxes: [n, 5] boxes, at least one.
        scores: [n] scores.
        min_score: The lowest score to keep.
        iou_threshold: A box is suppressed if its IoU with a kept box exceeds this.
    """
    is_candidate = graph.add_node("GreaterOrEqual", scores, np.float32(min_score))
    candidate_count = graph.add_node("ReduceSum", graph.add_node("Cast", is_candidate, to=onnx.TensorProto.INT64))
    order = graph.add_node("TopK", scores, graph.add_node("Max", candidate_count, np.array(1)))
    graph.nodes[-1].output.insert(0, graph.create_tensor().name)  # TopK outputs the values first.
    kept_ranks = _add_greedy_loop(graph, graph.add_node("Gather", boxes, order), iou_threshold)
    return graph.add_node("Gather", order, kept_ranks)
