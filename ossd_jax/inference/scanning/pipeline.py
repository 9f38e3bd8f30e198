"""The detection pipeline behind `ossd detect`: input paths to results, and results to output files."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ossd_jax.errors import InputError
from ossd_jax.formats.detections import crops, overlay
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.georeference import parse_crs
from ossd_jax.formats.image_list import find_images
from ossd_jax.formats.rasters.base import Bands
from ossd_jax.formats.sources.paths import VirtualPath, get_source_key, make_labels_unique
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.gsd_estimation import compute_gsd_ratio
from ossd_jax.inference.scanning import output_plan
from ossd_jax.inference.scanning.dask_executor import create_dask_executor
from ossd_jax.inference.scanning.deduplication import deduplicate_detections
from ossd_jax.inference.scanning.journal import Journal
from ossd_jax.inference.scanning.local_executor import Executor, run_tasks_locally
from ossd_jax.inference.scanning.overlap_check import check_distinct_ground
from ossd_jax.inference.scanning.photos.survey import is_drone_photo, scan_with_photos
from ossd_jax.inference.scanning.raster_info import MAX_EQUAL_GSD_RATIO, RasterInfo, read_raster_info
from ossd_jax.inference.scanning.scanner import RasterScanner, ScanResult
from ossd_jax.inference.scanning.tasks import DetectionOptions
from ossd_jax.inference.scanning.tone_sharing import share_tone_curves
from ossd_jax.records import ImageEntry

if TYPE_CHECKING:
    from shapely import Geometry

    from ossd_jax.analysis.arguments import PolygonArgument
    from ossd_jax.formats.vector_layers import Polygons

_MAX_WARNINGS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    """What to search, and how. Each attribute is the `ossd detect` flag of the same name.

    Attributes:
        sources: Images, directories and CSV image lists.
        gsd: Metres per pixel of every image. None takes it from the image list, the georeference or an estimate.
        min_score: The lowest score to keep. None is the threshold stored with the weights.
        weights: A bundled model's name, a weights file, a training workdir or a loaded detector.
        engine: `jax` or `openvino`. None selects the faster one.
        tta: Whether to apply test-time augmentation.
        bands: The 1-based indices of the red, green and blue bands, or of one grey band.
        normalize: Whether to correct dark and low-range imagery.
        crs: The coordinate system of files that have a geotransform but no CRS.
        area: A polygon layer or GeoDataFrame that limits the search.
        zones: A polygon layer or GeoDataFrame whose features each get a vehicle count.
        capacity_field: The field of the zones that holds their number of parking spaces, for the map's occupancy.
        title: The heading of the map.
        merge: Whether a vehicle in the overlap of two rasters is reported once.
        scheduler: The address of a Dask scheduler.
    """

    sources: tuple[Path, ...]
    gsd: float | None = None
    min_score: float | None = None
    weights: str | Path | Detector = "fast"
    engine: str | None = None
    tta: bool = False
    bands: Bands | None = None
    normalize: bool = True
    crs: str | None = None
    area: PolygonArgument | None = None
    zones: PolygonArgument | None = None
    capacity_field: str | None = None
    title: str | None = None
    merge: bool = True
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if not self.sources:
            raise InputError("at least one image, directory or CSV list is required")
        if self.gsd is not None and not 0 < self.gsd < math.inf:
            raise InputError(f"gsd must be a number of metres per pixel above 0, got {self.gsd:g}")
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1, got {self.min_score:g}")


@dataclasses.dataclass
class Reporter:
    """Collects warnings and per-input errors, and passes each to `on_message` at once.

    An error stops the run only if `raise_errors` is set.
    """

    on_message: Callable[[str], None] | None = None
    show_progress: bool = False
    raise_errors: bool = False
    warnings: list[str] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    def add_warning(self, message: str) -> None:
        """Records `message` as a warning."""
        self.warnings.append(message)
        if self.on_message:
            self.on_message(message)

    def add_error(self, error: InputError | OSError) -> None:
        """Records `error` as the failure of one input."""
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
        if self.raise_errors:
            raise InputError(message) from None
        self.errors.append(message)
        if self.on_message:
            self.on_message(message)

    def track_progress[Item](self, images: Sequence[Item], stage: str) -> Iterable[Item]:
        """Iterates over `images`, with a progress bar labelled `stage` if `show_progress` is set."""
        if not self.show_progress or len(images) < 2:
            return images
        from tqdm import tqdm

        return tqdm(images, stage, leave=False, unit="image", delay=1, disable=None)


@dataclasses.dataclass(frozen=True)
class PipelineInputs:
    """The images and polygon layers that `PipelineOptions` names. Polygons are in longitude and latitude."""

    entries: Sequence[ImageEntry]
    area: Geometry | None
    zones: Polygons | None


@dataclasses.dataclass(frozen=True)
class PipelineResults:
    """The detections of one run."""

    detection_results: DetectionResults
    """Each vehicle once, with the zone counts."""
    unmerged_results: DetectionResults
    """Every vehicle that each image shows, for overlays."""
    resumed_task_count: int
    journal: Journal | None


def _list_entries(options: PipelineOptions, reporter: Reporter) -> list[ImageEntry]:
    """Returns each image file once, under a unique name. Overlays and crops in directories are excluded."""
    entries: dict[object, ImageEntry] = {}
    for source in options.sources:
        try:
            source_entries = find_images(source, on_error=reporter.add_error)
        except InputError as error:
            reporter.add_error(error)
            continue
        for entry in source_entries:
            if not (entry.name.endswith((overlay.SUFFIX, crops.SUFFIX)) and source.is_dir()):
                entries.setdefault(get_source_key(entry.path), entry)
    unique_paths = make_labels_unique([entry.path for entry in entries.values()])
    listed = [
        dataclasses.replace(entry, path=path, name=str(path)) if isinstance(path, VirtualPath) else entry
        for entry, path in zip(entries.values(), unique_paths, strict=True)
    ]
    name_counts = collections.Counter(entry.name for entry in listed)

    def finalize_entry(entry: ImageEntry) -> ImageEntry:
        unique_name = entry.name if name_counts[entry.name] == 1 else str(entry.path)
        printable_name = unique_name.encode(errors="backslashreplace").decode()
        return dataclasses.replace(entry, name=printable_name, gsd=options.gsd or entry.gsd)

    return [finalize_entry(entry) for entry in listed]


def _load_layers(options: PipelineOptions) -> tuple[Geometry | None, Polygons | None]:
    """Returns the area and the zones. A run without them does not import the vector libraries."""
    if options.area is None and options.zones is None and not options.capacity_field:
        return None, None
    from ossd_jax.analysis.arguments import load_area, load_zones

    return load_area(options.area), load_zones(options.zones, capacity_field=options.capacity_field)


def read_inputs(options: PipelineOptions, reporter: Reporter) -> PipelineInputs:
    """Reads the polygon layers and lists the images of `options`. An unusable source is an error in `reporter`."""
    area, zones = _load_layers(options)
    entries = _list_entries(options, reporter)
    if not entries and not reporter.errors:
        raise InputError(f"{options.sources[0]}: no images in it, apart from overlays and crops")
    return PipelineInputs(entries, area, zones)


def _open_rasters(
    entries: Sequence[ImageEntry], options: PipelineOptions, reporter: Reporter, georeference_users: Sequence[str]
) -> list[RasterInfo]:
    default_crs = parse_crs(options.crs) if options.crs else None
    rasters = []
    for entry in reporter.track_progress(entries, "opening"):
        try:
            raster = read_raster_info(entry, options.bands, default_crs, normalize=options.normalize)
            if georeference_users and raster.rejected_georeference:
                raise InputError(f"{entry.path}: {_describe_gsd_conflict(raster)}; {georeference_users[0]} needs one")
            if georeference_users and not raster.georeference and not is_drone_photo(raster):
                raise InputError(
                    f"{entry.path}: has no georeference, which {georeference_users[0]} needs; a .csv or .html takes "
                    "pixel coordinates, and --crs completes a world file"
                )
            rasters.append(raster)
        except (InputError, OSError) as error:
            reporter.add_error(error)
    return share_tone_curves(rasters)


def _format_estimate_warnings(scan: ScanResult) -> list[str]:
    estimates = {raster: gsd for raster, gsd in scan.estimates.items() if gsd and raster in scan.detections}
    if len(estimates) <= _MAX_WARNINGS:
        return [
            f"{raster.entry.name}: gsd is not set; estimated {gsd:.3g} m per pixel (--gsd sets it)"
            for raster, gsd in estimates.items()
        ]
    finest = min(estimates.values())
    coarsest = max(estimates.values())
    gsd_range = f"{finest:.3g}" if finest == coarsest else f"{finest:.3g} to {coarsest:.3g}"
    return [f"gsd is not set for {len(estimates):,} images; estimated {gsd_range} m per pixel (--gsd sets it)"]


def _describe_gsd_conflict(raster: RasterInfo) -> str | None:
    georeference = raster.georeference or raster.rejected_georeference
    gsd = raster.entry.gsd
    if not (georeference and gsd) or compute_gsd_ratio(gsd, georeference.gsd) <= MAX_EQUAL_GSD_RATIO:
        return None
    conflict = f"using {gsd:g} m per pixel, though its georeference says {georeference.gsd:.3g}"
    return conflict if raster.georeference else f"{conflict}, so the georeference is ignored"


def _report_gsds(scan: ScanResult, reporter: Reporter) -> None:
    conflicts = {raster: _describe_gsd_conflict(raster) for raster in scan.detections}
    conflict_warnings = [f"{raster.entry.name}: {conflict}" for raster, conflict in conflicts.items() if conflict]
    for warning in [*_format_estimate_warnings(scan), *conflict_warnings[:_MAX_WARNINGS]]:
        reporter.add_warning(warning)
    for raster, gsd in scan.estimates.items():
        if gsd is None:
            problem = "gsd is not set and cannot be estimated, so no vehicles are reported; pass --gsd"
            reporter.add_error(InputError(f"{raster.entry.name}: {problem}"))


def _build_detection_results(scan: ScanResult, model: DetectionOptions) -> DetectionResults:
    images = []
    for raster, detections in scan.detections.items():
        gsd = math.sqrt(math.prod(raster.pixel_size)) if raster.pixel_size else scan.estimates.get(raster)
        entry = dataclasses.replace(raster.entry, gsd=gsd, size=(raster.width, raster.height))
        image = ImageResult(
            entry,
            detections,
            scan.searched_windows[raster],
            raster.georeference,
            raster.bands,
            normalize=raster.normalize,
            searched_area=scan.searched_areas.get(raster),
        )
        images.append(image)
    min_score = model.detector.score_threshold if model.min_score is None else model.min_score
    return DetectionResults(
        images, model.detector.class_names, min_score, score_threshold=model.detector.score_threshold
    )


def compute_results(
    inputs: PipelineInputs,
    options: PipelineOptions,
    reporter: Reporter,
    *,
    journal_path: Path | None = None,
    georeferenced_outputs: Sequence[Path] = (),
) -> PipelineResults | None:
    """Detects the vehicles in `inputs`, and writes nothing but the journal.

    Args:
        inputs: The result of `read_inputs`.
        options: The options that `inputs` was read with.
        reporter: Receives warnings, and an error for each image that fails.
        journal_path: Where finished windows are stored so that an interrupted run resumes.
        georeferenced_outputs: Outputs whose format makes an image with no georeference an error.

    Returns:
        The results, or None if every image failed.
    """
    georeference_users = [
        flag for flag, layer in (("--area", inputs.area), ("--zones", inputs.zones)) if layer is not None
    ]
    georeference_users += [f"a {path.suffix}" for path in georeferenced_outputs]
    rasters = _open_rasters(inputs.entries, options, reporter, georeference_users)
    if not rasters:
        return None
    if options.merge:
        check_distinct_ground(rasters, area=inputs.area)

    weights = options.weights
    detector = Detector.load(weights, options.engine) if isinstance(weights, str | Path) else weights
    model = DetectionOptions(detector, options.min_score, options.tta)
    journal = Journal(journal_path, model) if journal_path else None
    with contextlib.ExitStack() as stack:
        executor: Executor = run_tasks_locally
        if options.scheduler:
            executor = stack.enter_context(create_dask_executor(options.scheduler, reporter.add_warning))
        scanner = RasterScanner(
            model,
            area=inputs.area,
            join_rasters=options.merge,
            executor=executor,
            journal=journal,
            progress=reporter.show_progress,
        )
        scan = scan_with_photos(
            scanner, rasters, georeference_users=georeference_users, on_warning=reporter.add_warning
        )
    for error in scan.failures.values():
        reporter.add_error(error)
    if not scan.detections:
        if not scan.failures:
            area_name = options.area if isinstance(options.area, Path) else "area"
            raise InputError(f"{area_name}: covers no part of the images")
        return None
    _report_gsds(scan, reporter)

    detection_results = unmerged_results = _build_detection_results(scan, model)
    if options.merge:
        iou_threshold = model.detector.config.nms_threshold
        detections = deduplicate_detections(scan.detections, scan.searched_areas, iou_threshold=iou_threshold)
        detection_results = _build_detection_results(dataclasses.replace(scan, detections=detections), model)
    detection_results = dataclasses.replace(
        detection_results, is_mosaic=options.merge, title=options.title, capacity_field=options.capacity_field
    )
    if inputs.zones:
        from ossd_jax.analysis.zone_assignment import add_zones

        detection_results = add_zones(detection_results, inputs.zones)
    return PipelineResults(detection_results, unmerged_results, scan.resumed_count, journal)


def write_outputs(results: PipelineResults, plan: output_plan.OutputPlan, reporter: Reporter) -> None:
    """Writes `results` to the paths of `plan`. An overlay or crop that cannot be drawn is an error in `reporter`."""
    output_plan.write_results(plan, results.detection_results)
    for image in reporter.track_progress(results.unmerged_results.images if plan.overlay_paths else [], "drawing"):
        try:
            output_plan.write_overlay(plan, image)
        except InputError as error:
            reporter.add_error(error)
    images = results.detection_results.images
    for image in reporter.track_progress(images if plan.crop_directories else [], "cropping"):
        try:
            crops.write_crops(plan.crop_directories[image.entry.path], image, images, plan.policy)
        except InputError as error:
            reporter.add_error(error)


def _list_other_input_paths(options: PipelineOptions) -> list[Path]:
    paths = [*options.sources, *(source / "images.csv" for source in options.sources)]
    return [*paths, *(layer for layer in (options.area, options.zones) if isinstance(layer, Path))]


def run_pipeline(
    options: PipelineOptions, outputs: output_plan.OutputOptions, reporter: Reporter
) -> tuple[PipelineResults | None, output_plan.OutputPlan]:
    """Validates `outputs`, detects the vehicles that `options` describes, and writes them.

    Returns:
        The results, or None if every input failed and nothing was written; and the output paths. Warnings and the
        errors of single inputs are in `reporter`.
    """
    has_zones = options.zones is not None
    output_plan.validate_output_options(outputs, has_zones=has_zones)
    if outputs.label_format:
        # An image's labels must include the vehicles that an overlapping image shows too.
        options = dataclasses.replace(options, merge=False)
    inputs = read_inputs(options, reporter)
    plan = output_plan.plan_outputs(
        outputs,
        entries=inputs.entries,
        weights=options.weights,
        other_input_paths=_list_other_input_paths(options),
        has_zones=has_zones,
    )
    results = compute_results(
        inputs,
        options,
        reporter,
        journal_path=Path(f"{outputs.paths[0].resolve()}.resume") if outputs.paths else None,
        georeferenced_outputs=output_plan.list_georeferenced_outputs(outputs),
    )
    if results:
        if outputs.crop_directory:
            named = crops.add_crop_names(results.detection_results, plan.crop_directories, root=outputs.crop_directory)
            results = dataclasses.replace(results, detection_results=named)
        write_outputs(results, plan, reporter)
        if results.journal and not reporter.errors:
            results.journal.discard()
    return results, plan
