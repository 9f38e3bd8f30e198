"""Block adjustment: the camera poses that best agree with both the tie points and the recorded metadata.

Each photo has its own sloping ground plane, so that a block can follow terrain. The unknowns are solved together by
sparse Gauss-Newton steps with Cauchy weights. The metadata enter as priors, which also prevent drift.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.formats.photo_georeference import GroundProjection, compute_ground_offsets, undistort_points
from ossd_jax.inference.scanning.photos.tie_points import Photo, PhotoPair

if TYPE_CHECKING:
    from jaxtyping import Complex, Float, Int

# The columns of the parameter array. Position, yaw and tilt are corrections to the recorded pose.
_POSITION = slice(0, 2)
_LOG_HEIGHT = 2
_YAW = 3
_TILT = slice(4, 6)
_SLOPE = slice(6, 8)
_DISTORTION = 8
_PARAMETER_COUNT = 9

# Standard deviations. That of GPS is between the photos of one flight, in metres; a common offset is unobservable.
_GPS_SIGMA = 1.5
_YAW_SIGMA = math.radians(5)
_TILT_SIGMA = math.radians(1.5)
_UNKNOWN_TILT_SIGMA = math.radians(5)
_SLOPE_SIGMA = 0.05
_DISTORTION_SIGMA = 0.03
_UNKNOWN_SIGMA = 100.0
_TIE_SIGMA = 0.003
"""As a fraction of the image's longer side."""
_RELIEF_SIGMA = 0.1
"""The height of a tie point above its photos' ground planes, as a fraction of the cameras' height."""

_MIN_GPS_BASELINE = 20.0
_MAX_GPS_SCALE_ERROR = 0.06
_CAUCHY_SCALE = 2.5
_MAX_ITERATIONS = 20
_TOLERANCE = 1e-3
_MAX_STEP = 0.3
"""In radians or log units, beyond which the linearization does not hold."""
_MAX_SLOPE = 0.3
_DIFFERENCE_STEP = 1e-6


@dataclasses.dataclass(frozen=True)
class Block:
    """Photos that are connected by tie points, or one photo that has none. `pairs` index `photos`."""

    photos: Sequence[Photo]
    pairs: Sequence[PhotoPair]

    def compute_gps_positions(self) -> Complex[np.ndarray, " photos"]:
        """Returns the recorded positions as east + i north, in metres from their mean."""
        lonlat = np.array([photo.lonlat for photo in self.photos])
        positions = compute_ground_offsets(lonlat, lonlat[0]) @ np.array([1, 1j])
        return np.asarray(positions - positions.mean())

    @property
    def has_gps_baseline(self) -> bool:
        """Whether the photos are far enough apart for GPS to determine the block's scale and rotation."""
        distances = np.abs(self.compute_gps_positions())
        is_precise = np.linalg.norm(distances) * _MAX_GPS_SCALE_ERROR > _GPS_SIGMA
        return bool(is_precise and 2 * distances.max() > _MIN_GPS_BASELINE)


def split_into_blocks(photos: Sequence[Photo], pairs: Sequence[PhotoPair]) -> list[Block]:
    """Returns the connected components of `photos`, whose edges are `pairs`."""
    neighbours = collections.defaultdict(list)
    for pair in pairs:
        neighbours[pair.first].append(pair)
        neighbours[pair.second].append(pair)
    visited: set[int] = set()
    blocks = []
    for start in range(len(photos)):
        if start in visited:
            continue
        visited.add(start)
        members = [start]
        for index in members:
            found = {other for pair in neighbours[index] for other in (pair.first, pair.second)} - visited
            visited |= found
            members.extend(sorted(found))
        rows = {index: row for row, index in enumerate(members)}
        block_pairs = [pair for index in members for pair in neighbours[index] if pair.first == index]
        renumbered = [pair._replace(first=rows[pair.first], second=rows[pair.second]) for pair in block_pairs]
        blocks.append(Block([photos[index] for index in members], renumbered))
    return blocks


def _build_homographies(
    parameters: Float[np.ndarray, "photos 9"], rotations: Float[np.ndarray, "photos 3 3"]
) -> Float[np.ndarray, "photos 3 3"]:
    """Returns the transforms from undistorted image points to metres east and north of each GPS position."""
    tilt = np.tile(np.eye(3), (len(parameters), 1, 1))
    tilt[:, :2, 2] = parameters[:, _TILT]
    tilt[:, 2, :2] = -parameters[:, _TILT]
    intersection = np.tile(np.eye(3), (len(parameters), 1, 1))
    intersection[:, 2, :2] = parameters[:, _SLOPE]
    factors = np.exp(parameters[:, _LOG_HEIGHT] + 1j * parameters[:, _YAW])
    similarity = np.tile(np.eye(3), (len(parameters), 1, 1))
    similarity[:, :2, :2] = np.array([[factors.real, -factors.imag], [factors.imag, factors.real]]).transpose(2, 0, 1)
    similarity[:, :2, 2] = parameters[:, _POSITION]
    return np.asarray(similarity @ intersection @ tilt @ rotations)


class _Ties(NamedTuple):
    """All tie points of a block. The leading axis is the two photos of a tie."""

    photo_indices: Int[np.ndarray, "2 ties"]
    points: Float[np.ndarray, "2 ties 2"]
    baselines: Float[np.ndarray, "ties 2"]
    """The second photo's GPS position from the first's, in metres."""
    whitening: Float[np.ndarray, "ties 2 2"]
    """Converts a residual, in metres per metre of height, to standard deviations along and across the baseline."""
    rotations: Float[np.ndarray, "photos 3 3"]

    @classmethod
    def from_block(cls, block: Block, parameters: Float[np.ndarray, "photos 9"]) -> _Ties:
        counts = [len(pair.first_points) for pair in block.pairs]
        indices = np.repeat([(pair.first, pair.second) for pair in block.pairs], counts, axis=0).T
        points = np.concatenate([[pair.first_points, pair.second_points] for pair in block.pairs], axis=1)
        lonlat = np.array([photo.lonlat for photo in block.photos])[indices]
        sigmas = _TIE_SIGMA * np.array([photo.field_of_view for photo in block.photos])[indices].mean(axis=0)
        rotations = np.array([photo.pose.rotation for photo in block.photos])
        # Relief displaces a tie point along the baseline alone. The points' offsets from their cameras give the
        # baseline without the error of GPS, since `parameters` has no position corrections yet.
        ties = cls(indices, points, compute_ground_offsets(lonlat[1], lonlat[0]), np.zeros(0), rotations)
        ground = ties.project_to_ground(parameters) @ np.array([1, 1j])
        parallaxes = (ground[0] - ground[1]) / np.exp(parameters[indices, _LOG_HEIGHT].mean(axis=0))
        along = np.exp(1j * np.angle(parallaxes)) / np.hypot(sigmas, _RELIEF_SIGMA * np.abs(parallaxes))
        across = 1j * np.exp(1j * np.angle(parallaxes)) / sigmas
        return ties._replace(
            whitening=np.array([[along.real, along.imag], [across.real, across.imag]]).transpose(2, 0, 1)
        )

    def project_to_ground(self, parameters: Float[np.ndarray, "photos 9"]) -> Float[np.ndarray, "2 ties 2"]:
        homographies = _build_homographies(parameters, self.rotations)[self.photo_indices]
        rays = undistort_points(self.points, parameters[self.photo_indices, _DISTORTION, None])
        homogeneous = np.einsum("...ij,...j->...i", homographies[..., :2], rays) + homographies[..., 2]
        return np.asarray(homogeneous[..., :2] / homogeneous[..., 2:])

    def linearize_residuals(
        self, parameters: Float[np.ndarray, "photos 9"]
    ) -> tuple[Float[np.ndarray, "ties 2"], Float[np.ndarray, "2 ties 2 9"]]:
        """Returns the residuals in standard deviations, and their derivatives by each photo's parameters."""
        ground = self.project_to_ground(parameters)
        # Dividing by the height removes the incentive to shrink the block.
        whitening = self.whitening / np.exp(parameters[self.photo_indices, _LOG_HEIGHT].mean(axis=0))[:, None, None]
        residuals = np.einsum("tij,tj->ti", whitening, ground[1] + self.baselines - ground[0])
        steps = _DIFFERENCE_STEP * np.eye(_PARAMETER_COUNT)
        differences = np.stack([self.project_to_ground(parameters + step) - ground for step in steps], axis=-1)
        derivatives = whitening @ differences / _DIFFERENCE_STEP
        derivatives[0] *= -1
        derivatives[..., _LOG_HEIGHT] -= residuals / 2
        return residuals, derivatives


def _build_priors(
    block: Block, heights: Float[np.ndarray, " photos"], height_sigma: float
) -> tuple[Float[np.ndarray, "photos 9"], Float[np.ndarray, "photos 9"]]:
    """Returns the means and the standard deviations of the parameters."""
    means = np.zeros((len(block.photos), _PARAMETER_COUNT))
    means[:, _LOG_HEIGHT] = np.log(heights)
    means[:, _DISTORTION] = [photo.pose.distortion for photo in block.photos]
    # Errors of the compass, the take-off height and the lens are common to all photos, so they do not average out.
    common = math.sqrt(len(block.photos))
    sigmas = np.zeros_like(means)
    sigmas[:, _POSITION] = _GPS_SIGMA
    sigmas[:, _LOG_HEIGHT] = min(height_sigma, _UNKNOWN_SIGMA) * common
    sigmas[:, _YAW] = [_YAW_SIGMA * common if photo.pose.has_yaw else _UNKNOWN_SIGMA for photo in block.photos]
    sigmas[:, _TILT] = [[_TILT_SIGMA if photo.pose.has_pitch else _UNKNOWN_TILT_SIGMA] for photo in block.photos]
    sigmas[:, _SLOPE] = _SLOPE_SIGMA
    sigmas[:, _DISTORTION] = _DISTORTION_SIGMA * common
    return means, sigmas


def _initialize_corrections(
    block: Block, means: Float[np.ndarray, "photos 9"], sigmas: Float[np.ndarray, "photos 9"]
) -> Complex[np.ndarray, " photos"]:
    """Returns each photo's height times exp(i yaw correction), by chaining the pairs with the most inliers."""
    from scipy import sparse

    nadir_points = np.array([photo.pose.rotation[2] @ [1, 1j, 0] / photo.pose.rotation[2, 2] for photo in block.photos])
    pairs = {(pair.first, pair.second): pair for pair in block.pairs}
    costs = [1 / pair.inlier_count for pair in pairs.values()]
    graph = sparse.csr_array((costs, tuple(np.array(list(pairs), np.int32).T)), shape=(len(means), len(means)))
    order, parents = sparse.csgraph.breadth_first_order(sparse.csgraph.minimum_spanning_tree(graph), 0, directed=False)
    # In the first photo's image plane, a point p of photo i lies at factors[i] * p + shifts[i].
    factors = np.ones(len(means), complex)
    shifts = np.zeros(len(means), complex)
    for index in order[1:]:
        parent = parents[index]
        if (index, parent) in pairs:
            factor, shift, _ = pairs[index, parent].fit_similarity()
        else:
            factor, shift, _ = pairs[parent, index].fit_similarity()
            factor, shift = 1 / factor, -shift / factor
        factors[index] = factors[parent] * factor
        shifts[index] = factors[parent] * shift + shifts[parent]
    # The conjugate converts the image's y, which points down, to north.
    recorded_directions = np.array([photo.pose.rotation[:2, 0] @ [1, 1j] for photo in block.photos])
    corrections = factors.conj() * np.exp(-1j * np.angle(recorded_directions))
    if block.has_gps_baseline:
        positions = (factors * nadir_points + shifts).conj()
        design = np.column_stack([positions, np.ones(len(positions))])
        return np.asarray(corrections * np.linalg.lstsq(design, block.compute_gps_positions())[0][0])
    log_scale = np.median(means[:, _LOG_HEIGHT] - np.log(np.abs(corrections)))
    rotation = np.angle(np.sum(np.exp(-1j * np.angle(corrections)) / sigmas[:, _YAW] ** 2))
    return np.asarray(corrections * np.exp(log_scale + 1j * rotation))


def _list_unknowns(block: Block) -> Int[np.ndarray, "photos 9"]:
    """Returns the index of each parameter among the unknowns. Photos with the same lens share their distortion."""
    indices = np.arange(len(block.photos) * _PARAMETER_COUNT).reshape(-1, _PARAMETER_COUNT)
    lenses = [(photo.field_of_view, photo.pose.distortion) for photo in block.photos]
    _, first_rows, lens_indices = np.unique(lenses, axis=0, return_index=True, return_inverse=True)
    indices[:, _DISTORTION] = indices[first_rows[lens_indices], _DISTORTION]
    return np.unique(indices, return_inverse=True)[1].reshape(indices.shape)


def _solve_parameters(
    block: Block, means: Float[np.ndarray, "photos 9"], sigmas: Float[np.ndarray, "photos 9"]
) -> Float[np.ndarray, "photos 9"]:
    from scipy import sparse

    corrections = _initialize_corrections(block, means, sigmas)
    parameters = means.copy()
    parameters[:, _LOG_HEIGHT] = np.log(np.abs(corrections))
    parameters[:, _YAW] = np.angle(corrections)
    ties = _Ties.from_block(block, parameters)
    unknowns = _list_unknowns(block)
    tie_rows = np.arange(ties.baselines.size).reshape(1, -1, 2, 1)
    rows, columns = np.broadcast_arrays(tie_rows, unknowns[ties.photo_indices][:, :, None])
    for _ in range(_MAX_ITERATIONS):
        residuals, derivatives = ties.linearize_residuals(parameters)
        errors = np.linalg.norm(residuals, axis=1, keepdims=True)
        root_weights = 1 / np.hypot(1, errors / (_CAUCHY_SCALE * max(np.median(errors), 1)))
        entries = (derivatives * root_weights[..., None]).ravel()
        jacobian = sparse.csr_array((entries, (rows.ravel(), columns.ravel())), (residuals.size, unknowns.max() + 1))

        deviations = parameters - means
        deviations[:, _YAW] = np.angle(np.exp(1j * deviations[:, _YAW]))
        prior_weights = 1 / (sigmas**2 + (deviations / _CAUCHY_SCALE) ** 2)
        hessian = jacobian.T @ jacobian + sparse.diags_array(np.bincount(unknowns.ravel(), prior_weights.ravel()))
        gradient = jacobian.T @ (residuals * root_weights).ravel()
        gradient += np.bincount(unknowns.ravel(), (prior_weights * deviations).ravel())
        # The Hessian is positive definite. Pivoting would undo the ordering that keeps its factors sparse.
        factors = sparse.linalg.splu(
            hessian.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
        step = -factors.solve(gradient)[unknowns]

        largest_step = np.abs(step[:, _LOG_HEIGHT:]).max()
        parameters += step * _MAX_STEP / max(largest_step, _MAX_STEP)
        parameters[:, _TILT.start :] = parameters[:, _TILT.start :].clip(-_MAX_SLOPE, _MAX_SLOPE)
        if largest_step < _TOLERANCE:
            break
    return parameters


def adjust_block(block: Block, heights: Float[np.ndarray, " photos"], *, height_sigma: float) -> list[GroundProjection]:
    """Returns the projection of each photo of `block`.

    Args:
        block: The photos and their tie points.
        heights: The expected height of each camera above the ground, in metres.
        height_sigma: The relative error of `heights`, which may be infinite.
    """
    means, sigmas = _build_priors(block, heights, height_sigma)
    parameters = _solve_parameters(block, means, sigmas) if block.pairs else means
    homographies = _build_homographies(parameters, np.array([photo.pose.rotation for photo in block.photos]))
    return [
        GroundProjection(photo.centre, photo.focal_length, float(distortion), homography, photo.lonlat)
        for photo, distortion, homography in zip(block.photos, parameters[:, _DISTORTION], homographies, strict=True)
    ]
