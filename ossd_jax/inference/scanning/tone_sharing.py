"""Gives the rasters of one mosaic one tone curve, so that the result does not depend on how the mosaic was cut."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.imaging.radiometry import IDENTITY, Sample, ToneCurve, concatenate_samples, estimate_tone_curve
from ossd_jax.imaging.windows import Window, get_full_window
from ossd_jax.inference.scanning.raster_info import RasterInfo, find_connected_components, find_neighbours

_MAX_SAMPLED_RASTERS = 32
_MIN_PRESAMPLED_PIXELS = 2**25
_MAX_OVERLAP_FRACTION = 0.5
_SEAM_MARGIN = 4
_MAX_SEAM_SIZE = 512
_MAX_SEAM_RATIO = 1.5


def _read_sample(raster: RasterInfo, window: Window | None = None) -> Sample | None:
    """Returns None for a corrupt file, which the scan reports."""
    from ossd_jax.formats.rasters.gdal import GdalRaster

    try:
        with contextlib.closing(GdalRaster(raster.path, raster.bands)) as dataset:
            return dataset.read_sample(window)
    except NetworkError:
        raise  # Without this sample, the other rasters would get a curve that the next run does not give them.
    except InputError:
        return None


def _find_seam(raster: RasterInfo, other: RasterInfo) -> Window | None:
    """Returns the pixels of `raster` that touch `other`, or None if the two do not adjoin or cover the same ground."""
    assert raster.georeference and other.georeference
    crs = raster.georeference.crs
    try:
        outline = raster.georeference.to_pixels(other.georeference.compute_outline(crs), crs)
    except InputError:
        return None
    seam = (
        Window.from_points(outline)
        .add_margin(_SEAM_MARGIN)
        .intersect_with(get_full_window(raster.width, raster.height))
    )
    if not 0 < seam.width * seam.height <= _MAX_OVERLAP_FRACTION * raster.width * raster.height:
        return None
    x, y = (seam.left + seam.right) // 2, (seam.top + seam.bottom) // 2
    return seam.intersect_with(Window(x, y, x, y).add_margin(_MAX_SEAM_SIZE // 2))


def _have_same_exposure(first: RasterInfo, second: RasterInfo) -> bool:
    """Returns whether the rasters adjoin, and have one dtype and about the same level on both sides of their seam."""
    first_seam, second_seam = _find_seam(first, second), _find_seam(second, first)
    if first_seam is None or second_seam is None:
        return False
    samples = [sample for sample in (_read_sample(first, first_seam), _read_sample(second, second_seam)) if sample]
    if len(samples) < 2 or len({(sample.values.dtype, sample.values.shape[2]) for sample in samples}) > 1:
        return False
    if not all(sample.valid.any() for sample in samples):
        return False
    darker, brighter = sorted(abs(float(np.median(sample.values[sample.valid]))) for sample in samples)
    return brighter <= _MAX_SEAM_RATIO * darker


def _sort_by_path(rasters: Sequence[RasterInfo]) -> list[RasterInfo]:
    """Sorts `rasters`, so that the input order has no effect on the samples."""
    return sorted(rasters, key=lambda raster: raster.path)


def _sample_rasters(rasters: Sequence[RasterInfo], known: dict[RasterInfo, Sample]) -> dict[RasterInfo, Sample]:
    """Returns samples of evenly spaced `rasters`, reading those that are not in `known`."""
    selected = rasters[:: math.ceil(len(rasters) / _MAX_SAMPLED_RASTERS)]
    samples = {raster: known.get(raster) or _read_sample(raster) for raster in selected}
    return {raster: sample for raster, sample in samples.items() if sample}


def _pool_samples(samples: dict[RasterInfo, Sample]) -> Sample:
    """Returns one sample to which each raster contributes in proportion to its pixel count."""
    densities = {raster: len(sample.valid) / (raster.width * raster.height) for raster, sample in samples.items()}
    min_density = min(densities.values())
    parts = []
    for raster, (values, valid) in samples.items():
        count = math.ceil(len(valid) * min_density / densities[raster])
        indices = np.linspace(0, len(valid) - 1, count).astype(int)
        parts.append(Sample(values[indices], valid[indices]))
    return concatenate_samples(parts)


def _estimate_group_curves(
    group: list[RasterInfo], neighbours: dict[RasterInfo, tuple[RasterInfo, ...]]
) -> dict[RasterInfo, ToneCurve]:
    """Returns curves for the rasters of a contiguous `group`. A raster that is left out estimates a separate one."""
    normalize = bool(group[0].normalize)
    samples = _sample_rasters(group, {})
    curves = {raster: estimate_tone_curve(sample, normalize=normalize) for raster, sample in samples.items()}
    if all(curve == IDENTITY for curve in curves.values()):
        return curves
    for mosaic in map(_sort_by_path, find_connected_components(group, neighbours, is_linked=_have_same_exposure)):
        mosaic_samples = _sample_rasters(mosaic, samples) if len(mosaic) > 1 else {}
        if not mosaic_samples:
            continue
        curve = estimate_tone_curve(_pool_samples(mosaic_samples), normalize=normalize)
        curves |= dict.fromkeys(mosaic, curve)
    return curves


def share_tone_curves(rasters: Sequence[RasterInfo]) -> list[RasterInfo]:
    """Returns `rasters` in order, with one tone curve in `normalize` for those that adjoin and have one exposure.

    A single raster that is read in windows gets its curve here too, so that no worker or overlay samples it again.
    """
    neighbours = find_neighbours(rasters)
    curves: dict[RasterInfo, ToneCurve] = {}
    for group in map(_sort_by_path, find_connected_components(rasters, neighbours)):
        if len(group) > 1 or (group[0].layout != "full" and group[0].width * group[0].height > _MIN_PRESAMPLED_PIXELS):
            curves |= _estimate_group_curves(group, neighbours)
    return [
        dataclasses.replace(raster, normalize=curves[raster], fingerprint=f"{raster.fingerprint} {curves[raster]}")
        if raster in curves
        else raster
        for raster in rasters
    ]
