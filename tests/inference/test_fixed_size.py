import cv2
import numpy as np
import pytest

from ossd_jax.inference.detector import apply_nms
from ossd_jax.inference.fixed_size import compute_block_spans, detect_in_blocks
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.records import Detections

WEIGHTS = Weights(ModelConfig(gsd=None, input_size=512), {})


def detect_white_patches(blocks):
    """A fake network, which returns an axis-aligned box for each white patch, truncated or not."""
    detections = []
    for block in blocks:
        _, _, stats, _ = cv2.connectedComponentsWithStats((block[..., 0] > 160).astype(np.uint8))
        corner, size = stats[1:, :2], stats[1:, 2:4]
        boxes = np.column_stack([corner + size / 2, size, np.zeros(len(size))])
        # Truncated patches score higher than complete ones, so NMS alone would keep the wrong one.
        detections.append(Detections(boxes, 1 / size.prod(axis=1), np.zeros(len(size), int), np.ones(len(size))))
    return detections


def test_block_spans_split_a_dlr_frame_as_in_the_paper():
    for length, block, count in [(5616, 702, 8), (3744, 624, 6)]:
        starts, ends = np.array(compute_block_spans(length, block)).T
        assert (len(starts), starts[0], ends[-1]) == (count, 0, length)
        assert set(ends[:-1] - starts[1:]) <= {50, 51}


def test_block_spans_limit_the_magnification_of_small_images():
    assert compute_block_spans(512, 702) == compute_block_spans(512, 624) == [(0, 512)]
    assert compute_block_spans(60, 702) == [(0, 491)]


@pytest.mark.parametrize(("width", "height"), [(2200, 2000), (760, 2000), (300, 130)])
def test_block_detection_is_complete_across_block_boundaries(width, height):
    image = np.zeros((height, width, 3), np.uint8)
    centres = [(x, y) for row, y in enumerate(range(15, height - 15, 33)) for x in range(25 + row, width - 25, 70)]
    for x, y in centres:
        image[y - 9 : y + 9, x - 20 : x + 20] = 255
    boxes = apply_nms(detect_in_blocks(image, WEIGHTS, detect_white_patches), 0.45).boxes
    assert len(boxes) == len(centres)
    assert np.abs(boxes[:, None, :2] - centres).max(axis=-1).min(axis=0).max() < 1.5
    assert np.abs(boxes[:, 2:4] - [40, 18]).max() < 3


def test_block_size_follows_the_training_images():
    input_blocks = []
    weights = Weights(WEIGHTS.config, {}, training={"block_size": [1024, 1024]})
    detect_in_blocks(
        np.zeros((1024, 2048, 3), np.uint8),
        weights,
        lambda blocks: input_blocks.extend(blocks) or detect_white_patches(blocks),
    )
    assert np.shape(input_blocks) == (2, 512, 512, 3)
