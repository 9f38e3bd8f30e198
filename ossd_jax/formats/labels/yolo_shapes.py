"""The lines of YOLO label files: axis-aligned boxes, rotated boxes and polygons."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.labels.common.polygons import convert_outlines_to_boxes, normalize_to_long_edge
from ossd_jax.formats.labels.common.text_parser import TextTable

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


MAX_COORDINATE = 3.0
"""A corner may lie outside the image. A larger coordinate must be in pixels."""
LINE_SYNTAX = "class x y width height, or class x1 y1 x2 y2 x3 y3 ..."


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The lines of the label files, one shape each."""

    file_indices: Int[np.ndarray, " n"]
    classes: Int[np.ndarray, " n"]
    points: Float[np.ndarray, "points 2"]
    """The points of all shapes in order, as fractions of the image size."""
    point_counts: Int[np.ndarray, " n"]
    is_axis_aligned: Bool[np.ndarray, " n"]
    scores: Float[np.ndarray, " n"] | None


def parse_shapes(table: TextTable, class_names: dict[int, str]) -> Shapes:
    """Splits `table`, which has a row for each field, into shapes. A line with an even field count has a score."""
    values = table.parse_numbers("value")
    starts = np.flatnonzero((np.diff(table.lines, prepend=-1) != 0) | (np.diff(table.file_indices, prepend=-1) != 0))
    field_counts = np.diff(starts, append=len(values))

    def reject_lines(is_invalid: Bool[np.ndarray, " n"], problem: str) -> None:
        if is_invalid.any():
            line_index = is_invalid.argmax()
            raise table.create_error(starts[line_index], problem.format(field_counts[line_index]))

    reject_lines(field_counts < 5, f"{{}} fields; expected {LINE_SYNTAX}")
    has_score = field_counts % 2 == 0
    has_scores = bool(has_score.sum() * 2 > len(starts))
    reject_lines(has_score != has_scores, f"{{}} fields, but other lines have {'a' if has_scores else 'no'} score")
    classes = values[starts]
    is_known_class = np.isin(classes, list(class_names)) if class_names else (classes >= 0) & (classes % 1 == 0)
    reject_lines(~is_known_class, "no class has this number")
    is_coordinate = np.ones(len(values), bool)
    is_coordinate[starts] = False
    scores = None
    if has_scores:
        scores = values[starts + field_counts - 1]
        is_coordinate[starts + field_counts - 1] = False
        reject_lines((scores < 0) | (scores > 1), "{} fields, so the last must be a score from 0 to 1")
    table.raise_on_rows(
        is_coordinate & (np.abs(values) > MAX_COORDINATE), "coordinates must be fractions of the image size"
    )

    points = values[is_coordinate].reshape(-1, 2)
    point_counts = (field_counts - 1) // 2
    is_axis_aligned = point_counts == 2
    # The centre and the size become the two ends of a diagonal.
    centre_rows = (np.cumsum(point_counts) - 2)[is_axis_aligned]
    centres = points[centre_rows]
    sizes = points[centre_rows + 1]
    reject_lines(is_axis_aligned & (np.minimum(values[starts + 3], values[starts + 4]) < 0), "the size is negative")
    points[centre_rows] = centres - sizes / 2
    points[centre_rows + 1] = centres + sizes / 2
    return Shapes(table.file_indices[starts], classes.astype(int), points, point_counts, is_axis_aligned, scores)


def compute_boxes(shapes: Shapes, image_sizes: Float[np.ndarray, "files 2"]) -> Float[np.ndarray, "n 5"]:
    """Returns the box of each of `shapes` in pixels. `image_sizes` has each file's width and height."""
    points = shapes.points * image_sizes[shapes.file_indices.repeat(shapes.point_counts)]
    is_diagonal_end = shapes.is_axis_aligned.repeat(shapes.point_counts)
    diagonals = points[is_diagonal_end].reshape(-1, 2, 2)
    boxes = np.zeros((len(shapes.classes), 5))
    boxes[shapes.is_axis_aligned, :4] = np.hstack([diagonals.mean(axis=1), diagonals[:, 1] - diagonals[:, 0]])
    outline_point_counts = shapes.point_counts[~shapes.is_axis_aligned].tolist()
    boxes[~shapes.is_axis_aligned] = convert_outlines_to_boxes(points[~is_diagonal_end], outline_point_counts)
    return normalize_to_long_edge(boxes)
