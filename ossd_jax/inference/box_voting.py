"""Box voting: averaging several predictions of one vehicle. Works on NumPy and JAX arrays alike.

Several cells are trained on each vehicle, and their mean localizes it better than the highest-scoring one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.geometry.angles import AxisFront, logit
from ossd_jax.geometry.boxes import AnyArray, to_box_frame
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.priors import compute_feature_map_sizes

if TYPE_CHECKING:
    from jaxtyping import Float, Int


_NEIGHBOUR_OFFSETS = np.array([(row, column) for row in (0, -1, 1) for column in (0, -1, 1)])
# A neighbour's weight falls to 1/e if it differs from the first box by this fraction of its size, or by this sine.
_TOLERANCE = 0.25
_EPSILON = 1e-6


def supports_box_voting(config: ModelConfig) -> bool:
    """Returns whether the priors of `config` form one grid. Tang's do not, so those boxes stay as in the paper."""
    return config.has_single_grid


def get_neighbour_cells(
    cells: Int[AnyArray, " n"], config: ModelConfig, height: int, width: int
) -> Int[AnyArray, "n 9"]:
    """Returns each of `cells` followed by its neighbours, in a tile of `height` and `width`. Edge cells repeat."""
    (row_count,) = compute_feature_map_sizes(config, height)
    (column_count,) = compute_feature_map_sizes(config, width)
    rows, columns = divmod(cells[:, None], column_count)
    neighbour_rows = (rows + _NEIGHBOUR_OFFSETS[:, 0]).clip(0, row_count - 1)
    neighbour_columns = (columns + _NEIGHBOUR_OFFSETS[:, 1]).clip(0, column_count - 1)
    return neighbour_rows * column_count + neighbour_columns


def average_boxes(
    boxes: Float[AnyArray, "*batch k 5"],
    front_scores: Float[AnyArray, "*batch k"],
    weights: Float[AnyArray, "*batch k"],
) -> tuple[Float[AnyArray, "*batch 5"], Float[AnyArray, "*batch"]]:
    """Returns the mean of `boxes` and `front_scores` under `weights`. Opposite fronts cancel and keep the axis."""
    xp = boxes.__array_namespace__()
    encoding = AxisFront()
    codes = encoding.encode(boxes[..., 4])
    # The small term keeps the front of a model that gives no front score.
    fronts = codes[..., 2:] * (logit(front_scores)[..., None] + _EPSILON)
    values = xp.concat([boxes[..., :4], codes[..., :2], fronts], axis=-1)
    mean = (weights[..., None] * values).sum(axis=-2) / weights.sum(axis=-1)[..., None]
    mean_codes = mean[..., 4:]
    mean_boxes = xp.concat([mean[..., :4], encoding.decode(mean_codes)[..., None]], axis=-1)
    return mean_boxes, encoding.compute_front_score(mean_codes)


def vote_boxes(
    boxes: Float[AnyArray, "*batch k 5"], scores: Float[AnyArray, "*batch k"], front_scores: Float[AnyArray, "*batch k"]
) -> tuple[Float[AnyArray, "*batch 5"], Float[AnyArray, "*batch"]]:
    """Averages `boxes` and `front_scores`, weighted by squared `scores` and by agreement with the first box.

    The box of an adjacent vehicle disagrees, and gets almost no weight.
    """
    xp = boxes.__array_namespace__()
    reference = boxes[..., :1, :]
    difference = boxes - reference
    along, across = to_box_frame(difference[..., 0], difference[..., 1], reference[..., 4])
    length_error = (along**2 + difference[..., 2] ** 2) / (reference[..., 2] ** 2 + _EPSILON)
    width_error = (across**2 + difference[..., 3] ** 2) / (reference[..., 3] ** 2 + _EPSILON)
    agreement = xp.exp(-(length_error + width_error + xp.sin(difference[..., 4]) ** 2) / _TOLERANCE**2)
    return average_boxes(boxes, front_scores, agreement * (scores + _EPSILON) ** 2)
