"""Seeded random boxes, as inputs of the IoU and NMS benchmarks."""

import numpy as np
from jaxtyping import Float


def generate_boxes(count: int, spacing: float, seed: int = 0) -> Float[np.ndarray, "count 5"]:
    """Returns `count` random car-sized boxes, `spacing` pixels apart on average, from `seed`."""
    extent = spacing * np.sqrt(count)
    return np.random.default_rng(seed).uniform([0, 0, 18, 8, -np.pi], [extent, extent, 28, 12, np.pi], (count, 5))


def generate_candidates(count: int, boxes_per_car: int, seed: int) -> Float[np.ndarray, "count 6"]:
    """Returns `count` rows of a box and its score, with `boxes_per_car` on each vehicle, from `seed`."""
    rng = np.random.default_rng(seed)
    boxes = np.repeat(
        generate_boxes(count // boxes_per_car, 40 if boxes_per_car > 1 else 100, seed + 1), boxes_per_car, axis=0
    )
    return np.column_stack(
        [rng.permutation(boxes + rng.normal(0, [1.5, 1.5, 1, 0.5, 0.05], (count, 5))), rng.random(count)]
    )
