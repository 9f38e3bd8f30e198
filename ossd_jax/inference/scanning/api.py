"""`detect_vehicles`: converts Python arguments to the options of the detection pipeline, and runs it."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ossd_jax.analysis.vehicle_results import VehicleResults
from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import parse_crs
from ossd_jax.formats.rasters.base import Bands
from ossd_jax.formats.sources.paths import parse_source
from ossd_jax.inference.detector import Detector
from ossd_jax.inference.scanning.output_plan import OutputOptions
from ossd_jax.inference.scanning.pipeline import PipelineOptions, Reporter, run_pipeline

if TYPE_CHECKING:
    from affine import Affine

    from ossd_jax.analysis.arguments import PathArgument, PolygonArgument

_LOGGER = logging.getLogger(__name__)


class AllInputsFailedError(InputError):
    """No image could be searched, although `skip_errors` was set. Each failure has been reported already."""


def _is_array(source: Any) -> bool:
    # A pandas Series of paths converts to an array too, but an image has at least two axes.
    return getattr(source, "ndim", 2) > 1 and (hasattr(source, "__array__") or hasattr(source, "__array_interface__"))


def _parse_sources(source: Any, *, transform: Affine | None, crs: str | None) -> tuple[Path, ...]:
    is_collection = isinstance(source, Iterable) and not (isinstance(source, str | bytes) or _is_array(source))
    sources = list(source) if is_collection else [source]
    if transform is None:
        return tuple(map(parse_source, sources))
    if not (len(sources) == 1 and _is_array(sources[0]) and crs):
        raise InputError("transform georeferences one array, so it requires crs and a single array as source")
    return (parse_source(sources[0], transform=transform, crs=parse_crs(crs)),)


def _parse_path(path: PathArgument | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _parse_output_paths(output: PathArgument | Sequence[PathArgument] | None) -> tuple[Path, ...]:
    paths = [output] if isinstance(output, str | os.PathLike) else output or []
    return tuple(Path(path).expanduser() for path in paths)


def _parse_layer(layer: PolygonArgument | None) -> PolygonArgument | None:
    return _parse_path(layer) if isinstance(layer, str | os.PathLike) else layer


def _parse_bands(bands: str | int | Sequence[int] | None) -> Bands | None:
    if bands is None:
        return None
    text = ",".join(map(str, bands)) if isinstance(bands, Iterable) and not isinstance(bands, str) else str(bands)
    if not re.fullmatch(r"[1-9]\d{0,4}((,[1-9]\d{0,4}){2})?", text.replace(" ", "")):
        raise InputError(f"--bands must be one or three band numbers, where the first band is 1, got {text}")
    return tuple(map(int, text.split(",")))


def _format_crs(crs: Any) -> str | None:
    if crs is None or isinstance(crs, str):
        return crs
    return str(crs.to_wkt()) if hasattr(crs, "to_wkt") else f"EPSG:{crs}"


def detect_vehicles(
    source: Any,
    *,
    gsd: float | None = None,
    min_score: float | None = None,
    weights: PathArgument | Detector = "fast",
    engine: str | None = None,
    tta: bool = False,
    bands: str | int | Sequence[int] | None = None,
    normalize: bool = True,
    crs: Any = None,
    transform: Affine | None = None,
    area: PolygonArgument | None = None,
    zones: PolygonArgument | None = None,
    capacity_field: str | None = None,
    merge: bool = True,
    scheduler: str | None = None,
    output: PathArgument | Sequence[PathArgument] | None = None,
    format: str | None = None,
    overlay: PathArgument | None = None,
    crops: PathArgument | None = None,
    title: str | None = None,
    overwrite: bool = False,
    skip_errors: bool = False,
    progress: bool = False,
    on_message: Callable[[str], None] | None = None,
) -> VehicleResults:
    """Finds the vehicles in images of any size, as `ossd detect` does. It writes only the outputs that are named.

    Args:
        source: An image, a directory, a CSV image list, an HTTP(S) URL, a `/vsi` path, an open rasterio dataset, an
            array of shape (height, width), (height, width, bands) or (bands, height, width), or a list of those.
        gsd: Metres per pixel of every image. By default it is from the image list, the georeference or an estimate.
        min_score: The lowest score to keep. By default it is the model's threshold.
        weights: `fast`, `accurate`, a weights file, a training workdir, or a `Detector` to reuse between calls.
        engine: `jax` or `openvino`. By default the faster one. A `Detector` keeps its own.
        tta: Whether to average over eight rotations and flips.
        bands: The 1-based indices of the red, green and blue bands, or of one grey band.
        normalize: Whether to correct dark and low-range imagery.
        crs: The coordinate system of an array, or of files that have a geotransform but no CRS: text, an EPSG code or
            a CRS object.
        transform: The affine transform from the pixels of an array to `crs`.
        area: A polygon layer or GeoDataFrame that limits the search.
        zones: A polygon layer or GeoDataFrame whose features each get a vehicle count.
        capacity_field: The field of `zones` with their number of parking spaces. By default `capacity`, if it exists.
        merge: Whether a vehicle in the overlap of two rasters is reported once.
        scheduler: The address of a Dask scheduler.
        output: One or more files to write, whose extensions select their formats. With one, an interrupted run resumes.
        format: The name of a label format to write to `output` instead.
        overlay: A directory for an overlay of each image.
        crops: A directory for an aligned crop of each vehicle.
        title: The heading of an HTML map.
        overwrite: Whether to replace files that ossd did not write, or that were edited since.
        skip_errors: Whether to continue without an image that fails, and list it in the result's `errors`.
        progress: Whether to show progress bars on a terminal.
        on_message: Receives each warning and skipped error as one line. By default they are logged.

    Raises:
        InputError: If an argument is invalid, an output is rejected, or an image fails. With `skip_errors`, only if
            every image fails.
    """
    crs_text = _format_crs(crs)
    options = PipelineOptions(
        sources=_parse_sources(source, transform=transform, crs=crs_text),
        gsd=gsd,
        min_score=min_score,
        weights=os.fspath(weights) if isinstance(weights, os.PathLike) else weights,
        engine=engine,
        tta=tta,
        bands=_parse_bands(bands),
        normalize=normalize,
        crs=crs_text,
        area=_parse_layer(area),
        zones=_parse_layer(zones),
        capacity_field=capacity_field,
        title=title,
        merge=merge,
        scheduler=scheduler,
    )
    outputs = OutputOptions(
        paths=_parse_output_paths(output),
        overlay_directory=_parse_path(overlay or None),
        crop_directory=_parse_path(crops or None),
        label_format=format,
        overwrite=overwrite,
    )
    reporter = Reporter(on_message=on_message or _LOGGER.warning, show_progress=progress, raise_errors=not skip_errors)
    results, plan = run_pipeline(options, outputs, reporter)
    if results is None:
        raise AllInputsFailedError(f"every input failed; the first error was: {reporter.errors[0]}")
    return VehicleResults(
        results.detection_results,
        unmerged_results=results.unmerged_results,
        input_paths=[path.absolute() for path in plan.policy.inputs],
        output_paths=plan.output_paths,
        warnings=reporter.warnings,
        errors=reporter.errors,
        resumed_window_count=results.resumed_task_count,
    )
