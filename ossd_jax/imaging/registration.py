"""Feature-based registration of two images: keypoints, descriptor matching and a robust transform.

Points and transforms are in the project's pixel coordinates, whose origin is the corner of the first pixel.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

import cv2
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, UInt8

type FeatureMethod = Literal["sift", "orb"]
type TransformModel = Literal["similarity", "homography"]

_SIFT_CONTRAST_THRESHOLD = 0.015
_ORB_CORNER_THRESHOLD = 7
_CANDIDATE_RATIO = 4
_GRID_SIZE = 8
_MAX_DISTANCE_RATIO = 0.85
"""Lowe's ratio test: the nearest descriptor must be this much nearer than the second nearest."""
_MATCH_BATCH_SIZE = 1024
_RANSAC_ITERATIONS = 5000
_RANSAC_CONFIDENCE = 0.999
_MIN_INLIER_SPREAD = 4.0
"""The inliers' standard deviation along their minor axis, as a multiple of the inlier threshold."""
_MAX_ANISOTROPY = 3.0


class Features(NamedTuple):
    """The keypoints of one image."""

    points: Float[np.ndarray, "n 2"]
    descriptors: UInt8[np.ndarray, "n descriptor_size"]
    method: FeatureMethod
    pixel_size: float
    """The size of a pixel of the downsampled image that was searched, in the units of `points`."""


class Registration(NamedTuple):
    """A transform from a source image to a target image, and the inlier matches that support it."""

    matrix: Float[np.ndarray, "3 3"]
    """For a similarity, `matrix[:2]` is the affine transform that `transform_boxes` takes."""
    source_points: Float[np.ndarray, "inliers 2"]
    target_points: Float[np.ndarray, "inliers 2"]

    def compute_rms_error(self) -> float:
        """Returns the root mean square reprojection error of the inliers, in pixels of the target."""
        residuals = apply_homography(self.matrix, self.source_points) - self.target_points
        return math.sqrt(np.square(residuals).sum(axis=1).mean())


def apply_homography(
    matrix: Float[np.ndarray, "3 3"], points: Float[np.ndarray, "*batch 2"]
) -> Float[np.ndarray, "*batch 2"]:
    """Applies the projective transform `matrix` to `points`."""
    homogeneous = points @ matrix[:, :2].T + matrix[:, 2]
    return np.asarray(homogeneous[..., :2] / homogeneous[..., 2:])


def _select_spread_keypoints(keypoints: list[cv2.KeyPoint], size: tuple[int, int], count: int) -> list[int]:
    """Returns the indices of `count` keypoints: the strongest of each grid cell, then the second strongest, etc."""
    points = np.array([keypoint.pt for keypoint in keypoints])
    responses = np.array([keypoint.response for keypoint in keypoints])
    cells = (points * _GRID_SIZE / size).astype(int) @ [1, _GRID_SIZE]
    order = np.lexsort((-responses, cells))
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    return list(order[np.argsort(ranks, kind="stable")[:count]])


def detect_features(
    image: UInt8[np.ndarray, "height width *channels"],
    *,
    mask: Bool[np.ndarray, "height width"] | None = None,
    method: FeatureMethod = "sift",
    max_size: int = 1024,
    max_count: int = 2000,
) -> Features:
    """Returns keypoints that are spread over `image`. A uniform image has none.

    Args:
        image: RGB or grey.
        mask: False where no keypoint may lie, such as on vehicles or nodata.
        method: `sift` tolerates changes of scale, sensor and lighting. `orb` is about ten times as fast.
        max_size: An image with a longer side is downsampled to this. The points are in pixels of `image` regardless.
        max_count: The most keypoints to return.
    """
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.ndim == 3 else image
    original_size = np.array(grey.shape[::-1])
    pixel_size = max(max(grey.shape) / max_size, 1.0)
    width, height = np.maximum(np.round(original_size / pixel_size), 1).astype(int).tolist()
    grey = cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)
    opencv_mask = None
    if mask is not None:
        opencv_mask = cv2.resize(mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    extractor: cv2.Feature2D
    if method == "sift":
        extractor = cv2.SIFT.create(contrastThreshold=_SIFT_CONTRAST_THRESHOLD, enable_precise_upscale=True)
    else:
        extractor = cv2.ORB.create(_CANDIDATE_RATIO * max_count, nlevels=4, fastThreshold=_ORB_CORNER_THRESHOLD)
    keypoints, descriptors = extractor.detectAndCompute(grey, opencv_mask) if min(width, height) > 1 else ((), None)
    if not keypoints or descriptors is None:
        return Features(np.zeros((0, 2)), np.zeros((0, extractor.descriptorSize()), np.uint8), method, pixel_size)
    indices = _select_spread_keypoints(list(keypoints), (width, height), max_count)
    points = (np.array([keypoints[index].pt for index in indices]) + 0.5) * original_size / (width, height)
    return Features(points, descriptors[indices].astype(np.uint8), method, pixel_size)


def _compute_unit_descriptors(features: Features) -> Float[np.ndarray, "n size"]:
    """Returns unit vectors whose squared distance is proportional to the Hamming or squared Hellinger distance."""
    if features.method == "orb":
        vectors = np.unpackbits(features.descriptors, axis=1).astype(np.float32) - 0.5
    else:
        vectors = np.sqrt(features.descriptors, dtype=np.float32)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6))


def match_features(source: Features, target: Features) -> Int[np.ndarray, "matches 2"]:
    """Returns the (`source` index, `target` index) of each unambiguous match. No keypoint is matched twice."""
    if not len(source.points) or len(target.points) < 2:
        return np.zeros((0, 2), int)
    source_vectors = _compute_unit_descriptors(source)
    target_vectors = _compute_unit_descriptors(target)
    nearest = np.zeros(len(source_vectors), int)
    distances = np.zeros((2, len(source_vectors)))
    for start in range(0, len(source_vectors), _MATCH_BATCH_SIZE):
        batch = slice(start, start + _MATCH_BATCH_SIZE)
        similarities = source_vectors[batch] @ target_vectors.T
        rows = np.arange(len(similarities))
        nearest[batch] = similarities.argmax(axis=1)
        distances[0, batch] = 1 - similarities[rows, nearest[batch]]
        similarities[rows, nearest[batch]] = -1
        distances[1, batch] = 1 - similarities.max(axis=1)
    max_ratio = _MAX_DISTANCE_RATIO if source.method == "orb" else _MAX_DISTANCE_RATIO**2
    candidates = np.flatnonzero(distances[0] + 1e-5 < max_ratio * distances[1])
    candidates = candidates[np.argsort(distances[0, candidates], kind="stable")]
    matches = np.column_stack([candidates, nearest[candidates]])
    # SIFT puts several keypoints at one position, which must count as one match.
    for side, features in enumerate((source, target)):
        _, first_rows = np.unique(features.points[matches[:, side]], axis=0, return_index=True)
        matches = matches[np.sort(first_rows)]
    return matches


def _is_plausible(registration: Registration, max_error: float) -> bool:
    """Rejects collinear or clustered inliers, reflections and extreme foreshortening."""
    minor_variance = np.linalg.eigvalsh(np.cov(registration.target_points.T))[0]
    if minor_variance < (_MIN_INLIER_SPREAD * max_error) ** 2:
        return False
    probes = registration.source_points[:, None] + np.array([[0, 0], [1, 0], [0, 1]])
    mapped = apply_homography(registration.matrix, probes)
    jacobians = mapped[:, 1:] - mapped[:, :1]
    return bool((np.linalg.det(jacobians) > 0).all() and (np.linalg.cond(jacobians) < _MAX_ANISOTROPY).all())


def estimate_transform(
    source_points: Float[np.ndarray, "n 2"],
    target_points: Float[np.ndarray, "n 2"],
    *,
    model: TransformModel = "similarity",
    max_error: float = 3.0,
    min_inliers: int = 15,
) -> Registration | None:
    """Fits a transform to point matches that include outliers, by RANSAC. The result is deterministic.

    Args:
        source_points: The matched points in the source image.
        target_points: The corresponding points in the target image.
        model: `similarity` is rotation, uniform scale and translation. `homography` also covers a tilted camera.
        max_error: The largest reprojection error of an inlier, in the units of `target_points`.
        min_inliers: The fewest inliers that count as a success.

    Returns:
        The transform, or None if it has too few inliers or is degenerate.
    """
    if len(source_points) < max(min_inliers, 4):
        return None
    points = np.ascontiguousarray(source_points, float), np.ascontiguousarray(target_points, float)
    if model == "similarity":
        matrix, inliers = cv2.estimateAffinePartial2D(
            *points, ransacReprojThreshold=max_error, maxIters=_RANSAC_ITERATIONS, confidence=_RANSAC_CONFIDENCE
        )
    else:
        matrix, inliers = cv2.findHomography(
            *points, cv2.USAC_DEFAULT, max_error, maxIters=_RANSAC_ITERATIONS, confidence=_RANSAC_CONFIDENCE
        )
    if matrix is None or not np.isfinite(matrix).all() or np.count_nonzero(inliers) < max(min_inliers, 4):
        return None
    is_inlier = inliers.ravel() > 0
    homography = np.vstack([matrix, [0, 0, 1]])[:3]
    registration = Registration(homography, points[0][is_inlier], points[1][is_inlier])
    return registration if _is_plausible(registration, max_error) else None


def register_features(
    source: Features,
    target: Features,
    *,
    model: TransformModel = "similarity",
    max_error: float = 3.0,
    min_inliers: int = 15,
) -> Registration | None:
    """Returns the transform from the image of `source` to that of `target`, or None if they do not match.

    `max_error` is in pixels of the downsampled target. See `estimate_transform` for `model` and `min_inliers`.
    """
    matches = match_features(source, target)
    return estimate_transform(
        source.points[matches[:, 0]],
        target.points[matches[:, 1]],
        model=model,
        max_error=max_error * target.pixel_size,
        min_inliers=min_inliers,
    )


def register_images(
    source: UInt8[np.ndarray, "_ _ *channels"],
    target: UInt8[np.ndarray, "_ _ *channels"],
    *,
    model: TransformModel = "similarity",
) -> Registration | None:
    """Returns the `model` transform from the image `source` to `target` by SIFT, or None if they do not match."""
    return register_features(detect_features(source), detect_features(target), model=model)
