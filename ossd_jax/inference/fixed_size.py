"""Tang's test protocol, for models with a fixed input size: cut into blocks, resize each, and stitch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.warping import FILL_VALUE
from ossd_jax.inference.weights import Weights
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Int, UInt8


PAPER_BLOCK_SIZE = (702, 624)
OVERLAP = 50

# A centre nearer than this to an inner edge belongs to the adjacent block, which contains the entire vehicle. It is
# under half the overlap, so that two blocks with slightly different predictions cannot both drop the vehicle.
_EDGE_MARGIN = 20
# A block is at least this fraction of a training image, or resizing would magnify its vehicles too much.
_MIN_BLOCK_FRACTION = 0.7
_BATCH_SIZE = 8


def compute_block_spans(length: int, block_size: int) -> list[tuple[int, int]]:
    """Returns (start, stop) of equal blocks of about `block_size` that cover `length` and overlap by `OVERLAP` or more.

    Only the single block of a small image extends past its end.
    """
    count = max(math.ceil((length - OVERLAP) / block_size), 1)
    extent = max(math.ceil((length + (count - 1) * OVERLAP) / count), round(_MIN_BLOCK_FRACTION * block_size))
    return [(start, start + extent) for start in np.linspace(0, length - extent, count).astype(int).tolist()]


def _extract_block(
    image: UInt8[np.ndarray, "height width 3"], window: Int[np.ndarray, "2 2"], input_size: int
) -> UInt8[np.ndarray, "size size 3"]:
    (left, right), (top, bottom) = window
    x_padding, y_padding = np.maximum(window[:, 1] - image.shape[1::-1], 0)
    block = np.pad(image[top:bottom, left:right], [(0, y_padding), (0, x_padding), (0, 0)], constant_values=FILL_VALUE)
    return np.asarray(cv2.resize(block, (input_size, input_size), interpolation=cv2.INTER_AREA))


def detect_in_blocks(
    image: UInt8[np.ndarray, "height width 3"],
    weights: Weights,
    detect_batch: Callable[[UInt8[np.ndarray, "batch size size 3"]], list[Detections]],
) -> Detections:
    """Returns the candidates of every block, in the pixels of `image` and before NMS.

    Args:
        image: The image to split into blocks.
        weights: The model. Blocks are about as large as its training images, so a DLR frame gives the paper's 8 x 6.
        detect_batch: Returns the candidates of each resized block in a batch.
    """
    input_size = weights.config.input_size or 0
    image_size = np.array(image.shape[1::-1])
    spans = map(compute_block_spans, image_size.tolist(), weights.training.get("block_size", PAPER_BLOCK_SIZE))
    windows = np.array(list(itertools.product(*spans)))
    parts = []
    for batch in np.split(windows, range(_BATCH_SIZE, len(windows), _BATCH_SIZE)):
        blocks = np.stack([_extract_block(image, window, input_size) for window in batch])
        for start, stop, detections in zip(batch[..., 0], batch[..., 1], detect_batch(blocks), strict=True):
            to_image = np.column_stack([np.diag((stop - start) / input_size), start])
            boxes = transform_boxes(detections.boxes, to_image)
            core_start = np.where(start > 0, start + _EDGE_MARGIN, 0)
            core_stop = np.where(stop < image_size, stop - _EDGE_MARGIN, image_size)
            is_in_core = ((boxes[:, :2] >= core_start) & (boxes[:, :2] <= core_stop)).all(axis=1)
            parts.append(detections.replace_boxes(boxes)[is_in_core])
    return Detections.concatenate(parts)
