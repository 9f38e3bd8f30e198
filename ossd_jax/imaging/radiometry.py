"""Conversion of pixel values of any type and range to the 8-bit RGB that the network takes.

One `ToneCurve` serves all bands and all windows of an image. It is estimated from a sparse sample of short row
segments, because local texture is what distinguishes bright ground from cloud, glint and fill values.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from ossd_jax.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Real, UInt8, UInt16


SEGMENT_LENGTH = 32
SEGMENT_COUNT = 1024

_TAIL_FRACTION = 0.001
_MIN_TEXTURE_RATIO = 0.05
_OUTLIER_RATIO = 2.0
_CLOUD_RATIO = 1.5
_MIN_CLOUD_FRACTION = 0.002
_MIN_FILL_FRACTION = 0.002

# Correction starts at the first value of a pair and is complete at the second, so similar images get similar curves.
_DARK_MEDIAN = (70.0, 50.0)
_LOW_RANGE = (100.0, 80.0)
_DARK_UNDER_HAZE = (45.0, 30.0)
_TARGET_MEDIAN = 100.0
_MIN_EXPONENT = 0.5
_MAX_FIRST_STEP = 40.0
_MIN_RELATIVE_RANGE = 1 / 3

_MAX_TABLE_INDEX = 2**16 - 1
_STRIP_PIXELS = 2**20
_PAIRS_PER_ROW = 2**12  # OpenCV divides the work among its threads by rows.


@dataclasses.dataclass(frozen=True)
class ToneCurve:
    """The mapping `255 * clip((value - black) / (white - black), 0, 1) ** exponent`; by default the identity."""

    black: float = 0.0
    white: float = 255.0
    exponent: float = 1.0
    fill_values: tuple[float, ...] = ()
    """Untagged nodata values. A pixel is nodata if all its bands equal one of them."""

    def apply(
        self, values: Real[np.ndarray, "height width bands"], *, out: UInt8[np.ndarray, "height width 3"] | None = None
    ) -> UInt8[np.ndarray, "height width 3"]:
        """Returns `values`, which have 1 or 3 bands of any dtype, as uint8 RGB. NaN becomes 0.

        `out` is a contiguous array that may be used for the result. It may be `values` itself.
        """
        is_grey = values.shape[2] == 1
        if values.dtype == np.uint8:
            if not values.flags.c_contiguous and not is_grey and values.strides[1] == 1:
                # GDAL returns separate planes, which OpenCV interleaves much faster than NumPy.
                values = out = np.asarray(cv2.merge(list(np.moveaxis(values, -1, 0)), out), np.uint8)
            levels = values if self == IDENTITY else self._look_up_bytes(values, None if is_grey else out)
        else:
            levels = np.empty(values.shape, np.uint8) if out is None or is_grey else out
            row_count = max(_STRIP_PIXELS // values.shape[1], 1)
            for top in range(0, len(values), row_count):
                levels[top : top + row_count] = self._convert_strip(values[top : top + row_count])
        return np.asarray(cv2.cvtColor(levels, cv2.COLOR_GRAY2RGB, out) if is_grey else levels, np.uint8)

    def _look_up_bytes(
        self, values: UInt8[np.ndarray, "height width bands"], out: UInt8[np.ndarray, "height width bands"] | None
    ) -> UInt8[np.ndarray, "height width bands"]:
        """Looks up two bytes at a time, which halves the number of table accesses."""
        table = _build_integer_table(self, 2**8)
        if not values.flags.c_contiguous or values.size < 2 * _PAIRS_PER_ROW:
            return np.asarray(cv2.LUT(values, table), np.uint8).reshape(values.shape)
        out = np.empty(values.shape, np.uint8) if out is None else out
        source, target = values.reshape(-1), out.reshape(-1)
        stop = len(source) - len(source) % (2 * _PAIRS_PER_ROW)
        source_pairs, target_pairs = (
            array[:stop].view(np.uint16).reshape(-1, _PAIRS_PER_ROW) for array in (source, target)
        )
        cv2.LUT(source_pairs, _build_pair_table(self), target_pairs)
        target[stop:] = table[source[stop:]]
        return out

    def _convert_strip(self, values: Real[np.ndarray, "height width bands"]) -> UInt8[np.ndarray, "height width bands"]:
        if values.dtype == np.uint16:
            return _build_integer_table(self, 2**16).take(values)
        with np.errstate(over="ignore", invalid="ignore"):
            indices = np.subtract(values, self.black, dtype=np.result_type(values.dtype, np.float32))
            indices *= _MAX_TABLE_INDEX / (self.white - self.black)
        # Unlike clip, fmax replaces NaN.
        np.fmin(np.fmax(indices, 0, out=indices), _MAX_TABLE_INDEX, out=indices)
        table = _build_integer_table(ToneCurve(0, _MAX_TABLE_INDEX, self.exponent), _MAX_TABLE_INDEX + 1)
        return table.take(indices.astype(np.uint16))

    def exclude_fill(
        self, values: Real[np.ndarray, "height width bands"], valid: Bool[np.ndarray, "height width"] | None
    ) -> Bool[np.ndarray, "height width"] | None:
        """Returns the mask `valid` of `values`, cleared at `fill_values`. None means that every pixel is valid."""
        for fill_value in self.fill_values:
            is_data = functools.reduce(np.logical_or, [band != fill_value for band in np.moveaxis(values, -1, 0)])
            valid = is_data if valid is None else valid & is_data
        return valid


IDENTITY = ToneCurve()

Normalization = bool | ToneCurve
"""True estimates an image's own curve. False keeps 8-bit values and stretches deeper ones linearly."""


@functools.lru_cache(maxsize=16)
def _build_integer_table(curve: ToneCurve, size: int) -> UInt8[np.ndarray, " size"]:
    fractions = np.clip((np.arange(size) - curve.black) / (curve.white - curve.black), 0, 1)
    return np.asarray(np.round(255 * fractions**curve.exponent), np.uint8)


@functools.lru_cache(maxsize=16)
def _build_pair_table(curve: ToneCurve) -> UInt16[np.ndarray, " 65536"]:
    table = _build_integer_table(curve, 2**8).astype(np.uint16)
    return np.asarray(table[:, None] << 8 | table, np.uint16).ravel()


class Sample(NamedTuple):
    """Row segments that are evenly distributed over an image."""

    values: Real[np.ndarray, "segments length bands"]
    valid: Bool[np.ndarray, "segments length"]

    def count_informative(self) -> int:
        """Returns about how many segments are neither nodata nor constant."""
        return int(np.count_nonzero(self.valid[:, 0] & (self.values[:, 0, 0] != self.values[:, -1, 0])))


def _gather_segments(
    values: Real[np.ndarray, "height width bands"], valid: Bool[np.ndarray, "height width"] | None, count: int
) -> Sample:
    height, width, band_count = values.shape
    length = min(SEGMENT_LENGTH, width)
    column_count = width // length
    if height * column_count <= count:
        rows, columns = np.divmod(np.arange(height * column_count), column_count)
    else:
        # A golden-ratio lattice covers any aspect ratio evenly and does not alias with rows of parked vehicles.
        indices = np.arange(count)
        rows = indices * height // count
        columns = (indices * (math.sqrt(5) - 1) / 2 % 1 * column_count).astype(int)
    used_width = column_count * length
    segments = values[:, :used_width].reshape(height, column_count, length, band_count)[rows, columns]
    if valid is None:
        return Sample(segments, np.ones(segments.shape[:2], bool))
    return Sample(segments, valid[:, :used_width].reshape(height, column_count, length)[rows, columns])


def sample_segments(
    values: Real[np.ndarray, "height width bands"],
    valid: Bool[np.ndarray, "height width"] | None = None,
    *,
    count: int = SEGMENT_COUNT,
) -> Sample:
    """Returns `count` row segments of `values` and its mask `valid`; more if most are nodata."""
    sample = _gather_segments(values, valid, count)
    return sample if sample.count_informative() >= count / 4 else _gather_segments(values, valid, 8 * count)


def concatenate_samples(samples: list[Sample]) -> Sample:
    """Returns the segments of all `samples`, which must have the same number of bands."""
    length = min(sample.valid.shape[1] for sample in samples)
    values = np.concatenate([sample.values[:, :length] for sample in samples])
    return Sample(values, np.concatenate([sample.valid[:, :length] for sample in samples]))


class _Statistics(NamedTuple):
    low: float
    median: float
    high: float
    step: float
    """The smallest difference between two values."""
    fill_values: tuple[float, ...]


def _get_quantile(sorted_values: Float[np.ndarray, " n"], fraction: float) -> float:
    return float(sorted_values[round(fraction * (len(sorted_values) - 1))])


def _find_fill_masks(
    bands: Float[np.ndarray, "bands segments length"],
    brightness: Float[np.ndarray, "segments length"],
    valid: Bool[np.ndarray, "segments length"],
) -> dict[float, Bool[np.ndarray, "segments length"]]:
    """Returns the pixels of each untagged fill value in `bands`.

    A fill value is the same in all bands, is zero or an extreme, and either covers whole segments or lies apart from
    the other values. Clipped shadows do neither.
    """
    is_neutral = valid & (bands[0] == bands[-1]) & (bands[0] == bands[len(bands) // 2])
    first_band = bands[0][valid]
    masks = {
        value: is_neutral & (bands[0] == value) for value in (0.0, float(first_band.min()), float(first_band.max()))
    }
    non_fill_values = np.sort(brightness[valid & ~functools.reduce(np.logical_or, masks.values())][::7])
    if not len(non_fill_values):
        return masks
    low, high = _get_quantile(non_fill_values, 0.01), _get_quantile(non_fill_values, 0.99)

    def is_fill(value: float, mask: Bool[np.ndarray, "segments length"]) -> bool:
        run_pixel_count = np.count_nonzero(mask.all(axis=1)) * mask.shape[1]
        return run_pixel_count > np.count_nonzero(mask) / 3 or max(low - value, value - high) > (high - low) / 10

    return {value: mask for value, mask in masks.items() if is_fill(value, mask)}


def _find_gap(sorted_values: Float[np.ndarray, " n"]) -> float:
    """Returns the last of `sorted_values` below a gap to a far brighter population, or infinity if there is none."""
    upper_half = sorted_values[len(sorted_values) // 2 :]
    gaps = np.flatnonzero((upper_half[1:] > _OUTLIER_RATIO * upper_half[:-1]) & (upper_half[:-1] > 0))
    return float(upper_half[gaps[0]]) if len(gaps) else math.inf


def _find_ground_limit(segments: Float[np.ndarray, "segments length"]) -> float:
    """Returns the brightness above which the pixels of `segments` are cloud or glint, judged by texture."""
    maxima = segments.max(axis=1)
    segments, maxima = segments[maxima > 0], maxima[maxima > 0]
    if len(segments) < 16 or segments.shape[1] < 8:
        return math.inf
    # Ground has texture in proportion to its brightness. Second differences ignore the ramp at a cloud's edge,
    # and their quantile ignores a single step or hot pixel.
    curvature = np.sort(np.abs(np.diff(segments, n=2)))
    texture_ratios = curvature[:, round(0.7 * curvature.shape[1])] / maxima
    is_textured = texture_ratios >= min(_MIN_TEXTURE_RATIO, _get_quantile(np.sort(texture_ratios), 0.75))
    ground_maximum = _get_quantile(np.sort(maxima[is_textured]), 0.98)
    # A cloud's edge has every level, so it would raise the white level to any limit above the ground's own.
    has_cloud = np.mean(~is_textured & (segments.min(axis=1) > _CLOUD_RATIO * ground_maximum)) > _MIN_CLOUD_FRACTION
    return ground_maximum if has_cloud else _OUTLIER_RATIO * ground_maximum


def _compute_statistics(sample: Sample) -> _Statistics | None:
    """Returns the levels of the ground in `sample`, or None if it is constant or has no valid pixel."""
    dtype = np.float32 if sample.values.dtype.kind in "iu" and sample.values.itemsize <= 2 else np.float64
    bands: np.ndarray = np.ascontiguousarray(np.moveaxis(sample.values, -1, 0), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        brightness = bands.mean(axis=0)
    valid = sample.valid & np.isfinite(brightness)
    if not valid.any():
        return None
    fill_masks = _find_fill_masks(bands, brightness, valid)
    for mask in fill_masks.values():
        valid &= ~mask
    sorted_values = np.sort(brightness[valid])
    if not len(sorted_values) or sorted_values[0] == sorted_values[-1]:
        return None

    # Resampling blends a negative fill value into the pixels beside it.
    shadow, midtone = _get_quantile(sorted_values, 0.02), _get_quantile(sorted_values, 0.75)
    lower_threshold = shadow - 4 * (midtone - shadow)
    valid &= brightness >= lower_threshold
    sorted_values = sorted_values[sorted_values >= lower_threshold]
    black = _get_quantile(sorted_values, _TAIL_FRACTION)
    brightness -= black
    valid &= brightness <= _find_gap(sorted_values - black)
    valid &= brightness <= _find_ground_limit(brightness[valid.all(axis=1)])

    inliers = np.sort(bands.reshape(len(bands), -1).compress(valid.ravel(), axis=1), axis=None)
    low, median, high = (_get_quantile(inliers, fraction) for fraction in (_TAIL_FRACTION, 0.5, 1 - _TAIL_FRACTION))
    if high == low:
        return None
    fill_values = tuple(
        value
        for value, mask in fill_masks.items()
        if mask.mean() >= _MIN_FILL_FRACTION and max(low - value, value - high) > high - low
    )
    differences = np.diff(inliers)
    return _Statistics(low, median, high, float(differences[differences > 0].min()), fill_values)


def _is_clearly_well_exposed(sample: Sample) -> bool:
    """Tests a subsample of 8-bit values, so that most images skip the full statistics."""
    values = sample.values[::3, ::4][sample.valid[::3, ::4]]
    sorted_values = np.sort(values[(values > 0) & (values < 255)], kind="stable")
    if not len(sorted_values):
        return False
    shadow, midtone, highlight = (_get_quantile(sorted_values, fraction) for fraction in (0.01, 0.4, 0.9))
    return midtone >= max(_DARK_MEDIAN[0], shadow + _DARK_UNDER_HAZE[0]) and highlight - shadow >= _LOW_RANGE[0]


def _compute_strength(value: float, limits: tuple[float, float]) -> float:
    return min(max((limits[0] - value) / (limits[0] - limits[1]), 0.0), 1.0)


def _stretch_8_bit_range(statistics: _Statistics) -> tuple[float, float]:
    """Returns the black and white levels for 8-bit data, which are 0 and 255 unless it is dark or has a low range."""
    low, median, high = statistics.low, statistics.median, statistics.high
    strength = max(
        _compute_strength(high - low, _LOW_RANGE),
        _compute_strength(median, _DARK_MEDIAN),
        _compute_strength(255 * (median - low) / (high - low), _DARK_UNDER_HAZE),
    )
    # A uniform field or lake has a low range too, and its noise must not be amplified to full contrast.
    padding = max(_MIN_RELATIVE_RANGE * high - (high - low), 0) / 2
    return strength * (low - padding), 255 + strength * (high + padding - 255)


def estimate_tone_curve(sample: Sample, *, normalize: bool = True) -> ToneCurve:
    """Returns the curve for the image that `sample` is from.

    Data deeper than 8 bits is always stretched linearly. With `normalize`, so is dark or low-range 8-bit data, and a
    gamma then raises a median that is still dark.
    """
    if sample.values.dtype == np.uint8 and (not normalize or _is_clearly_well_exposed(sample)):
        return IDENTITY
    statistics = _compute_statistics(sample)
    if statistics is None:
        return IDENTITY
    black, median, white, step, fill_values = statistics
    if sample.values.dtype.kind in "iu" and black >= 0 and white <= 255:
        black, white = _stretch_8_bit_range(statistics) if normalize else (0.0, 255.0)
    if sample.values.dtype == np.uint8:
        # 0 and 255 are also shadow and white paint.
        fill_values = ()
    level = max(255 * (median - black) / (white - black), 1.0)
    strength = _compute_strength(level, _DARK_MEDIAN) if normalize else 0.0
    if not strength:
        return ToneCurve(black, white, 1.0, fill_values)
    target_level = level + strength * (_TARGET_MEDIAN - level)
    median_exponent = math.log(target_level / 255) / math.log(level / 255)
    # With few levels, a strong gamma turns the first quantization step into false edges.
    step_fraction = min(step / (white - black), _MAX_FIRST_STEP / 255)
    banding_exponent = math.log(_MAX_FIRST_STEP / 255) / math.log(step_fraction)
    exponent = max(median_exponent, banding_exponent, _MIN_EXPONENT)
    return ToneCurve(black, white, exponent, fill_values)


def convert_to_rgb(
    image: Real[np.ndarray, "height width 3"], *, normalize: Normalization = True
) -> tuple[UInt8[np.ndarray, "height width 3"], Bool[np.ndarray, "height width"] | None]:
    """Returns `image` as uint8 RGB, and its valid pixels, or None if all are valid.

    `image` has any integer or floating-point dtype. A pixel is nodata if it is masked in all bands of a masked array,
    or is not finite, or has an untagged fill value. See `Normalization` for `normalize`.
    """
    values = np.asarray(image)
    if values.dtype.kind not in "iuf" or values.ndim != 3 or values.shape[2] != 3:
        raise InputError(
            f"image must be an integer or floating-point RGB array of shape (height, width, 3), "
            f"got {values.dtype} {values.shape}"
        )
    if not values.size:
        return values.astype(np.uint8), None
    valid = None
    # numpy.ma is slow to import, so the attribute is tested in place of the class.
    mask = np.asarray(getattr(image, "mask", False))
    if mask.any():
        valid = ~(mask[..., 0] & mask[..., 1] & mask[..., 2])
    valid = exclude_non_finite(values, valid)
    if isinstance(normalize, ToneCurve):
        curve = normalize
    elif values.dtype == np.uint8 and not normalize:
        curve = IDENTITY
    else:
        curve = estimate_tone_curve(sample_segments(values, valid), normalize=normalize)
    valid = curve.exclude_fill(values, valid)
    return curve.apply(values), None if valid is None or valid.all() else valid


def exclude_non_finite(
    values: Real[np.ndarray, "height width bands"], valid: Bool[np.ndarray, "height width"] | None
) -> Bool[np.ndarray, "height width"] | None:
    """Returns the mask `valid` of `values`, cleared where any band is NaN or infinite."""
    if values.dtype.kind != "f":
        return valid
    is_finite: np.ndarray = functools.reduce(np.logical_and, map(np.isfinite, np.moveaxis(values, -1, 0)))
    return is_finite if valid is None else valid & is_finite
