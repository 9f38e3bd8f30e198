"""Copies of training images with what the sources lack: road markings, captions and isolated buses."""

import dataclasses
import math
import string
from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike

from ossd_jax.geometry.boxes import box_corners, to_box_frame
from ossd_jax.imaging.warping import to_opencv_coordinates
from ossd_jax.records import Labels
from ossd_jax.training.augment import Example
from ossd_jax.training.examples import ExampleRef
from ossd_jax.training.weak_labels import WeakLabels

type Image = UInt8[np.ndarray, "height width 3"]

_MAX_DONOR_GSD = 0.17
_LARGE_VEHICLE_METRES = 7.0
_PAINT_COLOURS = np.array([(235, 235, 235)] * 3 + [(230, 200, 70), (170, 70, 60)])
_TEXT_COLOURS = [(255, 255, 255)] * 3 + [(0, 0, 0), (255, 230, 0), (230, 30, 30)]
_CHARACTERS = list(string.ascii_letters + string.digits * 3 + "    :/.")


def _blend_images(foreground: Image, background: Image, alpha: Float[np.ndarray, "height width"]) -> Image:
    alpha = alpha.astype(np.float32)
    return np.asarray(cv2.blendLinear(foreground, background, alpha, 1 - alpha), np.uint8)


def _rasterize_boxes(boxes: Float[np.ndarray, "n 5"], shape: tuple[int, ...]) -> Float[np.ndarray, "height width"]:
    mask = np.zeros(shape[:2], np.uint8)
    for corners in np.round(to_opencv_coordinates(box_corners(boxes)) * 16).astype(np.int32):
        cv2.fillConvexPoly(mask, corners, (255,), shift=4)
    return cv2.GaussianBlur(mask, (3, 3), 0.6) / np.float32(255)


def _replace_image(example: Example, image: Image, *, hard_examples: ArrayLike) -> Example:
    points = np.concatenate([example.hard_examples, np.reshape(hard_examples, (-1, 2))])
    return example._replace(image=image, hard_examples=points)


def _select_rotated_labels(labels: Labels) -> WeakLabels:
    weak_labels = WeakLabels.from_labels(labels)
    return weak_labels[~weak_labels.ignore & ~weak_labels.is_extent & (weak_labels.boxes[:, 2:4].min(axis=1) > 0)]


def draw_road_markings(example: Example, rng: np.random.Generator) -> Example:
    """Paints zebra crossings, hatching and lane lines on the ground of `example`, mostly under its vehicles."""
    assert example.gsd
    vehicles = example.labels.boxes
    stripes, centres = [], []
    for _ in range(rng.integers(2, 7)):
        centre, angle = rng.uniform(0, example.image.shape[1::-1]), rng.uniform(0, math.tau)
        if len(vehicles) and rng.random() < 0.7:
            vehicle = rng.choice(vehicles)
            centre = vehicle[:2] + rng.normal(0, 1.2 / example.gsd, 2)
            angle = vehicle[4] + rng.choice([0, 0, 0, math.pi / 2, math.pi / 4]) + rng.normal(0, 0.15)
        centres.append(centre)
        is_crossing = rng.random() < 0.7
        length = rng.uniform(2.5, 8) / example.gsd
        width = (rng.uniform(0.35, 0.6) if is_crossing else rng.uniform(0.12, 0.25)) / example.gsd
        spacing = width * rng.uniform(1.9, 2.5) if is_crossing else rng.uniform(1, 3) / example.gsd
        count = rng.integers(6, 20)
        for offset in (np.arange(count) - count / 2) * spacing:
            x, y = centre + offset * np.array([-math.sin(angle), math.cos(angle)])
            stripes.append([x, y, length, width, angle])
    alpha = _rasterize_boxes(np.array(stripes), example.image.shape) * rng.uniform(0.45, 0.95)
    alpha *= 1 - _rasterize_boxes(vehicles * [1, 1, 0.95, 0.88, 1], example.image.shape)
    colour = rng.choice(_PAINT_COLOURS) * np.clip(example.image[::8, ::8].mean() / 100, 0.4, 1)
    paint = np.tile(colour.astype(np.uint8), (*example.image.shape[:2], 1))
    return _replace_image(example, _blend_images(paint, example.image, alpha), hard_examples=centres)


def draw_captions(example: Example, rng: np.random.Generator) -> Example:
    """Prints random text over `example`, as watermarks, timestamps and road lettering do."""
    assert example.gsd
    image, origins = example.image.copy(), []
    for _ in range(rng.integers(2, 8)):
        text = "".join(rng.choice(_CHARACTERS, rng.integers(2, 20)))
        origin = rng.integers(0, image.shape[1::-1]).tolist()
        origins.append(origin)
        font, thickness = int(rng.choice([0, 2, 3, 4])), int(rng.integers(1, 4))
        scale = math.exp(rng.uniform(math.log(1), math.log(5))) / example.gsd / 22
        if rng.random() < 0.3:
            cv2.putText(image, text, [origin[0] + 2, origin[1] + 2], font, scale, (0, 0, 0), thickness, cv2.LINE_AA)
        colour = _TEXT_COLOURS[rng.integers(len(_TEXT_COLOURS))]
        cv2.putText(image, text, origin, font, scale, colour, thickness, cv2.LINE_AA)
    alpha = rng.uniform(0.6, 1) * (1 - 0.7 * _rasterize_boxes(example.labels.boxes, image.shape))
    return _replace_image(example, _blend_images(image, example.image, alpha), hard_examples=origins)


def _paste_vehicle(image: Image, box: np.ndarray, *, donor: Image, donor_box: np.ndarray, shadow: np.ndarray) -> None:
    """Warps the pixels of `donor_box` onto `box` in `image`, with a shadow displaced by `shadow` pixels."""
    radius = math.ceil(box[2] / 2 + box[3] + np.abs(shadow).max())
    left, top = np.maximum(box[:2].astype(int) - radius, 0)
    region = image[top : int(box[1]) + radius, left : int(box[0]) + radius]
    rows, columns = np.indices(region.shape[:2], np.float32)
    dx, dy = columns + left + 0.5 - box[0], rows + top + 0.5 - box[1]

    def compute_alpha(dx: np.ndarray, dy: np.ndarray) -> np.ndarray:
        ahead, right = to_box_frame(dx, dy, box[4])
        corner_radius = 0.25 * box[3]
        along = np.maximum(np.abs(ahead) - box[2] / 2 + corner_radius, 0)
        across = np.maximum(np.abs(right) - box[3] / 2 + corner_radius, 0)
        return np.clip(0.5 + (corner_radius - np.hypot(along, across)) / 1.5, 0, 1)

    ahead, right = to_box_frame(dx, dy, box[4])
    source_x, source_y = to_box_frame(ahead * donor_box[2] / box[2], right * donor_box[3] / box[3], -donor_box[4])
    source = to_opencv_coordinates(np.stack([source_x, source_y], axis=-1) + donor_box[:2])
    vehicle = cv2.remap(donor, source.astype(np.float32), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    shaded = _blend_images(region // 2, region, compute_alpha(dx - shadow[0], dy - shadow[1]))
    region[:] = _blend_images(vehicle, shaded, compute_alpha(dx, dy))


def paste_vehicles(example: Example, donors: Sequence[ExampleRef], rng: np.random.Generator) -> Example:
    """Pastes vehicles of `donors` into `example`, on ground of the colour that its own vehicles stand on."""
    assert example.gsd
    image, labels = example.image.copy(), WeakLabels.from_labels(example.labels)
    vehicles = _select_rotated_labels(labels).boxes
    shadow = rng.normal(0, 0.45, 2) / example.gsd
    for _ in range(30 if len(vehicles) and donors else 0):
        # The lane ahead of a vehicle, or behind it, is the likeliest place for more road.
        neighbour = rng.choice(vehicles)
        distance = rng.choice([-1, 1]) * rng.uniform(8, 25) / example.gsd
        centre = neighbour[:2] + distance * np.array([math.cos(neighbour[4]), math.sin(neighbour[4])])
        donor = donors[int(rng.integers(len(donors)))]
        candidates = _select_rotated_labels(donor.labels)
        label = candidates[np.array([np.argmax(candidates.boxes[:, 2] * rng.uniform(0.5, 1, len(candidates)))])]
        size = label.boxes[0, 2:4] * donor.gsd
        if size[0] > _LARGE_VEHICLE_METRES:
            size[0] = min(size[0] * rng.uniform(0.9, 1.45), 19)
        box = np.array([*centre, *size / example.gsd, neighbour[4] + rng.normal(0, 0.1)])
        corners = box_corners(box)
        clearances = np.hypot(*(labels.boxes[:, :2] - centre).T) - (labels.boxes[:, 2] + box[2]) / 2
        if corners.min() < 0 or (corners > image.shape[1::-1]).any() or clearances.min() < 0:
            continue
        ground = image[int(centre[1]), int(centre[0])].astype(int)
        if np.ptp(ground) > 30 or len(labels) >= len(example.labels) + 6:
            continue
        donor_image = donor.load().image
        if rng.random() < 0.25:
            donor_image = np.ascontiguousarray(donor_image[..., ::-1])
        _paste_vehicle(image, box, donor=donor_image, donor_box=label.boxes[0], shadow=shadow)
        labels = WeakLabels.concatenate([labels, label.replace_boxes(box[None])])
    pasted = labels.boxes[len(example.labels) :, :2]
    return _replace_image(example._replace(labels=labels), image, hard_examples=pasted)


def _create_composite(record: ExampleRef, donors: Sequence[ExampleRef], rng: np.random.Generator) -> ExampleRef:
    example = record.load()
    if rng.random() < 0.7:
        example = paste_vehicles(example, donors, rng)
    if rng.random() < 0.6:
        example = draw_road_markings(example, rng)
    if rng.random() < 0.35:
        example = draw_captions(example, rng)
    quality = int(rng.integers(75, 98))
    _, encoded = cv2.imencode(".jpg", example.image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    source = [{"image": encoded.tobytes()}]
    return dataclasses.replace(
        record, source=source, index=0, labels=example.labels, hard_examples=example.hard_examples, sampling_weight=1.0
    )


def create_composites(records: Sequence[ExampleRef], *, count: int, seed: int) -> list[ExampleRef]:
    """Returns `count` altered copies of those `records` that have vehicles, held in memory, which depend on `seed`."""
    hosts = [record for record in records if len(_select_rotated_labels(record.labels))]
    if not (count and hosts):
        return []
    donors = [record for record in hosts if record.gsd <= _MAX_DONOR_GSD]
    weights = np.array([record.sampling_weight / record.gsd for record in hosts], float)
    rng = np.random.default_rng(seed)
    indices = rng.choice(len(hosts), count, p=weights / weights.sum())
    return [_create_composite(hosts[index], donors, rng) for index in indices]
