"""The benchmark cases of `detect_vehicles`, `ossd count` and `ossd compare`."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

import ossd_jax
from experiments import cli
from experiments.benchmark.baseline_worker import Workload
from experiments.benchmark.context import (
    CRS,
    ORIGIN,
    BenchmarkContext,
    create_mosaic,
    run_checked,
    write_georeferenced_jpeg,
)
from experiments.benchmark.scaling import measure_scaling
from experiments.benchmark.timing import BenchmarkResult

_GSD = 0.2
_ZONE_METRES = 50
_SECOND_DATE_OFFSET = 4
"""Pixels between the two dates of a site."""


def _get_site_shape(context: BenchmarkContext, factor: int) -> tuple[int, int]:
    size = context.select_by_mode(2000, toy=256)
    return size, size * factor


@functools.cache
def _write_orthophoto(context: BenchmarkContext, factor: int, date: int) -> Path:
    height, width = _get_site_shape(context, factor)
    path = context.baselines.directory / f"site{factor}-{date}.jpg"
    image = np.roll(create_mosaic(context, height, width), date * _SECOND_DATE_OFFSET, axis=1)
    write_georeferenced_jpeg(image, path, gsd=_GSD)
    return path


@functools.cache
def _write_vehicle_layer(context: BenchmarkContext, factor: int, date: int) -> Path:
    image_path = _write_orthophoto(context, factor, date)
    ossd_jax.detect_vehicles(image_path, weights=context.weights).to_file(image_path.with_suffix(".gpkg"))
    return image_path.with_suffix(".gpkg")


@functools.cache
def _write_zones(context: BenchmarkContext, factor: int) -> Path:
    """Writes a grid of square zones over the site."""
    height, width = _get_site_shape(context, factor)
    lefts, tops = np.meshgrid(
        ORIGIN[0] + np.arange(0, width * _GSD, _ZONE_METRES), ORIGIN[1] - np.arange(0, height * _GSD, _ZONE_METRES)
    )
    squares = shapely.box(lefts, tops - _ZONE_METRES, lefts + _ZONE_METRES, tops).ravel()
    features = [
        {"type": "Feature", "properties": {"name": f"zone {index}"}, "geometry": square.__geo_interface__}
        for index, square in enumerate(squares)
    ]
    crs = {"type": "name", "properties": {"name": CRS}}
    path = context.baselines.directory / f"zones{factor}.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return path


def _describe_site(context: BenchmarkContext) -> str:
    height, width = _get_site_shape(context, 10)
    return f"{width} x {height} at 20 cm"


def benchmark_detect_vehicles(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times the Python call, from a georeferenced JPEG and zones to a GeoPackage."""
    detector = ossd_jax.Detector.load(context.weights)

    def create_workload(factor: int) -> Workload:
        image_path = _write_orthophoto(context, factor, 0)
        zones_path = _write_zones(context, factor)
        output_path = image_path.with_suffix(".api.gpkg")
        return lambda: ossd_jax.detect_vehicles(image_path, weights=detector, zones=zones_path).to_file(output_path)

    yield measure_scaling(context, f"detect_vehicles with zones, {_describe_site(context)}", create_workload)


def _create_layer_workload(context: BenchmarkContext, verb: str, date_count: int, factor: int) -> Workload:
    layer_paths = [_write_vehicle_layer(context, factor, date) for date in range(date_count)]
    output_path = context.baselines.directory / f"{verb}{factor}.gpkg"
    zones_flag = f"--zones={_write_zones(context, factor)}"
    return functools.partial(
        run_checked, cli.dispatch_command, verb, *layer_paths, zones_flag, f"--output={output_path}"
    )


def benchmark_count(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `ossd count` in a warm process."""
    create_workload = functools.partial(_create_layer_workload, context, "count", 1)
    yield measure_scaling(context, f"ossd count with zones, the layer of {_describe_site(context)}", create_workload)


def benchmark_compare(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `ossd compare` in a warm process."""
    create_workload = functools.partial(_create_layer_workload, context, "compare", 2)
    yield measure_scaling(context, f"ossd compare with zones, two layers of {_describe_site(context)}", create_workload)
