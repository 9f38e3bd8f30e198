"""`compare_vehicles`: loads two dates, from layers or by detection, and compares them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ossd_jax.analysis import arguments
from ossd_jax.analysis.arguments import PathArgument, PolygonArgument
from ossd_jax.analysis.changes import Comparison, add_change_counts, compare_results, list_changes, select_threshold
from ossd_jax.analysis.counting import clip_to_area, list_imagery_paths
from ossd_jax.analysis.offset_field import DEFAULT_MAX_OFFSET
from ossd_jax.analysis.vehicle_results import VehicleResults
from ossd_jax.analysis.zones import CHANGES, have_overlap
from ossd_jax.errors import InputError
from ossd_jax.formats.detections.layer_results import read_layer_results
from ossd_jax.formats.labels.format_detection import is_vehicle_layer
from ossd_jax.formats.vector_layers import pause_garbage_collection
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.scanning.api import detect_vehicles
from ossd_jax.inference.scanning.weak_detections import add_weak_detections, count_borderline_vehicles

if TYPE_CHECKING:
    from ossd_jax.formats.detections.results import DetectionResults

MAX_OFFSET_LIMIT = 50.0
WEAK_SCORE_FRACTION = 0.4
"""Rasters are searched down to this fraction of the threshold, for evidence that a vehicle stayed."""

_COMPLETE_LAYER_FRACTION = 0.6
"""A layer that reaches down to this fraction of the threshold is not searched again."""
_LOGGER = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ComparisonResults(VehicleResults):
    """The results of `compare_vehicles`. Each vehicle occurs once, with the column `change`.

    Attributes:
        offset: The median metres east and north by which the later date was displaced, which have been removed. None
            if no offset was estimated.
    """

    offset: tuple[float, float] | None

    @property
    def change_counts(self) -> dict[str, int]:
        """The number of vehicles that arrived, departed and stayed."""
        counts = collections.Counter(list_changes(self.detection_results))
        return {change: counts[change] for change in CHANGES}


def _load_layer(source: Any, *, on_warning: Callable[[str], None]) -> VehicleResults | None:
    """Returns the vehicles of `source`, or None if it is imagery."""
    if isinstance(source, VehicleResults):
        return source
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None or not is_vehicle_layer(path):
        return None
    results = read_layer_results(path, on_warning=on_warning)
    return VehicleResults(results, input_paths=[path, *list_imagery_paths(results)])


def _validate_date(results: DetectionResults, *, name: str) -> None:
    image = next((image for image in results.images if not image.has_ground_boxes), None)
    if image:
        raise InputError(f"{image.entry.name}: has no georeference, which a comparison needs")
    if any(image.date for image in results.images):
        raise InputError(f"{name} is a comparison, which holds two dates; pass the vehicles of one date")
    if not results.is_mosaic and have_overlap(results.images):
        raise InputError(f"{name} holds some vehicles twice, because its images overlap; detect without --nomerge")


@dataclasses.dataclass
class _DateScanner:
    """Runs the model, which is loaded on first use. The attributes are arguments of `compare_vehicles`."""

    weights: PathArgument | Detector
    engine: str | None
    detection_options: dict[str, Any]
    warnings: list[str] = dataclasses.field(default_factory=list)

    def add_warning(self, message: str) -> None:
        self.warnings.append(message)
        _LOGGER.warning("%s", message)

    @functools.cached_property
    def detector(self) -> Detector:
        if isinstance(self.weights, str | os.PathLike):
            return Detector.load(os.fspath(self.weights), self.engine)
        return self.weights

    def detect_date(self, source: Any, *, threshold: float | None, **options: Any) -> VehicleResults:
        weak_score = WEAK_SCORE_FRACTION * (self.detector.score_threshold if threshold is None else threshold)
        options = {"on_message": self.add_warning, **self.detection_options, **options}
        return detect_vehicles(source, weights=self.detector, min_score=weak_score, **options)

    def complete_layer(
        self, layer: DetectionResults, comparison: Comparison, *, change: str, rescan: bool
    ) -> DetectionResults:
        """Returns `layer`, the date that lacks the vehicles with `change`, with its weak detections if possible."""
        threshold = comparison.results.min_score
        if layer.min_score <= _COMPLETE_LAYER_FRACTION * threshold:
            return layer
        borderline_count = count_borderline_vehicles(comparison.results, change)
        if not borderline_count:
            return layer
        has_imagery = all(image.has_imagery for image in layer.images)
        if rescan and has_imagery and self._is_source_model(layer):
            detect = functools.partial(self.detect_date, threshold=threshold)
            return add_weak_detections(layer, detect=detect)
        self.add_warning(
            f"{borderline_count:,} {change} vehicles score near the threshold, below which the other date's layer "
            "holds nothing; for a reliable result, provide its rasters and weights, or detect with --min_score=0.1"
        )
        return layer

    def _is_source_model(self, layer: DetectionResults) -> bool:
        has_classes = layer.class_names[: len(self.detector.class_names)] == tuple(self.detector.class_names)
        return has_classes and layer.score_threshold in (None, self.detector.score_threshold)


def compare_vehicles(
    before: Any,
    after: Any,
    *,
    zones: PolygonArgument | None = None,
    area: PolygonArgument | None = None,
    min_score: float | None = None,
    max_offset: float = DEFAULT_MAX_OFFSET,
    rescan: bool = True,
    title: str | None = None,
    weights: PathArgument | Detector = "fast",
    engine: str | None = None,
    **detection_options: Any,
) -> ComparisonResults:
    """Marks each vehicle of two dates as arrived, departed or stayed, where both were searched. It writes nothing.

    Args:
        before: The earlier date: a layer as for `count_vehicles`, imagery as for `detect_vehicles`, or their result.
        after: The later date, likewise. Its offset from `before` is estimated and removed.
        zones: A polygon layer or GeoDataFrame whose features each get a count for each date and each change.
        area: A polygon layer or GeoDataFrame that limits the comparison.
        min_score: The score that a vehicle needs on at least one date. By default the model's threshold, or the
            threshold of a layer if that is higher.
        max_offset: The largest offset to search for, in metres. 0 assumes that there is none.
        rescan: Whether to search a layer's rasters again where a change may be due to the layer's threshold.
        title: The heading of the map.
        weights: The model for imagery, as for `detect_vehicles`.
        engine: Its engine.
        **detection_options: Further options of `detect_vehicles` for imagery, such as `bands` or `tta`.
    """
    arguments.validate_min_score(min_score)
    if not 0 <= max_offset <= MAX_OFFSET_LIMIT:
        raise InputError(f"max_offset must be from 0 to {MAX_OFFSET_LIMIT:g} metres, got {max_offset:g}")
    zone_polygons = arguments.load_zones(zones)
    area_polygon = arguments.load_area(area)
    scanner = _DateScanner(weights, engine, detection_options)
    with pause_garbage_collection():
        layers = [_load_layer(source, on_warning=scanner.add_warning) for source in (before, after)]
    dates = []
    for name, source, layer in zip(("before", "after"), (before, after), layers, strict=True):
        dates.append(scanner.detect_date(source, threshold=min_score, area=area) if layer is None else layer)
        _validate_date(dates[-1].detection_results, name=name)
    earlier, later = (date.detection_results for date in dates)
    if area_polygon is not None:
        earlier, later = (clip_to_area(results, area_polygon) for results in (earlier, later))

    threshold = select_threshold(earlier, later, min_score=min_score)
    comparison = compare_results(earlier, later, min_score=threshold, max_offset=max_offset)
    completed_earlier = scanner.complete_layer(earlier, comparison, change="arrived", rescan=rescan)
    completed_later = scanner.complete_layer(later, comparison, change="departed", rescan=rescan)
    if completed_earlier is not earlier or completed_later is not later:
        comparison = compare_results(completed_earlier, completed_later, min_score=threshold, max_offset=max_offset)
    results = add_change_counts(comparison, zone_polygons) if zone_polygons else comparison.results
    if max_offset and comparison.offset is None:
        scanner.add_warning(
            f"no offset of up to {max_offset:g} m aligns the dates, so their coordinates are compared as they are"
        )
    return ComparisonResults(
        dataclasses.replace(results, title=title),
        producer="compare",
        input_paths=[*dates[0].input_paths, *dates[1].input_paths, *arguments.list_paths(zones, area)],
        warnings=scanner.warnings,
        errors=[*dates[0].errors, *dates[1].errors],
        offset=comparison.offset,
    )
