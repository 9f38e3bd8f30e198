"""Synthetic drone video of a crossroads, with exact ground truth."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from ossd_jax.errors import InputError
from ossd_jax.geometry.boxes import box_corners, transform_boxes
from ossd_jax.imaging.warping import warp_image
from ossd_jax.records import Labels
from ossd_jax.scenes.layout import generate_junction_layout
from ossd_jax.scenes.scenery import draw_scenery
from ossd_jax.scenes.traffic import simulate_traffic
from ossd_jax.scenes.vehicles import draw_vehicles

_DRIFT_METRES = 4.0
_YAW_RATE_RANGE = (2.0, 5.0)
"""Degrees per second."""
_MAX_CLIMB_RATIO = 1.2
_SHAKE_METRES = 0.04
_BRIDGE_BOX = (24.0, 0.0, 6.0, 15.0, 0.0)
"""A footbridge that is wider than a car is long, over the arm along +x."""
_BRIDGE_COLOUR = (158, 150, 140)


class FrameLabels(NamedTuple):
    """The vehicles whose centres are in one frame, including occluded ones."""

    ids: Int[np.ndarray, " n"]
    labels: Labels
    """In the frame's pixels. Vehicles truncated by the edge have `ignore` set."""
    speeds: Float[np.ndarray, " n"]


class SyntheticVideo:
    """A signalled crossroads with queues, parked vehicles and a footbridge, seen from a moving drone.

    Args:
        seed: Determines the video.
        size: The width and height in pixels.
        gsd: The metres per pixel of the first frame. The drone climbs, so that of the last is 20% larger.
        duration: The length in seconds.
        fps: Frames per second.

    Attributes:
        times: The time of each frame.
        ground_boxes: [frames, vehicles, 5] boxes in metres from the junction, NaN where a vehicle is absent.
        speeds: [frames, vehicles] metres per second.
        classes: The index into `CLASS_NAMES` of each vehicle.
        ground_to_frame: [frames, 2, 3] affine transforms from those metres to pixels.
        orthophoto: The scene at `gsd` without the moving vehicles and the bridge, centred on the junction.
    """

    def __init__(
        self, seed: int, *, size: tuple[int, int] = (960, 540), gsd: float = 0.1, duration: float = 20, fps: float = 25
    ) -> None:
        if not all(0 < value < math.inf for value in (*size, gsd, duration, fps)):
            raise InputError(f"size, gsd, duration and fps must be positive, got {size}, {gsd}, {duration}, {fps}")
        self.size = size
        self.times = np.arange(math.ceil(duration * fps)) / fps
        self._seed = seed
        rng = np.random.default_rng(seed)
        self.ground_to_frame = self._sample_camera_path(rng, gsd=gsd, duration=duration)

        radius = _MAX_CLIMB_RATIO * math.hypot(*size) * gsd / 2 + 2 * _DRIFT_METRES
        layout = generate_junction_layout(rng, max(radius, 45))
        shadow_angle = rng.uniform(0, math.tau)
        self._shadow = rng.uniform(0.2, 0.6) * np.array([math.cos(shadow_angle), math.sin(shadow_angle)])
        orthophoto_size = 2 * math.ceil(radius / gsd)
        to_orthophoto = np.array([[1 / gsd, 0, orthophoto_size / 2], [0, 1 / gsd, orthophoto_size / 2]])
        self._orthophoto_to_ground = np.linalg.inv(np.vstack([to_orthophoto, [0, 0, 1]]))
        scenery = draw_scenery(layout, to_orthophoto, size=(orthophoto_size,) * 2, shadow=self._shadow, rng=rng)
        parked_boxes = np.array(layout.vehicles).reshape(-1, 5)
        is_clear = (
            np.abs(parked_boxes[:, :2] - _BRIDGE_BOX[:2]) > np.array(_BRIDGE_BOX[2:4]) / 2 + parked_boxes[:, 2:3] / 2
        )
        parked_boxes, parked_classes = (
            parked_boxes[is_clear.any(axis=1)],
            np.array(layout.classes, int)[is_clear.any(axis=1)],
        )
        self.orthophoto = draw_vehicles(
            scenery, transform_boxes(parked_boxes, to_orthophoto), parked_classes, seed=rng, shadow=tuple(self._shadow)
        )

        traffic = simulate_traffic(rng, duration=duration, radius=radius + 20)
        boxes, speeds = zip(*(vehicle.get_states(self.times) for vehicle in traffic), strict=True)
        self._moving_count = len(traffic)
        self.ground_boxes = np.hstack([np.stack(boxes, axis=1), np.tile(parked_boxes, (len(self.times), 1, 1))])
        self.speeds = np.hstack([np.stack(speeds, axis=1), np.zeros((len(self.times), len(parked_boxes)))])
        self.classes = np.concatenate([[vehicle.class_index for vehicle in traffic], parked_classes])

    def _sample_camera_path(
        self, rng: np.random.Generator, *, gsd: float, duration: float
    ) -> Float[np.ndarray, "frames 2 3"]:
        times = self.times[:, None]
        drift = _DRIFT_METRES * np.sin(times * rng.uniform(0.15, 0.4, 2) + rng.uniform(0, math.tau, 2))
        centres = drift + _SHAKE_METRES * np.sin(times * rng.uniform(6, 12, 2))
        yaws = rng.uniform(0, math.tau) + rng.choice([-1, 1]) * np.radians(rng.uniform(*_YAW_RATE_RANGE)) * self.times
        gsds = gsd * _MAX_CLIMB_RATIO ** (self.times / duration)
        linear = np.array([[np.cos(yaws), -np.sin(yaws)], [np.sin(yaws), np.cos(yaws)]]) / gsds
        translations = np.divide(self.size, 2) - np.einsum("ijn,nj->ni", linear, centres)
        return np.concatenate([linear.transpose(2, 0, 1), translations[..., None]], axis=-1)

    def get_labels(self, index: int) -> FrameLabels:
        """Returns the ground truth of the frame `index`."""
        boxes = transform_boxes(self.ground_boxes[index], self.ground_to_frame[index])
        ids = np.flatnonzero(((boxes[:, :2] >= 0) & (boxes[:, :2] <= self.size)).all(axis=1))
        corners = box_corners(boxes[ids])
        is_inside = ((corners >= 0) & (corners <= self.size)).all(axis=(1, 2))
        labels = Labels(boxes[ids], self.classes[ids], front_known=np.ones(len(ids), bool), ignore=~is_inside)
        return FrameLabels(ids, labels, self.speeds[index, ids])

    def draw_frame(self, index: int) -> UInt8[np.ndarray, "height width 3"]:
        """Returns the frame `index` as RGB."""
        to_frame = self.ground_to_frame[index]
        image = warp_image(self.orthophoto, to_frame @ self._orthophoto_to_ground, max(self.size))
        image = np.ascontiguousarray(image[: self.size[1], : self.size[0]])
        shadow = to_frame[:, :2] @ self._shadow / np.linalg.norm(to_frame[0, :2])
        boxes = transform_boxes(self.ground_boxes[index, : self._moving_count], to_frame)
        for vehicle in np.flatnonzero(np.isfinite(boxes[:, 0])).tolist():
            box = boxes[vehicle]
            start, stop = np.clip([box[:2] - box[2], box[:2] + box[2]], 0, self.size).astype(int)
            window = image[start[1] : stop[1], start[0] : stop[0]]
            if window.size:
                # Each vehicle has its own generator, so that it looks the same in every frame.
                rng = np.random.default_rng([self._seed, vehicle])
                window_box = box - (*start, 0, 0, 0)
                window[:] = draw_vehicles(window, window_box, self.classes[vehicle], seed=rng, shadow=tuple(shadow))
        bridge = box_corners(transform_boxes(np.array(_BRIDGE_BOX), to_frame))
        cv2.fillConvexPoly(image, np.round((bridge - 0.5) * 16).astype(np.int32), _BRIDGE_COLOUR, cv2.LINE_AA, 4)
        return image
