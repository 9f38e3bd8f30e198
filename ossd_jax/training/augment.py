"""Random training crops. Every random draw comes from the generator passed in, so that a run is reproducible."""

import dataclasses
import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from ossd_jax.geometry.boxes import box_corners, transform_boxes
from ossd_jax.imaging.warping import FILL_VALUE, to_opencv_coordinates, warp_image
from ossd_jax.records import Labels
from ossd_jax.training.photometric import RgbImage, add_shadow, jitter_photometry
from ossd_jax.training.weak_labels import WeakLabels


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    """The `augment.*` keys of a training config."""

    crop_size: int = 160
    """The width and height of a crop, in pixels."""
    near_vehicle: float = 0.7
    """The probability that a crop is centred near a vehicle, in images that have one."""
    near_mistake: float = 0.3
    """The probability that it is centred near a hard example instead, in images that have one."""
    zoom: float = 1.3
    """The maximum scale jitter: crops are enlarged or reduced by up to this factor."""
    turn: bool = True
    """Whether to apply random rotations and flips."""
    restyle: float = 0.85
    """The probability of photometric augmentation: colour, sharpness and noise."""
    shade: float = 0.0
    """The probability of shadow or glare augmentation."""
    max_labels: int = 64
    """Labels per crop. Further vehicles are masked out of the image, so that they are not learnt as background."""


class Example(NamedTuple):
    """A decoded image and its labels."""

    image: RgbImage
    labels: Labels
    gsd: float | None
    hard_examples: Float[np.ndarray, "n 2"] = np.zeros((0, 2))
    """Positions that crops oversample."""
    scale: Float[np.ndarray, " 2"] = np.ones(2)
    """Converts the pixels of the stored image to those of `image`, along x and y."""


def resize_example(example: Example, size: tuple[int, int], *, gsd: float | None) -> Example:
    """Returns `example` resized to the width and height `size`, at which it has the given `gsd`."""
    scale = np.array(size) / np.array(example.image.shape[1::-1])
    image = np.asarray(cv2.resize(example.image, size, interpolation=cv2.INTER_AREA), np.uint8)
    boxes = transform_boxes(example.labels.boxes, np.column_stack([np.diag(scale), [0, 0]]))
    labels = example.labels.replace_boxes(boxes)
    return Example(image, labels, gsd, hard_examples=example.hard_examples * scale, scale=scale)


def _sample_crop_centre(
    example: Example, half_size: float, config: AugmentConfig, rng: np.random.Generator
) -> Float[np.ndarray, " 2"]:
    """Returns the centre of a crop that extends `half_size` pixels of the image to each side."""
    image_size = np.array(example.image.shape[1::-1])
    vehicles = example.labels.boxes[~example.labels.ignore]
    margin = np.minimum(0.9 * half_size, image_size / 2)
    if example.gsd is None:
        centre = rng.uniform(margin, image_size - margin)
    elif len(example.hard_examples) and rng.random() < config.near_mistake:
        centre = rng.choice(example.hard_examples) + rng.uniform(-0.6, 0.6, 2) * half_size
    elif len(vehicles) and rng.random() < config.near_vehicle:
        centre = vehicles[rng.integers(len(vehicles)), :2] + rng.uniform(-0.7, 0.7, 2) * half_size
    else:
        centre = rng.uniform(0, image_size)
    return np.clip(centre, margin, image_size - margin)


def _sample_rotation_and_flip(rng: np.random.Generator) -> Float[np.ndarray, "2 2"]:
    angle = rng.uniform(0, math.tau)
    flip_sign = rng.choice([-1, 1])
    if rng.random() < 0.25:  # Roofs and roads that are aligned with the pixel grid look different.
        angle = rng.integers(4) * math.pi / 2
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos * flip_sign, -sin], [sin * flip_sign, cos]])


def _sample_crop_transform(
    example: Example, scale: float, config: AugmentConfig, rng: np.random.Generator
) -> Float[np.ndarray, "2 3"]:
    """Returns a random affine transform from the image to a crop, which enlarges by about `scale`."""
    scale *= config.zoom ** rng.uniform(-1, 1)
    centre = _sample_crop_centre(example, config.crop_size / 2 / scale, config, rng)
    linear = scale * (_sample_rotation_and_flip(rng) if config.turn else np.eye(2))
    return np.column_stack([linear, config.crop_size / 2 - linear @ centre])


def augment_appearance(image: RgbImage, config: AugmentConfig, rng: np.random.Generator) -> RgbImage:
    """Applies shadow and photometric augmentation to `image`, with the probabilities in `config`."""
    if config.shade and rng.random() < config.shade:
        image = add_shadow(image, rng)
    if rng.random() < config.restyle:
        image = jitter_photometry(image, rng)
    return image


def _pad_labels(labels: WeakLabels, row_count: int) -> dict[str, np.ndarray]:
    """Returns the fields of `Targets`, padded to `row_count` rows."""

    def pad_column(column: np.ndarray, dtype: type) -> np.ndarray:
        padded: np.ndarray = np.zeros((row_count, *column.shape[1:]), dtype)
        padded[: len(column)] = column
        return padded

    return {
        "boxes": pad_column(labels.boxes, np.float32),
        "classes": pad_column(labels.classes, np.int32),
        "front_known": pad_column(labels.front_known, bool),
        "ignore": pad_column(labels.ignore, bool),
        "valid": np.arange(row_count) < len(labels),
        "is_extent": pad_column(labels.is_extent, bool),
        "class_known": pad_column(labels.class_known, bool),
    }


def _select_visible_labels(labels: WeakLabels, crop_size: int) -> WeakLabels:
    """Returns the `labels` that reach into the crop, ignored ones last. Those centred outside it are ignored."""
    distance_outside = np.abs(labels.boxes[:, :2] - crop_size / 2).max(axis=1) - crop_size / 2
    is_degenerate = labels.boxes[:, 2:4].min(axis=1) <= 0
    labels = dataclasses.replace(labels, ignore=labels.ignore | (distance_outside > 0))
    labels = labels[(distance_outside < labels.boxes[:, 2] / 3) & ~is_degenerate]
    return labels[np.argsort(labels.ignore, kind="stable")]


def sample_training_crop(
    example: Example, rng: np.random.Generator, *, gsd: float | None, config: AugmentConfig
) -> dict[str, Any]:
    """Returns one row of a batch: `image` and the fields of `Targets`.

    A box that is partly outside the crop keeps its size and angle. If its centre is outside, it is ignored.

    Args:
        example: The image to crop.
        rng: The source of every random draw.
        gsd: The crop's approximate metres per pixel. If it is None, the whole image is resized to the crop.
        config: The crop size and the strength of the augmentations.
    """
    if gsd is None or example.gsd is None:
        example = resize_example(example, (config.crop_size, config.crop_size), gsd=None)
        scale = 1.0
    else:
        scale = example.gsd / gsd
    matrix = _sample_crop_transform(example, scale, config, rng)
    fill_value = int(rng.choice([0, FILL_VALUE, FILL_VALUE, 255]))
    image = warp_image(example.image, matrix, config.crop_size, fill=fill_value)
    image = augment_appearance(image, config, rng)

    labels = WeakLabels.from_labels(example.labels).replace_boxes(transform_boxes(example.labels.boxes, matrix))
    labels = _select_visible_labels(labels, config.crop_size)
    for corners in box_corners(labels.boxes[config.max_labels :]):
        cv2.fillConvexPoly(image, np.round(to_opencv_coordinates(corners)).astype(np.int32), (FILL_VALUE,) * 3)
    return {"image": image, **_pad_labels(labels[: config.max_labels], config.max_labels)}
