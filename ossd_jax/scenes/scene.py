"""A complete synthetic scene: a random town with a random rotation and lighting."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import UInt8

from ossd_jax.errors import InputError
from ossd_jax.geometry.boxes import box_corners, transform_boxes
from ossd_jax.records import Labels
from ossd_jax.scenes.layout import generate_town_layout
from ossd_jax.scenes.scenery import draw_scenery
from ossd_jax.scenes.vehicles import draw_vehicles


def _simulate_sensor(
    image: UInt8[np.ndarray, "height width 3"], rng: np.random.Generator
) -> UInt8[np.ndarray, "height width 3"]:
    """Applies random exposure, colour cast, haze and noise to `image`."""
    channel_gains = rng.uniform(0.75, 1.1) * rng.uniform(0.96, 1.04, 3)
    haze = np.full(3, rng.uniform(0, 18))
    exposed = cv2.transform(image, np.column_stack([np.diag(channel_gains), haze]))
    noise = rng.standard_normal(image.shape[:2], np.float32) * rng.uniform(1, 3)
    return np.asarray(cv2.add(exposed, cv2.merge([noise] * 3), dtype=cv2.CV_8U))


def draw_scene(
    seed: int | Sequence[int], *, size: tuple[int, int] = (512, 512), gsd: float = 0.2
) -> tuple[UInt8[np.ndarray, "height width 3"], Labels]:
    """Draws a synthetic aerial scene.

    The town's rotation and the sun's azimuth are independent, so headings are uniform under every lighting.

    Args:
        seed: Determines the scene.
        size: The width and height in pixels.
        gsd: Metres per pixel.

    Returns:
        The RGB image and its labels. Vehicles truncated by the image border have `ignore` set.
    """
    if min(size) < 1:
        raise InputError(f"size must be positive, got {size[0]} x {size[1]} pixels")
    if not 0 < gsd < math.inf:
        raise InputError(f"gsd must be positive and finite, got {gsd:g}")
    rng = np.random.default_rng(seed)
    town_angle, shadow_angle = rng.uniform(0, math.tau, 2)
    shadow = rng.uniform(0.15, 0.9) * np.array([math.cos(shadow_angle), math.sin(shadow_angle)])
    cos, sin = math.cos(town_angle) / gsd, math.sin(town_angle) / gsd
    town_to_image = np.array([[cos, -sin, size[0] / 2], [sin, cos, size[1] / 2]])
    layout = generate_town_layout(rng, radius=math.hypot(*size) * gsd / 2)

    boxes = transform_boxes(np.array(layout.vehicles).reshape(-1, 5), town_to_image)
    classes = np.array(layout.classes, int)
    image = draw_scenery(layout, town_to_image, size=size, shadow=shadow, rng=rng)
    image = draw_vehicles(image, boxes, classes, seed=rng, shadow=(shadow[0], shadow[1]))
    image = _simulate_sensor(image, rng)

    corners = box_corners(boxes)
    top_left, bottom_right = corners.min(axis=1), corners.max(axis=1)
    is_inside = ((top_left >= 0) & (bottom_right <= size)).all(axis=1)
    is_visible = ((bottom_right > 0) & (top_left < size)).all(axis=1)
    labels = Labels(boxes, classes, front_known=np.ones(len(boxes), bool), ignore=~is_inside)
    return image, labels[is_visible]
