"""Pools the gsd evidence of images that have one camera and size, such as the photos of one flight."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping

from ossd_jax.formats.camera_metadata import read_camera_id
from ossd_jax.inference.gsd_estimation import GsdEvidence, GsdVote, compute_gsd_ratio
from ossd_jax.inference.scanning.raster_info import RasterInfo

_SAME_GSD_RATIO = 1.2
"""An image's own estimate within this factor of the pooled one differs from it only by noise."""
_SIMILAR_GSD_RATIO = 1.4
_MIN_SIMILAR_FRACTION = 0.8
"""A group has one gsd if this fraction of its decisive estimates is within `_SIMILAR_GSD_RATIO` of the pooled one."""


def _is_within_ratio(first: float, second: float, ratio: float) -> bool:
    return compute_gsd_ratio(first, second) <= ratio


def _group_rasters(rasters: Iterable[RasterInfo], get_key: Callable[[RasterInfo], Hashable]) -> list[list[RasterInfo]]:
    groups = collections.defaultdict(list)
    for raster in rasters:
        groups[get_key(raster)].append(raster)
    return list(groups.values())


def _get_camera_and_size(raster: RasterInfo) -> Hashable:
    return read_camera_id(raster.path), *sorted((raster.width, raster.height))


def _estimate_common_gsd(
    group: list[RasterInfo], evidence: Mapping[RasterInfo, GsdEvidence], votes: Mapping[RasterInfo, GsdVote]
) -> float | None:
    """Returns None if the pooled vote is undecided, or if the images of `group` have different gsds."""
    pooled = GsdEvidence.concatenate([evidence[raster] for raster in group]).count_votes()
    if not pooled.is_decisive:
        return None
    decided_gsds = [votes[raster].gsd for raster in group if votes[raster].is_decisive]
    similar_count = sum(_is_within_ratio(gsd, pooled.gsd, _SIMILAR_GSD_RATIO) for gsd in decided_gsds)
    return pooled.gsd if similar_count >= _MIN_SIMILAR_FRACTION * len(decided_gsds) else None


def estimate_shared_gsds(evidence: Mapping[RasterInfo, GsdEvidence]) -> dict[RasterInfo, float | None]:
    """Returns the gsd of each image in `evidence`, or None where it is undecided.

    An image takes the pooled estimate of the images with its camera and size. The pooled estimate of those among them
    in its directory takes precedence, and the image's own over both, where it is decisive and differs.
    """
    votes = {raster: image_evidence.count_votes() for raster, image_evidence in evidence.items()}
    gsds = {raster: vote.gsd if vote.is_decisive else None for raster, vote in votes.items()}
    for camera_group in _group_rasters(evidence, _get_camera_and_size):
        camera_gsd = _estimate_common_gsd(camera_group, evidence, votes)
        for directory_group in _group_rasters(camera_group, lambda raster: raster.path.parent):
            common_gsd = _estimate_common_gsd(directory_group, evidence, votes)
            if common_gsd is None or (camera_gsd and _is_within_ratio(common_gsd, camera_gsd, _SAME_GSD_RATIO)):
                common_gsd = camera_gsd
            if common_gsd is None:
                continue
            for raster in directory_group:
                if not votes[raster].is_decisive or _is_within_ratio(votes[raster].gsd, common_gsd, _SAME_GSD_RATIO):
                    gsds[raster] = common_gsd
    return gsds
