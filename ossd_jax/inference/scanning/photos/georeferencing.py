"""Decides which drone photos get a map position, and from which evidence their scale comes."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.camera_metadata import CameraPose
from ossd_jax.formats.photo_georeference import PhotoGeoreference, compute_ground_offsets
from ossd_jax.inference.gsd_estimation import GsdEvidence, compute_gsd_ratio, get_max_estimated_gsd
from ossd_jax.inference.scanning.photos.adjustment import Block, adjust_block, split_into_blocks
from ossd_jax.inference.scanning.photos.tie_points import Photo, PhotoPair, find_photo_pairs
from ossd_jax.inference.scanning.raster_info import RasterInfo
from ossd_jax.inference.scanning.scanner import RasterScanner
from ossd_jax.inference.scanning.tasks import create_gsd_tasks

if TYPE_CHECKING:
    from jaxtyping import Float

MAX_TILT_DEGREES = 15.5
"""The largest angle from nadir, which admits a gimbal that is set to -75 degrees."""
_HEIGHT_RANGE = (5.0, 10_000.0)
"""Outside it, the height above take-off says nothing about the height above the ground."""
_NOMINAL_HEIGHT = 60.0
_RECORDED_HEIGHT_SIGMA = 0.1
_MEASURED_HEIGHT_SIGMA = 0.03
_MAX_VEHICLE_SCALE_RATIO = 1.25
"""A smaller disagreement between the recorded height and the vehicles' size is within the error of the latter."""
_MAX_SAMPLED_PHOTOS = 4
_MIN_NADIR_BASELINE = 5.0
_MAX_NADIR_RESIDUAL = 0.03
_FLIGHT_GAP = datetime.timedelta(minutes=20)
_MAX_REPEATED_FRACTION = 0.5
_MIN_OVERLAP_FRACTION = 0.3


@dataclasses.dataclass
class GeoreferencedPhotos:
    """The result of `georeference_photos`. Each photo is a key of `rasters` or of `problems`."""

    rasters: dict[RasterInfo, RasterInfo] = dataclasses.field(default_factory=dict)
    """A copy of each photo with its georeference and pixel size."""
    problems: dict[RasterInfo, str] = dataclasses.field(default_factory=dict)
    """Why a photo has no map position."""
    unregistered: list[RasterInfo] = dataclasses.field(default_factory=list)
    """The copies that overlap other photos but share no tie points with them."""
    warnings: list[str] = dataclasses.field(default_factory=list)

    def add_problem(self, rasters: Sequence[RasterInfo], cause: str) -> None:
        """Records that `rasters` have no map position because of `cause`."""
        self.problems |= dict.fromkeys(rasters, f"{cause}, so it has no map position")


def _find_pose_problem(pose: CameraPose) -> str | None:
    if pose.pitch > MAX_TILT_DEGREES - 90:
        return f"is oblique, with a pitch of {pose.pitch:.0f} degrees (-90 is straight down, and the limit is -75)"
    if pose.lonlat is None:
        return "has no GPS fix"
    if pose.focal_ratio is None:
        return "has no FocalLengthIn35mmFilm or other focal length in its metadata"
    if not pose.is_full_frame:
        return "was cropped or mirrored after it was taken"
    return None


def _find_nadir_photos(photos: Sequence[Photo], pairs: Sequence[PhotoPair]) -> set[int]:
    """Returns the indices of `photos` with a recorded pitch, or whose perspective equals a neighbour's."""
    indices = {index for index, photo in enumerate(photos) if photo.pose.has_pitch}
    for pair in pairs:
        if pair.first in indices and pair.second in indices:
            continue
        baseline = np.linalg.norm(compute_ground_offsets(photos[pair.second].lonlat, photos[pair.first].lonlat))
        factor, shift, residual = pair.fit_similarity()
        has_moved = baseline > _MIN_NADIR_BASELINE and abs(shift) > 0.1 * photos[pair.second].field_of_view
        if has_moved and residual < _MAX_NADIR_RESIDUAL and abs(math.log(abs(factor))) < 0.1:
            indices |= {pair.first, pair.second}
    return indices


def _georeference_block(
    block: Block, heights: Float[np.ndarray, " photos"], *, height_sigma: float
) -> list[PhotoGeoreference]:
    projections = adjust_block(block, heights, height_sigma=height_sigma)
    return [
        PhotoGeoreference.from_projection(projection, photo.raster.width, photo.raster.height)
        for photo, projection in zip(block.photos, projections, strict=True)
    ]


def _compute_heights(block: Block, gsds: Sequence[float]) -> Float[np.ndarray, " photos"]:
    """Returns the heights at which the centres of the photos of `block` have `gsds`."""
    return np.multiply(gsds, [photo.focal_length * photo.pose.rotation[2, 2] ** 1.5 for photo in block.photos])


def _estimate_scale_factor(block: Block, gsds: Sequence[float], scanner: RasterScanner) -> float | None:
    """Returns the factor on `gsds` that gives the vehicles in `block` their usual size, or None if it is undecided."""
    model_gsd = scanner.model.detector.config.gsd
    if model_gsd is None:
        return None
    indices = range(0, len(gsds), math.ceil(len(gsds) / _MAX_SAMPLED_PHOTOS))
    tasks = [(gsds[index], task) for index in indices for task in create_gsd_tasks(block.photos[index].raster)]
    parts = {}
    with contextlib.closing(scanner.executor(scanner.model, [task for _, task in tasks])) as results:
        for position, result in results:
            if isinstance(result, NetworkError):
                raise result
            if not isinstance(result, InputError):
                evidence = GsdEvidence.from_array(result)
                log_gsds = evidence.log_gsds + math.log(gsds[0] / tasks[position][0])
                parts[position] = dataclasses.replace(evidence, log_gsds=log_gsds)
    if not parts:
        return None
    vote = GsdEvidence.concatenate([parts[position] for position in sorted(parts)]).count_votes()
    return vote.gsd / gsds[0] if vote.is_decisive and vote.gsd <= get_max_estimated_gsd(model_gsd) else None


def _resolve_block(block: Block, scanner: RasterScanner, warnings: list[str]) -> list[PhotoGeoreference] | None:
    """Returns the georeferences of `block`, or None if nothing determines its scale.

    The scale comes from the GPS baselines, else from the user's gsd, else from the recorded height, unless the
    vehicles' size contradicts that.
    """
    user_gsds = [photo.raster.entry.gsd for photo in block.photos if photo.raster.entry.gsd]
    if len(user_gsds) == len(block.photos) and not block.has_gps_baseline:
        return _georeference_block(block, _compute_heights(block, user_gsds), height_sigma=_MEASURED_HEIGHT_SIGMA)
    heights = np.array([photo.pose.height or 0.0 for photo in block.photos])
    has_heights = bool(((heights >= _HEIGHT_RANGE[0]) & (heights <= _HEIGHT_RANGE[1])).all())
    if not has_heights:
        heights[:] = _NOMINAL_HEIGHT
    if block.has_gps_baseline:
        return _georeference_block(block, heights, height_sigma=_RECORDED_HEIGHT_SIGMA if has_heights else math.inf)
    georeferences = _georeference_block(block, heights, height_sigma=_RECORDED_HEIGHT_SIGMA)
    gsds = [georeference.gsd for georeference in georeferences]
    factor = _estimate_scale_factor(block, gsds, scanner)
    if factor is None or (has_heights and compute_gsd_ratio(factor, 1) <= _MAX_VEHICLE_SCALE_RATIO):
        return georeferences if has_heights else None
    recorded = f"its height above take-off gives {gsds[0]:.3g}" if has_heights else "it has no usable height"
    warnings.append(
        f"{block.photos[0].raster.entry.name}: using {factor * gsds[0]:.3g} m per pixel from the vehicles' size; "
        f"{recorded} (--gsd sets it)"
    )
    return _georeference_block(block, factor * _compute_heights(block, gsds), height_sigma=_MEASURED_HEIGHT_SIGMA)


def _check_single_coverage(times: Mapping[RasterInfo, datetime.datetime]) -> None:
    """Raises `InputError` if one flight mostly repeats the ground of another. `times` are the capture times."""
    ordered = sorted(times, key=times.__getitem__)
    flights = [ordered[:1]]
    for previous, raster in itertools.pairwise(ordered):
        if times[raster] - times[previous] > _FLIGHT_GAP:
            flights.append([])
        flights[-1].append(raster)
    if len(flights) < 2:
        return
    import shapely

    areas = [shapely.union_all([raster.compute_footprint() for raster in flight]) for flight in flights]
    for first, second in sorted(shapely.STRtree(areas).query(areas, "intersects").T.tolist()):
        smaller_area = min(areas[first].area, areas[second].area)
        if first < second and areas[first].intersection(areas[second]).area > _MAX_REPEATED_FRACTION * smaller_area:
            starts = " and ".join(
                f"{flights[index][0].entry.path} ({times[flights[index][0]]:%Y-%m-%d %H:%M})"
                for index in (first, second)
            )
            raise InputError(
                f"{starts} start two flights over the same ground, so one count would mix them; pass --nomerge for "
                "each photo's own vehicles and zone counts, or run each flight separately"
            )


def _list_unregistered_photos(blocks: Sequence[Sequence[RasterInfo]]) -> list[RasterInfo]:
    """Returns the photos that overlap a photo of a larger block, with which they share no tie points."""
    if len(blocks) < 2:
        return []
    import shapely

    ordered = sorted(blocks, key=len, reverse=True)
    rasters = [raster for block in ordered for raster in block]
    ranks = np.repeat(np.arange(len(ordered)), [len(block) for block in ordered])
    footprints = np.array([raster.compute_footprint() for raster in rasters])
    pairs = shapely.STRtree(footprints).query(footprints, "intersects")
    smaller, larger = pairs[:, ranks[pairs[0]] > ranks[pairs[1]]]
    shared = shapely.area(shapely.intersection(footprints[smaller], footprints[larger]))
    is_overlapping = shared > _MIN_OVERLAP_FRACTION * shapely.area(footprints[smaller])
    return [rasters[index] for index in np.unique(smaller[is_overlapping])]


def _add_georeference(raster: RasterInfo, georeference: PhotoGeoreference) -> RasterInfo:
    gsd = raster.entry.gsd or georeference.gsd
    fingerprint = f"{raster.fingerprint} {georeference.transform[:6]}"
    return dataclasses.replace(raster, georeference=georeference, pixel_size=(gsd, gsd), fingerprint=fingerprint)


def georeference_photos(poses: Mapping[RasterInfo, CameraPose], scanner: RasterScanner) -> GeoreferencedPhotos:
    """Registers the photos in `poses` and gives them map positions. `scanner` measures their vehicles if necessary."""
    result = GeoreferencedPhotos()
    photos = []
    for raster in sorted(poses, key=lambda raster: str(raster.path)):
        pose = poses[raster]
        if problem := _find_pose_problem(pose):
            result.add_problem([raster], problem)
        elif pose.focal_ratio:
            photos.append(
                Photo(raster, pose, np.array(pose.lonlat), pose.focal_ratio * max(raster.width, raster.height))
            )
    pairs = find_photo_pairs(photos, show_progress=scanner.progress)
    nadir_indices = _find_nadir_photos(photos, pairs)
    nadir_rasters = {photos[index].raster for index in nadir_indices}
    georeferenced_blocks = []
    for block in split_into_blocks(photos, [pair for pair in pairs if {pair.first, pair.second} <= nadir_indices]):
        rasters = [photo.raster for photo in block.photos]
        if rasters[0] not in nadir_rasters:
            result.add_problem(rasters, "records a pitch of 0 degrees, and no overlapping photo shows it to be nadir")
        elif not (block.has_gps_baseline or any(photo.pose.has_yaw for photo in block.photos)):
            result.add_problem(rasters, "has no yaw for its present rotation, and too few overlapping photos")
        elif georeferences := _resolve_block(block, scanner, result.warnings):
            georeferenced_blocks.append(list(map(_add_georeference, rasters, georeferences)))
            result.rasters |= zip(rasters, georeferenced_blocks[-1], strict=True)
        else:
            result.add_problem(rasters, "has no usable height, too few overlapping photos and no --gsd")
    if scanner.join_rasters:
        _check_single_coverage({copy: time for raster, copy in result.rasters.items() if (time := poses[raster].time)})
        result.unregistered = _list_unregistered_photos(georeferenced_blocks)
    return result
