"""Estimation of the georeferencing offset between two dates, from the vehicles that did not move.

The earlier vehicles are split into compact groups. In each group, similar pairs vote for their offset (a Hough
transform). A row of parked cars also votes for the offsets one bay to either side, so a group keeps several peaks.
Dynamic programming over a spanning tree of the groups then selects the peaks that have the most votes in total and
vary least between neighbours. So evidence is pooled over the site, and the offset may still drift or jump at a seam.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np
from scipy import sparse

from ossd_jax.analysis.vehicle_pairs import Vehicles, build_tree, convert_to_cartesian, find_similar_pairs

if TYPE_CHECKING:
    from jaxtyping import Float, Int

type OffsetProbe = Callable[[Float[np.ndarray, " 2"]], Float[np.ndarray, " 2"] | None]
"""Measures the offset at a longitude and latitude by other means, or returns None."""

DEFAULT_MAX_OFFSET = 10.0

_BIN_METRES = 0.2
_POSITION_SIGMA_METRES = 0.3
_AXIS_SIGMA_DEGREES = 6.0
_LOG_SIZE_SIGMA = (0.08, 0.15)
_MAX_VOTER_COUNT = 40_000
"""At `DEFAULT_MAX_OFFSET`. A larger survey is sampled."""
_MAX_GROUP_SIZE = 96
_MIN_SPLIT_SIZE = 24
_MAX_GROUP_METRES = 100.0
_PEAK_COUNT = 12
_NEIGHBOUR_COUNT = 8
_NEIGHBOUR_SIGMA_METRES = 0.6
_MAX_DRIFT_PER_METRE = 0.004
_MAX_PROBE_COUNT = 12
_PROBE_VOTES = 4.0
_PROBE_SIGMA_METRES = 0.6
_MIN_SIGNIFICANCE = 4.0
"""Standard deviations above the votes that unrelated vehicles give."""


@dataclasses.dataclass(frozen=True, eq=False)
class OffsetField:
    """Metres east and north from a position on the earlier date to the same ground on the later date."""

    points: Float[np.ndarray, "n 3"]
    """The sample positions; see `convert_to_cartesian`. There are none if the offset could not be estimated."""
    offsets: Float[np.ndarray, "n 2"]

    @property
    def median_offset(self) -> tuple[float, float] | None:
        """The median of `offsets`, or None if the offset could not be estimated."""
        return tuple(np.median(self.offsets, axis=0).tolist()) if len(self.offsets) else None

    def get_offsets(self, lonlat: Float[np.ndarray, "m 2"]) -> Float[np.ndarray, "m 2"]:
        """Returns the offset of the sample nearest to each of `lonlat`, or zeros if there are no samples."""
        if not len(self.points):
            return np.zeros_like(lonlat)
        # An approximate search stays fast for positions far from every sample.
        return np.asarray(self.offsets[build_tree(self.points).query(convert_to_cartesian(lonlat), eps=0.5)[1]])


UNKNOWN_OFFSET = OffsetField(np.zeros((0, 3)), np.zeros((0, 2)))


class _Votes(NamedTuple):
    offsets: Float[np.ndarray, "pairs 2"]
    weights: Float[np.ndarray, " pairs"]


def _split_into_groups(points: Float[np.ndarray, "n 3"]) -> list[Int[np.ndarray, " _"]]:
    groups = []
    pending = [np.arange(len(points))]
    while pending:
        rows = pending.pop()
        extents = np.ptp(points[rows], axis=0)
        if len(rows) > _MAX_GROUP_SIZE or (len(rows) > _MIN_SPLIT_SIZE and extents.max() > _MAX_GROUP_METRES):
            rows = rows[np.argsort(points[rows, extents.argmax()])]
            # The widest gap near the median is often the one between two car parks.
            margin = len(rows) // 4
            pending += np.split(rows, [margin + 1 + np.diff(points[rows[margin:-margin], extents.argmax()]).argmax()])
        else:
            groups.append(rows)
    return groups


def _collect_votes(
    voters: Vehicles, after: Vehicles, group_indices: Int[np.ndarray, " n"], *, max_offset: float
) -> list[_Votes]:
    """Returns the votes of each group. A pair of identical boxes has a weight of 1."""
    pairs = find_similar_pairs(voters, after, radius=max_offset)
    squared_errors = (pairs.axis_degrees / _AXIS_SIGMA_DEGREES) ** 2
    squared_errors += ((pairs.log_size_ratios / _LOG_SIZE_SIGMA) ** 2).sum(axis=1)
    weights = 1 / (1 + squared_errors / 2)
    pair_groups = group_indices[pairs.before_index]
    order = np.argsort(pair_groups)
    bounds = np.searchsorted(pair_groups[order], np.arange(group_indices.max() + 2))
    return [_Votes(pairs.offsets[order[a:b]], weights[order[a:b]]) for a, b in itertools.pairwise(bounds)]


def _compute_kernel(differences: Float[np.ndarray, "*batch 2"], sigma: float) -> Float[np.ndarray, " *batch"]:
    return np.asarray(np.exp((differences[..., 0] ** 2 + differences[..., 1] ** 2) / (-2 * sigma**2)))


def _find_peaks(votes: _Votes, *, max_offset: float) -> Float[np.ndarray, "peaks 2"]:
    """Returns the offsets of the highest local maxima of `votes`, highest first."""
    radius = math.ceil(1.01 * max_offset / _BIN_METRES) + 1
    size = 2 * radius + 1
    bins = np.rint(votes.offsets / _BIN_METRES).astype(int) + radius
    histogram = np.bincount(bins[:, 0] * size + bins[:, 1], votes.weights, size**2).astype(np.float32)
    sigma = _POSITION_SIGMA_METRES / _BIN_METRES
    density = cv2.GaussianBlur(histogram.reshape(size, size), (9, 9), sigma, borderType=cv2.BORDER_CONSTANT)
    maxima = np.flatnonzero((density == cv2.dilate(density, np.ones((5, 5), np.uint8))) & (density > 0))
    highest = maxima[np.argsort(-density.ravel()[maxima])[:_PEAK_COUNT]]
    return np.asarray((np.column_stack(np.divmod(highest, size)) - radius) * _BIN_METRES)


def _score_candidates(
    votes: _Votes, candidates: Float[np.ndarray, "k 2"]
) -> tuple[Float[np.ndarray, "k 2"], Float[np.ndarray, " k"]]:
    """Returns `candidates` after one mean-shift step, and their scores, which are weighted counts of pairs."""
    weights = _compute_kernel(votes.offsets - candidates[:, None], _POSITION_SIGMA_METRES) * votes.weights
    refined = (weights @ votes.offsets + 0.01 * candidates) / (weights.sum(axis=1, keepdims=True) + 0.01)
    return refined, _compute_kernel(votes.offsets - refined[:, None], _POSITION_SIGMA_METRES) @ votes.weights


def _build_spanning_tree(centres: Float[np.ndarray, "groups 3"]) -> tuple[list[int], list[int]]:
    """Returns the groups in breadth-first order from group 0, and the parent of each."""
    count = len(centres)
    neighbours = build_tree(centres).query(centres, range(1, min(_NEIGHBOUR_COUNT, count) + 1))[1]
    # The edge to the previous group connects distant sites.
    neighbours = np.column_stack([neighbours, np.maximum(np.arange(count) - 1, 0)])
    edges = np.unique(np.column_stack([np.arange(count).repeat(neighbours.shape[1]), neighbours.ravel()]), axis=0).T
    lengths = np.linalg.norm(centres[edges[0]] - centres[edges[1]], axis=1) + 1
    tree = sparse.csgraph.minimum_spanning_tree(sparse.coo_array((lengths, tuple(edges)), shape=(count, count)))
    order, parents = sparse.csgraph.breadth_first_order(tree, 0, directed=False)
    return order.tolist(), parents.tolist()


def _select_candidates(
    candidates: list[Float[np.ndarray, "_ 2"]],
    scores: list[Float[np.ndarray, " _"]],
    *,
    centres: Float[np.ndarray, "groups 3"],
    group_sizes: list[int],
) -> list[int]:
    """Returns the candidate of each group that maximizes the total score, less a cost for differing neighbours."""
    order, parents = _build_spanning_tree(centres)
    totals = [group_scores.copy() for group_scores in scores]
    best_by_parent = {}
    for group in reversed(order[1:]):
        parent = parents[group]
        sigma = _NEIGHBOUR_SIGMA_METRES + _MAX_DRIFT_PER_METRE * math.dist(centres[group], centres[parent])
        # A jump must gain more votes than chance gives to one group.
        jump_cost = 2 + 1.5 * math.sqrt(max(group_sizes[group], group_sizes[parent]))
        agreement = _compute_kernel(candidates[group] - candidates[parent][:, None], min(sigma, 1.5))
        joint = totals[group] - jump_cost * (1 - agreement)
        best_by_parent[group] = joint.argmax(axis=1)
        totals[parent] += joint.max(axis=1)
    # One vehicle is evidence for an offset of less than a parking bay, and three for any offset.
    size_cost = 0.65 * np.log1p((candidates[0] ** 2).sum(axis=1) / 1.2**2)
    selected = [int((totals[0] - size_cost).argmax())] * len(order)
    for group in order[1:]:
        selected[group] = int(best_by_parent[group][selected[parents[group]]])
    return selected


def _probe_groups(
    probe: OffsetProbe, voters: Vehicles, groups: list[Int[np.ndarray, " _"]], *, max_offset: float
) -> dict[int, Float[np.ndarray, " 2"]]:
    """Returns the offsets that `probe` measures at the central vehicles of some of `groups`, by group index."""
    offsets = {}
    for index in range(0, len(groups), math.ceil(len(groups) / _MAX_PROBE_COUNT)):
        points = voters.points[groups[index]]
        central_row = groups[index][np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()]
        offset = probe(voters.ground_boxes[central_row, :2])
        if offset is not None and math.hypot(*offset) <= max_offset:
            offsets[index] = offset
    return offsets


def _sample_voters(vehicles: Vehicles, *, max_offset: float) -> Vehicles:
    max_count = int(_MAX_VOTER_COUNT * min(DEFAULT_MAX_OFFSET / max_offset, 1) ** 2)
    rows = np.flatnonzero(vehicles.is_confident)
    return vehicles[rows if len(rows) <= max_count else np.random.default_rng(0).choice(rows, max_count, replace=False)]


def estimate_offset_field(
    before: Vehicles, after: Vehicles, *, max_offset: float = DEFAULT_MAX_OFFSET, probe: OffsetProbe | None = None
) -> OffsetField:
    """Estimates the offset from `before` to `after`, or returns `UNKNOWN_OFFSET` if there is too little evidence.

    Args:
        before: The earlier vehicles.
        after: The later vehicles.
        max_offset: The search radius in metres, above 0.
        probe: Independent evidence, such as the imagery. It decides where the vehicles are few or ambiguous.
    """
    voters = _sample_voters(before, max_offset=max_offset)
    if not len(voters):
        return UNKNOWN_OFFSET
    groups = _split_into_groups(voters.points)
    group_sizes = [len(rows) for rows in groups]
    group_indices = np.empty(len(voters), int)
    group_indices[np.concatenate(groups)] = np.arange(len(groups)).repeat(group_sizes)
    group_votes = _collect_votes(voters, after, group_indices, max_offset=max_offset)
    all_votes = _Votes(*map(np.concatenate, zip(*group_votes, strict=True)))
    probed = _probe_groups(probe, voters, groups, max_offset=max_offset) if probe else {}

    # A group in which no vehicle stayed has no peak at the true offset, and takes one of these.
    probed_median = [np.median(list(probed.values()), axis=0)] if probed else []
    shared = np.vstack([np.zeros(2), *probed_median, _find_peaks(all_votes, max_offset=max_offset)[:3]])
    candidates = []
    scores = []
    for index, votes in enumerate(group_votes):
        measured = [probed[index]] if index in probed else []
        offsets, counts = _score_candidates(
            votes, np.vstack([shared, *measured, _find_peaks(votes, max_offset=max_offset)])
        )
        candidates.append(offsets)
        scores.append(
            counts + sum(_PROBE_VOTES * _compute_kernel(offsets - each, _PROBE_SIGMA_METRES) for each in measured)
        )
    centres = np.array([voters.points[rows].mean(axis=0) for rows in groups])
    selected = _select_candidates(candidates, scores, centres=centres, group_sizes=group_sizes)

    total_score = sum(group_scores[index] for group_scores, index in zip(scores, selected, strict=True))
    chance_score = all_votes.weights.sum() * 2 * (_POSITION_SIGMA_METRES / max(max_offset, 3)) ** 2
    if total_score < max(2 * chance_score, chance_score + _MIN_SIGNIFICANCE * math.sqrt(chance_score), 0.3):
        return UNKNOWN_OFFSET
    group_offsets = np.array([offsets[index] for offsets, index in zip(candidates, selected, strict=True)])
    return OffsetField(voters.points, group_offsets[group_indices])
