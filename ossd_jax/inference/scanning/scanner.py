"""Tiled inference on image files of any size, with detections in each file's pixel coordinates."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.rasters.base import Bands
from ossd_jax.formats.sources.paths import is_remote
from ossd_jax.imaging.windows import Window, get_full_window
from ossd_jax.inference.detector import Detector, apply_nms, check_gsd
from ossd_jax.inference.gsd_estimation import GsdEvidence, compute_gsd_ratio, get_max_estimated_gsd, warn_undecided_gsd
from ossd_jax.inference.scanning.coverage import compute_searched_area, convert_to_pixels
from ossd_jax.inference.scanning.gsd_sharing import estimate_shared_gsds
from ossd_jax.inference.scanning.local_executor import Executor, run_tasks_locally
from ossd_jax.inference.scanning.raster_info import (
    NEIGHBOUR_MARGIN_METRES,
    RasterInfo,
    find_neighbours,
    read_raster_info,
)
from ossd_jax.inference.scanning.tasks import (
    DetectionOptions,
    Task,
    create_gsd_tasks,
    create_window_tasks,
    deserialize_detections,
    get_window_gaps,
)
from ossd_jax.records import Detections, ImageEntry

if TYPE_CHECKING:
    from jaxtyping import Float
    from shapely import Geometry

    from ossd_jax.inference.scanning.journal import Journal

_MAX_ESTIMATE_ERROR_RATIO = 1.5


@dataclasses.dataclass
class ScanResult:
    """The result of a scan. Each raster is in `detections` or in `failures`, unless it lies outside the area."""

    detections: dict[RasterInfo, Detections] = dataclasses.field(default_factory=dict)
    failures: dict[RasterInfo, InputError] = dataclasses.field(default_factory=dict)
    estimates: dict[RasterInfo, float | None] = dataclasses.field(default_factory=dict)
    """The estimated gsd of each raster that had none. None if it is undecided: `detections` is then empty."""
    searched_windows: dict[RasterInfo, Window] = dataclasses.field(default_factory=dict)
    """The full window of each raster, or the bounds of the area in it."""
    searched_areas: dict[RasterInfo, Geometry] = dataclasses.field(default_factory=dict)
    """For each georeferenced raster, the ground that was searched, in normalized longitude and latitude."""
    resumed_count: int = 0
    """How many tasks the journal already held."""

    def add_failure(self, raster: RasterInfo, error: InputError) -> None:
        """Records `error` if it is the first for `raster`, under the path that the user gave."""
        message = str(error).removeprefix(f"{raster.path}: ")
        self.failures.setdefault(raster, type(error)(f"{raster.entry.path}: {message}"))

    @property
    def has_network_error(self) -> bool:
        """Whether any of `failures` is a `NetworkError`."""
        return any(isinstance(error, NetworkError) for error in self.failures.values())


def _convert_area_to_pixels(area: Geometry, raster: RasterInfo) -> Geometry:
    import shapely

    georeference = raster.georeference
    if not georeference:
        raise InputError("has no georeference, which --area needs")
    # Clipped first, since distant coordinates may be undefined in the raster's CRS.
    clipped_area = area.intersection(raster.compute_footprint(NEIGHBOUR_MARGIN_METRES))
    pixel_area = convert_to_pixels(clipped_area, georeference)
    return (
        pixel_area
        if pixel_area.intersection(shapely.box(0, 0, raster.width, raster.height)).area >= 1
        else shapely.Polygon()
    )


def _has_unverified_gsd(raster: RasterInfo) -> bool:
    return raster.entry.gsd is None and raster.georeference is not None and raster.georeference.may_be_placeholder


def _verify_georeference_gsd(georeference_gsd: float, estimated_gsd: float | None) -> None:
    if estimated_gsd and compute_gsd_ratio(georeference_gsd, estimated_gsd) > _MAX_ESTIMATE_ERROR_RATIO:
        raise InputError(
            f"its georeference is a placeholder at the origin of the CRS: it says {georeference_gsd:.3g} m per pixel, "
            f"but the vehicles indicate {estimated_gsd:.3g}; pass --gsd"
        )


@dataclasses.dataclass(frozen=True)
class RasterScanner:
    """Runs a detector over rasters, window by window."""

    model: DetectionOptions
    area: Geometry | None = None
    """In longitude and latitude. Only vehicles whose centres lie in it are reported."""
    join_rasters: bool = True
    """Whether a raster's edges and nodata are filled from its neighbours. `deduplicate_detections` must follow."""
    executor: Executor = run_tasks_locally
    journal: Journal | None = None
    progress: bool = False
    """Whether to show a progress bar on a terminal."""

    def __call__(self, rasters: Sequence[RasterInfo]) -> ScanResult:
        """Scans `rasters`. A raster that fails is recorded in the result, and does not stop the others."""
        scan = ScanResult()
        areas = self._compute_pixel_areas(scan, rasters)
        resolved = self._resolve_gsds(scan, list(areas))
        neighbours = find_neighbours(list(resolved.values())) if self.join_rasters else {}
        tasks: dict[RasterInfo, Sequence[Task]] = {raster: [] for raster in areas if raster not in scan.failures}
        for raster, resolved_raster in resolved.items():
            with _record_failure(scan, raster):
                tasks[raster] = create_window_tasks(
                    resolved_raster,
                    self.model.detector.config.gsd,
                    neighbours=neighbours.get(resolved_raster, ()),
                    area=areas[raster],
                    coarsest_source=self.model.detector.cascade.coarsest_source,
                )
        for raster, results in self._run_tasks(scan, tasks, "detecting").items():
            self._merge_windows(scan, raster, results, areas[raster])
        # With a URL, drawing an overlay or a map can still fail.
        if self.journal and (scan.has_network_error or any(is_remote(raster.path) for raster in rasters)):
            self.journal.flush()
        return scan

    def _compute_pixel_areas(
        self, scan: ScanResult, rasters: Sequence[RasterInfo]
    ) -> dict[RasterInfo, Geometry | None]:
        """Maps `rasters` to `self.area` in their pixels. Those outside it or with an unsupported gsd are omitted."""
        model_gsd = self.model.detector.config.gsd
        areas: dict[RasterInfo, Geometry | None] = {}
        for raster in rasters:
            with _record_failure(scan, raster):
                area = None if self.area is None else _convert_area_to_pixels(self.area, raster)
                if area is not None and area.is_empty:
                    continue
                if model_gsd and raster.pixel_size:
                    check_gsd(max(raster.pixel_size), model_gsd)
                areas[raster] = area
        return areas

    def _merge_windows(
        self,
        scan: ScanResult,
        raster: RasterInfo,
        results: Sequence[Float[np.ndarray, " values"]],
        area: Geometry | None,
    ) -> None:
        """Adds to `scan` the detections and the coverage of `raster`, from the `results` of its windows."""
        detections = Detections.concatenate([deserialize_detections(result) for result in results])
        if len(results) > 1:
            detections = apply_nms(detections, self.model.detector.config.nms_threshold)
        window = get_full_window(raster.width, raster.height)
        if area is not None:
            import shapely

            window = window.intersect_with(Window.from_points(np.reshape(area.bounds, (2, 2))))
            detections = detections[shapely.intersects_xy(area, detections.boxes[:, 0], detections.boxes[:, 1])]
        scan.searched_windows[raster] = window
        scan.detections[raster] = detections
        if raster.georeference:
            gaps = [get_window_gaps(result) for result in results]
            scan.searched_areas[raster] = compute_searched_area(
                raster.georeference, gaps, area=area, centres=detections.boxes[:, :2]
            )

    def _resolve_gsds(self, scan: ScanResult, rasters: Sequence[RasterInfo]) -> dict[RasterInfo, RasterInfo]:
        """Maps each of `rasters` to a copy with the gsd that the model needs. Those with none are omitted."""
        model_gsd = self.model.detector.config.gsd
        if model_gsd is None:
            return {raster: raster for raster in rasters}
        tasks: dict[RasterInfo, Sequence[Task]] = {
            raster: create_gsd_tasks(raster)
            for raster in rasters
            if not raster.pixel_size or _has_unverified_gsd(raster)
        }
        evidence = {
            raster: GsdEvidence.concatenate([GsdEvidence.from_array(result) for result in results])
            for raster, results in self._run_tasks(scan, tasks, "estimating gsd").items()
        }
        for raster, gsd in estimate_shared_gsds(evidence).items():
            with _record_failure(scan, raster):
                if raster.georeference:
                    _verify_georeference_gsd(raster.georeference.gsd, gsd)
                else:
                    scan.estimates[raster] = gsd if gsd and gsd <= get_max_estimated_gsd(model_gsd) else None
        resolved = {}
        for raster in rasters:
            gsd = scan.estimates.get(raster)
            if gsd:
                resolved[raster] = dataclasses.replace(raster, pixel_size=(gsd, gsd))
            elif raster.pixel_size and raster not in scan.failures:
                resolved[raster] = raster
        return resolved

    def _run_tasks(
        self, scan: ScanResult, tasks: dict[RasterInfo, Sequence[Task]], stage: str
    ) -> dict[RasterInfo, list[Float[np.ndarray, " values"]]]:
        """Returns the results of `tasks` in task order, for each raster with no failure."""
        all_tasks = [(raster, task) for raster, raster_tasks in tasks.items() for task in raster_tasks]
        results = [self.journal.get_result(task) if self.journal else None for _, task in all_tasks]
        pending = [index for index, result in enumerate(results) if result is None]
        scan.resumed_count += len(all_tasks) - len(pending)
        with contextlib.closing(self.executor(self.model, [all_tasks[index][1] for index in pending])) as execution:
            completed = execution
            if self.progress and len(pending) > 1:
                from tqdm import tqdm

                resumed_count = len(all_tasks) - len(pending)
                completed = tqdm(
                    execution,
                    desc=stage,
                    total=len(all_tasks),
                    leave=False,
                    initial=resumed_count,
                    unit="window",
                    delay=1,
                    disable=None,
                )
            for position, task_result in completed:
                raster, task = all_tasks[pending[position]]
                if isinstance(task_result, InputError):
                    scan.add_failure(raster, task_result)
                    continue
                results[pending[position]] = task_result
                if self.journal:
                    self.journal.put_result(task, task_result)
        results_by_raster: dict[RasterInfo, list[Float[np.ndarray, " values"]]] = {
            raster: [] for raster in tasks if raster not in scan.failures
        }
        for (raster, _), result in zip(all_tasks, results, strict=True):
            if raster in results_by_raster and result is not None:
                results_by_raster[raster].append(result)
        return results_by_raster


@contextlib.contextmanager
def _record_failure(scan: ScanResult, raster: RasterInfo) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        scan.add_failure(raster, error)


def detect_in_file(
    detector: Detector,
    entry: ImageEntry,
    *,
    min_score: float | None = None,
    tta: bool = False,
    bands: Bands | None = None,
    normalize: bool = True,
) -> Detections:
    """Returns the vehicles in one image file, by descending score.

    Args:
        detector: The model to run.
        entry: The file. If its `gsd` is None, the gsd comes from the georeference or else from an estimate. An
            undecided estimate gives an `UndecidedGsdWarning` and no detections.
        min_score: The lowest score to keep. None is the threshold stored with the weights.
        tta: Whether to apply test-time augmentation.
        bands: The 1-based indices of the red, green and blue bands, or of one grey band.
        normalize: Whether to correct dark and low-range imagery.
    """
    raster = read_raster_info(entry, bands, normalize=normalize)
    scan = RasterScanner(DetectionOptions(detector, min_score, tta))([raster])
    if scan.failures:
        raise scan.failures[raster]
    if None in scan.estimates.values():
        warn_undecided_gsd(entry.name, stacklevel=2)
    return scan.detections[raster]
