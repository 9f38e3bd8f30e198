"""Prior ("default") boxes: the axis-aligned boxes relative to which the network regresses its offsets."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.models.config import ModelConfig
from ossd_jax.models.registry import get_backbone

if TYPE_CHECKING:
    from jaxtyping import Float, Float32

_ASPECT_RATIOS = (1, 2, 3, 1 / 2, 1 / 3)
_MIN_SCALE = 0.2
_SCALE_RANGE = 0.7


def count_priors_per_cell(config: ModelConfig) -> int:
    """Returns the number of priors in each feature-map cell for `config.priors`."""
    return 1 if config.priors == "single" else len(_ASPECT_RATIOS) + 1


def compute_feature_map_sizes(config: ModelConfig, image_size: int) -> list[int]:
    """Returns the size of each feature map of `config.backbone` along an image axis of `image_size` pixels."""
    if config.backbone != "vgg16":
        return [math.ceil(image_size / stride) for stride in get_backbone(config.backbone).strides]
    strided_sizes = [math.ceil(image_size / stride) for stride in (8, 16, 32, 64)]
    # The last two maps come from unpadded 3 x 3 convolutions.
    return [*strided_sizes, strided_sizes[-1] - 2, strided_sizes[-1] - 4]


def _compute_ssd_sizes(scale: float, next_scale: float) -> Float[np.ndarray, "6 2"]:
    """Returns a (width, height) for each aspect ratio at `scale`, and a square between `scale` and `next_scale`."""
    sizes = [(scale * math.sqrt(ratio), scale / math.sqrt(ratio)) for ratio in _ASPECT_RATIOS]
    mean_scale = math.sqrt(scale * next_scale)
    return np.array([*sizes, (mean_scale, mean_scale)])


def generate_prior_boxes(config: ModelConfig, height: int, width: int) -> Float32[np.ndarray, "priors 4"]:
    """Generates the priors of an image of `height` x `width` pixels.

    Centres follow Tang's Equation 2. `config.priors` selects the sizes:
    - `single`: one square of two cells.
    - `ssd_cells`: SSD's six shapes, at a scale of 1.5 cells (Tang, under Equation 7).
    - `ssd_scales`: SSD's six shapes, at 20-90% of the image (Tang, Equation 1).

    Returns:
        A read-only array of (x, y, width, height) in pixels. Like the network outputs, it is ordered by feature map,
        row, column and shape.
    """
    row_counts = tuple(compute_feature_map_sizes(config, height))
    column_counts = tuple(compute_feature_map_sizes(config, width))
    return _generate_grid_priors(config.priors, row_counts, column_counts, height, width)


@functools.lru_cache(maxsize=32)
def _generate_grid_priors(
    kind: str, row_counts: tuple[int, ...], column_counts: tuple[int, ...], height: int, width: int
) -> Float32[np.ndarray, "priors 4"]:
    scale_step = _SCALE_RANGE / max(len(row_counts) - 1, 1)
    priors_by_level = []
    for level, (row_count, column_count) in enumerate(zip(row_counts, column_counts, strict=True)):
        cell_size = np.array([width / column_count, height / row_count])
        if kind == "single":
            sizes = 2 * cell_size[None]
        elif kind == "ssd_cells":
            sizes = cell_size * _compute_ssd_sizes(scale=1.5, next_scale=3.0)
        else:
            scale = _MIN_SCALE + scale_step * level
            next_scale = _MIN_SCALE + scale_step * (level + 1)
            sizes = np.array([width, height]) * _compute_ssd_sizes(scale, next_scale)
        cell_indices = np.stack(np.meshgrid(np.arange(column_count), np.arange(row_count)), axis=-1)
        centres = (cell_indices + 0.5) * cell_size
        level_priors = np.concatenate(np.broadcast_arrays(centres[:, :, None], sizes), axis=-1)
        priors_by_level.append(level_priors.reshape(-1, 4))
    priors = np.concatenate(priors_by_level).astype(np.float32)
    priors.flags.writeable = False
    return priors
