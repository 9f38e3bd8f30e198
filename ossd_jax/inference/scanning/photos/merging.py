"""Reports each vehicle once among overlapping photos.

Detections of one position are linked across photos. A vehicle counts if the best view of its position shows it, so
moving traffic and false positives do not add up over the many photos of a position. It also counts if two other good
views show it, which recovers a parked vehicle that a tree hides in the best view.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial import KDTree

from ossd_jax.formats.photo_georeference import PhotoGeoreference, compute_cartesian_positions, compute_ground_offsets
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int

_VIEW_COUNT = 6
"""Only this many views of a position are used. The others see it near their edges, where the error is largest."""
_MIN_CONFIRMING_VIEWS = 2
_LINK_CANDIDATE_COUNT = 64
_MAX_RELIEF = 0.2
"""A vehicle's largest height above or below the ground plane, as a fraction of the camera's."""
_SUPPORT_RADIUS_METRES = 20.0
_SUPPORT_OFFSET_METRES = 1.0
_OFFSET_SCALE_METRES = 5.0
_ERROR_WEIGHT = 2.0
_MAX_LINK_METRES = 10.0
_MAX_OFFSET = np.array([0.6, 1.1])
"""The semi-axes of the ellipse in which another photo's detection is the same vehicle, in lengths and widths."""


def _rank_views(
    lonlat: Float[np.ndarray, "n 2"], georeferences: Sequence[PhotoGeoreference]
) -> Int[np.ndarray, "n views"]:
    """Returns the indices of the photos that show each of `lonlat` most centrally and finely, padded with -1."""
    views = np.full((len(lonlat), _VIEW_COUNT), -1)
    qualities = np.zeros(views.shape)
    tree = KDTree(compute_cartesian_positions(lonlat))
    for index, georeference in enumerate(georeferences):
        projection = georeference.projection
        corners = projection.project_to_ground(projection.centre * np.array([[0, 0], [2, 0], [2, 2], [0, 2]]))
        corner_positions = compute_cartesian_positions(corners)
        centre = corner_positions.mean(axis=0)
        rows = np.array(tree.query_ball_point(centre, np.linalg.norm(corner_positions - centre, axis=1).max()), int)
        relative = (projection.project_to_image(lonlat[rows]) / projection.centre - 1).clip(-1, 1)
        # The quality falls to 0 at the edges, where vehicles are truncated.
        quality = (1 - relative**2).prod(axis=1) / georeference.gsd
        candidate_qualities = np.column_stack([qualities[rows], quality])
        order = np.argsort(-candidate_qualities, axis=1, kind="stable")[:, :_VIEW_COUNT]
        qualities[rows] = np.take_along_axis(candidate_qualities, order, axis=1)
        views[rows] = np.take_along_axis(np.column_stack([views[rows], np.full(len(rows), index)]), order, axis=1)
    return views


def _list_links(
    ground_boxes: Float[np.ndarray, "n 5"], photo_indices: Int[np.ndarray, " n"], nadirs: Float[np.ndarray, "photos 2"]
) -> Int[np.ndarray, "links 2"]:
    """Returns the pairs of `ground_boxes` in different photos that may be one vehicle, most probable first.

    A vehicle above or below the ground plane, as on a roof deck, is displaced along the line between the two cameras,
    possibly onto the next bay. The displacement that the surrounding vehicles share is then the true one.
    """
    positions = compute_cartesian_positions(ground_boxes[:, :2])
    distances, nearest = KDTree(positions).query(
        positions, _LINK_CANDIDATE_COUNT, distance_upper_bound=_MAX_LINK_METRES
    )
    first, columns = np.nonzero(np.isfinite(distances))
    second = nearest[first, columns]
    is_ordered = photo_indices[first] < photo_indices[second]
    first, second = first[is_ordered], second[is_ordered]
    # Offsets are north + i east, whose argument is a bearing.
    offsets = compute_ground_offsets(ground_boxes[second, :2], ground_boxes[first, :2]) @ np.array([1j, 1])
    baselines = compute_ground_offsets(nadirs[photo_indices[second]], nadirs[photo_indices[first]]) @ np.array([1j, 1])
    reliefs = (offsets * baselines.conj()).real / np.maximum(np.abs(baselines) ** 2, 1)
    residuals = offsets - reliefs.clip(-_MAX_RELIEF, _MAX_RELIEF) * baselines
    box_residuals = residuals * np.exp(-1j * np.radians(ground_boxes[first, 2]))
    semi_axes = np.maximum(_MAX_OFFSET * ground_boxes[first, 3:], 1e-3)
    errors = np.hypot(box_residuals.real / semi_axes[:, 0], box_residuals.imag / semi_axes[:, 1])
    links = np.column_stack([first, second])[errors < 1]
    offsets, errors = offsets[errors < 1], errors[errors < 1]

    scaled_offsets = np.column_stack([offsets.real, offsets.imag]) / _SUPPORT_OFFSET_METRES
    points = np.column_stack(
        [2 * photo_indices[links], positions[links[:, 0]] / _SUPPORT_RADIUS_METRES, scaled_offsets]
    )
    support = KDTree(points).query_ball_point(points, 1, return_length=True)
    costs = _ERROR_WEIGHT * errors + np.abs(offsets) / _OFFSET_SCALE_METRES - np.log(support)
    return links[np.argsort(costs, kind="stable")]


def _cluster_detections(
    links: Int[np.ndarray, "links 2"], photo_indices: Int[np.ndarray, " n"]
) -> Int[np.ndarray, " n"]:
    """Returns a cluster index for each detection. A cluster has at most one detection of each photo."""
    labels = list(range(len(photo_indices)))
    members = [{photo_index: row} for row, photo_index in enumerate(photo_indices.tolist())]
    for first, second in links.tolist():
        kept, absorbed = members[labels[first]], members[labels[second]]
        if kept.keys().isdisjoint(absorbed):
            kept |= absorbed
            for row in absorbed.values():
                labels[row] = labels[first]
    return np.unique(labels, return_inverse=True)[1]


def _select_detections(
    ground_boxes: Float[np.ndarray, "n 5"],
    photo_indices: Int[np.ndarray, " n"],
    georeferences: Sequence[PhotoGeoreference],
) -> Bool[np.ndarray, " n"]:
    """Returns a mask of one detection per vehicle: that of the best view that shows it."""
    is_selected = np.zeros(len(ground_boxes), bool)
    views = _rank_views(ground_boxes[:, :2], georeferences)
    # A centre just outside its photo is in no view, unless another photo covers it.
    rows = np.flatnonzero((views == photo_indices[:, None]).any(axis=1) | (views[:, 0] < 0))
    if not len(rows):
        return is_selected
    nadirs = np.array([georeference.projection.origin for georeference in georeferences])
    links = _list_links(ground_boxes[rows], photo_indices[rows], nadirs)
    clusters = _cluster_detections(links, photo_indices[rows])
    # All detections of a cluster take the ranking at one position, so that they agree on which side of a seam it is.
    _, first_rows, sizes = np.unique(clusters, return_index=True, return_counts=True)
    cluster_views = views[rows[first_rows]]
    is_own_view = cluster_views[clusters] == photo_indices[rows, None]
    ranks = np.where(is_own_view.any(axis=1), is_own_view.argmax(axis=1), _VIEW_COUNT)
    order = np.lexsort((ranks, clusters))
    best_rows = order[np.cumsum(sizes) - sizes]
    is_counted = (ranks[best_rows] == 0) | (sizes >= _MIN_CONFIRMING_VIEWS) | (cluster_views[:, 0] < 0)
    is_selected[rows[best_rows[is_counted]]] = True
    return is_selected


def merge_photo_detections[Key](
    detections: Mapping[Key, Detections], georeferences: Mapping[Key, PhotoGeoreference]
) -> dict[Key, Detections]:
    """Returns the `detections` of the photos in `georeferences`, with each vehicle in one photo only."""
    ground_boxes = [georeference.places(detections[key].boxes) for key, georeference in georeferences.items()]
    counts = [len(boxes) for boxes in ground_boxes]
    photo_indices = np.repeat(np.arange(len(counts)), counts)
    is_selected = _select_detections(np.concatenate(ground_boxes), photo_indices, list(georeferences.values()))
    masks = np.split(is_selected, np.cumsum(counts)[:-1])
    return {key: detections[key][mask] for key, mask in zip(georeferences, masks, strict=True)}
