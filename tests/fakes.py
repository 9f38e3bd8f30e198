"""A fake detector, which finds the boxes that `raster_fixtures.draw_boxes_image` draws."""

import cv2
import numpy as np

from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.records import Detections
from tests.raster_fixtures import CLASSES


class FakeDetector:
    """Finds what `draw_boxes_image` drew. Like a real detector, it reports the visible part of a truncated box."""

    cascade = CascadeConfig()
    class_names = CLASSES
    score_threshold = 0.5

    def __init__(self, config=None):
        self.config = config or ModelConfig()
        self.weights = Weights(self.config, {})
        self.calls = []

    def __call__(self, image, gsd, *, min_score=None, tta=False, normalize=True):
        self.calls.append((image.shape[:2], gsd))
        mask = cv2.inRange(np.ascontiguousarray(image), (172, 0, 0), (255, 255, 70))
        boxes = []
        for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            left, top, width, height = cv2.boundingRect(contour)
            rows, columns = np.nonzero(mask[top : top + height, left : left + width])
            if len(rows) < 8:
                continue
            points = np.column_stack([columns + left, rows + top]) + 0.5
            variances, axes = np.linalg.eigh(np.cov(points.T, bias=True))
            is_front = image[rows + top, columns + left, 1] > 127
            direction = axes[:, 1] * (1 if ((points - points.mean(axis=0))[is_front] @ axes[:, 1]).sum() >= 0 else -1)
            boxes.append(
                [*points.mean(axis=0), *np.sqrt(12 * variances[::-1] + 1), np.arctan2(direction[1], direction[0])]
            )
        count = len(boxes)
        return Detections(np.reshape(boxes, (-1, 5)), np.full(count, 0.9), np.zeros(count, int), np.ones(count))
