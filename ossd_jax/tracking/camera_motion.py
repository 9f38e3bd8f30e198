"""Estimates the camera's motion from the background, as a homography from each frame to the first.

A frame is registered to a keyframe and not to its predecessor, so error accumulates only when the keyframe is
replaced, which a hover seldom needs. The frame is first warped by the predicted motion, so that sparse optical flow
measures only a small residual however far the camera has turned or climbed.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from ossd_jax.geometry.boxes import box_corners
from ossd_jax.imaging.registration import detect_features, register_features
from ossd_jax.tracking.homography import compute_scale, create_scaling, get_frame_corners, is_in_frame, project_points

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

type _Homography = Float[np.ndarray, "3 3"]
type _Grey = UInt8[np.ndarray, "height width"]

_WORKING_PIXELS = 640 * 360
_GRID_CELL_COUNT = 200
"""A keyframe has at most one corner per cell, so that a textured roof cannot outvote the ground."""
_MIN_CORNER_RESPONSE = 1e-4
_FLOW_WINDOW = 13
_INLIER_DISTANCE = 0.7
_MIN_INLIERS = 12
_MIN_INLIER_FRACTION = 0.2
_RENEWAL_INLIER_RATIO = 0.5
"""The fraction of a keyframe's first inlier count below which it is replaced."""
_MAX_KEYFRAME_LOG_SCALE = 0.25
_ROAD_RADIUS_WIDTHS = 3.0
_ROAD_WEIGHT = 3
"""The weight of a corner near a vehicle, which is more likely than another to lie in the plane of the road."""
_MAX_CLOSURE_DISTANCE = 2.0
_RECOVERY_SECONDS = 2.0
_FADE_IN_SECONDS = 0.5
"""A keyframe from this early may be too dark to match. Losing it starts no new shot."""
_RELAXATION_FRAME_WIDTHS = 2.0
_OPENCV_TO_PIXELS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


class CameraPose(NamedTuple):
    """The registration of one frame."""

    to_first_frame: _Homography
    shot: int
    """0 if the frame is registered to the first one. Each loss of registration, as at a cut, starts another shot."""


@dataclasses.dataclass
class _Keyframe:
    image: _Grey
    corners: Float[np.ndarray, "n 2"]
    weights: np.ndarray
    pose: _Homography
    shot: int
    first_inlier_count: int | None = None


class _Registration(NamedTuple):
    pose: _Homography
    inlier_count: int


def _select_corners(image: _Grey, is_vehicle: np.ndarray) -> Float[np.ndarray, "n 2"]:
    """Returns the strongest corner of each grid cell of `image`, outside the mask `is_vehicle`."""
    border = _FLOW_WINDOW // 2 + 1
    response = np.where(is_vehicle, 0, cv2.cornerMinEigenVal(image, 5))[border:-border, border:-border]
    cell_size = max(int(math.sqrt(response.size / _GRID_CELL_COUNT)), 1)
    row_count, column_count = (length // cell_size for length in response.shape)
    cells = response[: row_count * cell_size, : column_count * cell_size]
    cells = cells.reshape(row_count, cell_size, column_count, cell_size).swapaxes(1, 2)
    cells = cells.reshape(row_count, column_count, cell_size**2)
    rows, columns = np.nonzero(cells.max(axis=-1) > _MIN_CORNER_RESPONSE)
    y, x = np.divmod(cells[rows, columns].argmax(axis=-1), cell_size)
    return (np.column_stack([columns * cell_size + x, rows * cell_size + y]) + border).astype(np.float32)


def _fit_homography(
    source: Float[np.ndarray, "n 2"], target: Float[np.ndarray, "n 2"], weights: np.ndarray, size: tuple[int, int]
) -> tuple[_Homography, int] | None:
    """Returns the robust fit from `source` to `target` in an image of `size`, and its inlier count."""
    repeated = source.repeat(weights, axis=0), target.repeat(weights, axis=0)
    matrix, _ = cv2.findHomography(*repeated, cv2.RANSAC, _INLIER_DISTANCE, maxIters=500, confidence=0.999)
    if matrix is None:
        return None
    is_inlier = np.linalg.norm(project_points(source, matrix) - target, axis=1) < _INLIER_DISTANCE
    inlier_count = int(is_inlier.sum())
    if inlier_count < max(_MIN_INLIERS, _MIN_INLIER_FRACTION * len(source)):
        return None
    # Perspective is unconstrained by corners along a strip, such as a bridge over water.
    if np.linalg.eigvalsh(np.cov(source[is_inlier].T))[0] < (0.1 * min(size)) ** 2:
        similarity, _ = cv2.estimateAffinePartial2D(source[is_inlier], target[is_inlier], method=cv2.LMEDS)
        matrix = np.vstack([similarity, [0, 0, 1]])
    return np.asarray(matrix, float), inlier_count


def _match_exposure(image: _Grey, reference: _Grey, points: Float[np.ndarray, "n 2"]) -> _Grey:
    """Gives `image` the mean and contrast that `reference` has around `points`, since optical flow assumes both."""
    offsets = np.array([[-5, -5], [5, -5], [-5, 5], [5, 5], [0, 0]])
    x, y = (points[:, None] + offsets).astype(int).reshape(-1, 2).T
    values, reference_values = image[y, x], reference[y, x]
    gain = np.clip(reference_values.std() / max(values.std(), 1), 0.25, 4)
    table = (np.arange(256) - values.mean()) * gain + reference_values.mean()
    return np.asarray(cv2.LUT(image, table.round().clip(0, 255).astype(np.uint8)), np.uint8)


def _register_by_flow(keyframe: _Keyframe, image: _Grey, predicted_pose: _Homography) -> _Registration | None:
    size = (image.shape[1], image.shape[0])
    to_keyframe = np.linalg.solve(keyframe.pose, predicted_pose)
    is_visible = is_in_frame(
        project_points(keyframe.corners, np.linalg.inv(to_keyframe)), size, margin=_FLOW_WINDOW / 2
    )
    corners = keyframe.corners[is_visible]
    if len(corners) < _MIN_INLIERS:
        return None
    warped = np.asarray(cv2.warpPerspective(image, to_keyframe, size, borderMode=cv2.BORDER_REPLICATE), np.uint8)
    warped = _match_exposure(warped, keyframe.image, corners)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.02)
    matches, status, _ = cv2.calcOpticalFlowPyrLK(
        keyframe.image, warped, corners, corners.copy(), winSize=(_FLOW_WINDOW,) * 2, maxLevel=2, criteria=criteria
    )
    is_matched = status.ravel() > 0
    if is_matched.sum() < _MIN_INLIERS:
        return None
    fit = _fit_homography(matches[is_matched], corners[is_matched], keyframe.weights[is_visible][is_matched], size)
    return _Registration(keyframe.pose @ fit[0] @ to_keyframe, fit[1]) if fit else None


def _register_by_descriptors(keyframe: _Keyframe, image: _Grey) -> _Registration | None:
    """Registers `image` without a prediction, after a motion that is too abrupt for optical flow."""
    source, target = (detect_features(grey, method="orb", max_count=500) for grey in (image, keyframe.image))
    coarse = register_features(source, target, min_inliers=_MIN_INLIERS)
    return _register_by_flow(keyframe, image, keyframe.pose @ coarse.matrix) if coarse else None


class CameraMotionEstimator:
    """Registers the frames of a video whose width and height are `frame_size`, in order.

    For each frame, call `register_frame`, and then `update_keyframe` with the vehicles in it.
    """

    def __init__(self, frame_size: tuple[int, int]) -> None:
        scale_factor = min(math.sqrt(_WORKING_PIXELS / math.prod(frame_size)), 1)
        self.working_size = (max(round(frame_size[0] * scale_factor), 32), max(round(frame_size[1] * scale_factor), 32))
        self.featureless_count = 0
        """The number of frames that had too little background texture, for which the camera is taken to be still."""
        # Poses are kept in OpenCV's coordinates at the working size.
        self._to_frame = create_scaling(np.divide(frame_size, self.working_size)) @ _OPENCV_TO_PIXELS
        self._corners = get_frame_corners(self.working_size)
        self._pose = np.eye(3)
        self._velocity = np.zeros((3, 3))
        self._time = 0.0
        self._shot = self._shot_count = 0
        self._image = np.zeros((0, 0), np.uint8)
        self._keyframe: _Keyframe | None = None
        self._first_keyframe: _Keyframe | None = None
        self._lost_keyframe: _Keyframe | None = None
        self._loss_time = -math.inf
        self._needs_keyframe = True

    def register_frame(self, rgb: UInt8[np.ndarray, "height width 3"], time: float) -> CameraPose:
        """Returns the pose of the frame at `time` seconds. `rgb` is that frame at any scale."""
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        if grey.shape[1] > 1.2 * self.working_size[0]:
            grey = cv2.blur(grey, (3, 3))
        self._image = np.asarray(cv2.resize(grey, self.working_size), np.uint8)
        elapsed, self._time = time - self._time, time
        previous_pose, previous_shot = self._pose, self._shot
        if not self._recover_lost_shot() and self._keyframe:
            self._follow_keyframe(self._keyframe, self._pose @ (np.eye(3) + self._velocity * elapsed))
        self._pose = self._pose / self._pose[2, 2]
        step = np.linalg.solve(previous_pose, self._pose)
        is_continuous = elapsed > 0 and self._shot == previous_shot
        self._velocity = (step / step[2, 2] - np.eye(3)) / elapsed if is_continuous else np.zeros((3, 3))
        if is_continuous and self._keyframe and self._keyframe is not self._first_keyframe:
            self._relax_perspective(self._keyframe, step)
        return CameraPose(self._to_frame @ self._pose @ np.linalg.inv(self._to_frame), self._shot)

    def update_keyframe(self, vehicle_boxes: Float[np.ndarray, "n 5"]) -> None:
        """Makes the last frame the keyframe if one is due. `vehicle_boxes`, in its pixels, are not background."""
        if not self._needs_keyframe:
            return
        to_working = np.linalg.inv(self._to_frame)
        padded_boxes = vehicle_boxes + vehicle_boxes[:, 3:4] * [0, 0, 1, 1, 0]
        is_vehicle = np.zeros_like(self._image)
        for outline in project_points(box_corners(padded_boxes), to_working):
            cv2.fillConvexPoly(is_vehicle, outline.round().astype(np.int32), (1,))
        corners = _select_corners(self._image, is_vehicle)
        if len(corners) < 2 * _MIN_INLIERS:
            self._keyframe = None
            self.featureless_count += 1
            return
        distances = np.linalg.norm(project_points(corners, self._to_frame)[:, None] - vehicle_boxes[:, :2], axis=-1)
        is_near_vehicle = (distances < _ROAD_RADIUS_WIDTHS * vehicle_boxes[:, 3]).any(axis=1)
        weights = np.where(is_near_vehicle, _ROAD_WEIGHT, 1)
        self._keyframe = _Keyframe(self._image, corners, weights, self._pose, self._shot)
        self._first_keyframe = self._first_keyframe or self._keyframe
        self._needs_keyframe = False

    def _follow_keyframe(self, keyframe: _Keyframe, predicted_pose: _Homography) -> None:
        registration = _register_by_flow(keyframe, self._image, predicted_pose)
        if registration is None or not self._is_sufficient(keyframe, registration):
            candidates = [registration, _register_by_descriptors(keyframe, self._image)]
            registration = max(filter(None, candidates), key=lambda candidate: candidate.inlier_count, default=None)
        if registration is None and self._time < _FADE_IN_SECONDS:
            self._first_keyframe, self._needs_keyframe = None, True
            return
        if registration is None:
            if self._time - self._loss_time > _RECOVERY_SECONDS:
                self._lost_keyframe, self._loss_time = keyframe, self._time
            self._shot_count += 1
            self._shot = self._shot_count
            self._needs_keyframe = True
            return
        self._pose = registration.pose
        keyframe.first_inlier_count = keyframe.first_inlier_count or registration.inlier_count
        if not self._is_sufficient(keyframe, registration):
            self._needs_keyframe = not self._return_to_first_keyframe()

    def _is_sufficient(self, keyframe: _Keyframe, registration: _Registration) -> bool:
        scale = compute_scale(np.linalg.solve(keyframe.pose, registration.pose), self.working_size)
        min_inlier_count = _RENEWAL_INLIER_RATIO * (keyframe.first_inlier_count or len(keyframe.corners))
        return registration.inlier_count >= min_inlier_count and abs(math.log(scale)) < _MAX_KEYFRAME_LOG_SCALE

    def _return_to_first_keyframe(self) -> bool:
        """Cancels the accumulated error if the first view is back, unless the jump would register as motion."""
        keyframe = self._first_keyframe
        if keyframe is None or keyframe is self._keyframe or keyframe.shot != self._shot:
            return False
        registration = _register_by_flow(keyframe, self._image, self._pose)
        if registration is None or not self._is_sufficient(keyframe, registration):
            return False
        jump = project_points(self._corners, registration.pose) - project_points(self._corners, self._pose)
        if np.abs(jump).max() > _MAX_CLOSURE_DISTANCE:
            return False
        self._keyframe, self._pose = keyframe, registration.pose
        return True

    def _recover_lost_shot(self) -> bool:
        """Resumes the shot that a flash or a few corrupt frames interrupted."""
        keyframe = self._lost_keyframe
        if keyframe is None or self._time - self._loss_time > _RECOVERY_SECONDS:
            return False
        registration = _register_by_descriptors(keyframe, self._image)
        if registration is None:
            return False
        self._keyframe, self._pose, self._shot = keyframe, registration.pose, keyframe.shot
        self._lost_keyframe, self._loss_time, self._needs_keyframe = None, -math.inf, False
        return True

    def _relax_perspective(self, keyframe: _Keyframe, step: _Homography) -> None:
        """Pulls the pose towards a similarity as the camera travels, since chained perspective errors diverge."""
        centre = self._corners.mean(axis=0)
        distance = np.linalg.norm(project_points(centre, step) - centre)
        fraction = min(distance / (_RELAXATION_FRAME_WIDTHS * max(self.working_size)), 1)
        source = (self._corners - centre) @ [1, 1j]
        target = project_points(self._corners, self._pose) @ [1, 1j]
        similar = target.mean() + source * np.vdot(source, target) / np.vdot(source, source)
        relaxed = target + fraction * (similar - target) - target.mean()
        # Centring keeps float32 precise far from the first frame.
        centred_pose = cv2.getPerspectiveTransform(
            self._corners.astype(np.float32), np.column_stack([relaxed.real, relaxed.imag]).astype(np.float32)
        )
        pose = np.array([[1, 0, target.mean().real], [0, 1, target.mean().imag], [0, 0, 1]]) @ centred_pose
        keyframe.pose = pose @ np.linalg.solve(self._pose, keyframe.pose)
        self._pose = pose
