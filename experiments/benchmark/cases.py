"""The benchmark cases of detection. Each yields the times of ossd-jax and of a baseline."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2

from experiments import detect
from experiments.benchmark.baseline_worker import TILE_SIZE
from experiments.benchmark.context import BenchmarkContext, create_mosaic, run_checked, write_georeferenced_jpeg
from experiments.benchmark.timing import BenchmarkResult, Timer, create_timer, time_interleaved
from ossd_jax import Detector
from ossd_jax.formats.image_list import find_images
from ossd_jax.inference.gsd_estimation import estimate_gsd

_FLOAT_RUNTIMES = ("PyTorch", "ONNX Runtime", "OpenVINO", "OpenVINO, parallel tiles")
_INT8_RUNTIMES = ("OpenVINO int8", "OpenVINO int8, parallel tiles")
_IMAGE_SHAPES = [(1024, 1024), (1500, 2300), (4000, 6000), (10_000, 10_000)]
_MAX_JAX_PIXELS = 25e6
_FRAME_SHAPE = (3744, 5616)
_FRAME_GSD = 0.13


def _create_forward_timer(context: BenchmarkContext, runtime: str, pixels: float) -> Timer:
    """Returns a timer of the baseline network, scaled to `pixels` so that a partial tile costs it no extra."""
    count = max(round(pixels / TILE_SIZE**2), 1)
    if count > 1:
        # An odd count would leave one of two cores idle during the last tile.
        count = min(count + count % 2, context.select_by_mode(sys.maxsize, quick=8, toy=2))
    tile_path = context.baselines.save_array("tile", create_mosaic(context, TILE_SIZE, TILE_SIZE))
    timer = context.baselines.create_timer(runtime, "forward", runtime, tile_path, count)
    return lambda: timer() * pixels / (count * TILE_SIZE**2)


def benchmark_detector(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times a warm call, from pixels to boxes, against the forward pass alone of the baseline.

    The baseline's fastest float and int8 runtimes are chosen on the first two sizes: one tile, and several.
    """
    default_detector = Detector.load(context.weights)
    jax_detector = Detector.load(context.weights, "jax") if context.mode != "quick" else None
    runtime_groups: list[tuple[str, ...]] = [_FLOAT_RUNTIMES, _INT8_RUNTIMES]
    for index, (height, width) in enumerate(context.select_by_mode(_IMAGE_SHAPES, toy=[(256, 256)])):
        image = create_mosaic(context, height, width)
        size = f"{width} x {height}"
        timers = {"default": create_timer(functools.partial(default_detector, image, 0.2))}
        runtimes = [runtime for group in runtime_groups for runtime in group]
        if jax_detector and height * width <= _MAX_JAX_PIXELS:
            timers["jax"] = create_timer(functools.partial(jax_detector, image, 0.2))
            runtimes.append("PyTorch")
        timers |= {runtime: _create_forward_timer(context, runtime, height * width) for runtime in runtimes}
        times = time_interleaved(timers, context.rounds)
        fastest_runtimes = [min(group, key=times.__getitem__) for group in runtime_groups]
        for runtime in fastest_runtimes:
            yield BenchmarkResult(f"Detector, {size}", times["default"], f"yolo26n-obb, {runtime}", times[runtime])
        if "jax" in times:
            yield BenchmarkResult(f"Detector with JAX, {size}", times["jax"], "yolo26n-obb, PyTorch", times["PyTorch"])
        if index:
            runtime_groups = [(runtime,) for runtime in fastest_runtimes]


def benchmark_accurate(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `accurate` against `fast`, on an image and on one ten times as large."""
    detectors = {name: Detector.load(name) for name in ("accurate", "fast")}
    for height, width in context.select_by_mode([(1024, 1024), (2560, 4096)], toy=[(256, 256)]):
        image = create_mosaic(context, height, width)
        timers = {name: create_timer(functools.partial(detector, image, 0.2)) for name, detector in detectors.items()}
        times = time_interleaved(timers, context.rounds)
        yield BenchmarkResult(f"Detector with accurate, {width} x {height}", times["accurate"], "fast", times["fast"])


def benchmark_gsd(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times gsd estimation against one detection of the same image at its known gsd."""
    detector = Detector.load(context.weights)
    inputs = [(1024, 1024, 0.2), (2560, 4096, 0.2), (*_FRAME_SHAPE, _FRAME_GSD), (3000, 4000, 0.05)]
    for height, width, gsd in context.select_by_mode(inputs, toy=[(256, 256, 0.2)]):
        image = create_mosaic(context, height, width, gsd)
        timers = {
            "estimate": create_timer(functools.partial(estimate_gsd, detector, image)),
            "detect": create_timer(functools.partial(detector, image, gsd)),
        }
        times = time_interleaved(timers, context.rounds)
        cost = f"{times['estimate'] / times['detect']:.1f} detections"
        workload = f"estimating the gsd, {width} x {height} at {100 * gsd:.0f} cm: {cost}"
        yield BenchmarkResult(workload, times["estimate"], "one detection", times["detect"])


def benchmark_frame(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `ossd detect` in a warm process, on a frame of DLR's size and resolution."""
    directory = context.baselines.directory
    height, width = context.select_by_mode(_FRAME_SHAPE, toy=(256, 384))
    georeferenced_path = directory / "georeferenced.jpg"
    write_georeferenced_jpeg(create_mosaic(context, height, width, _FRAME_GSD), georeferenced_path, gsd=_FRAME_GSD)
    image_path = georeferenced_path.copy(directory / "frame.jpg")
    run = functools.partial(run_checked, detect.main, f"--weights={context.weights}")
    to_csv = functools.partial(run, image_path, f"--gsd={_FRAME_GSD}", f"--output={directory}/frame.csv")
    timers = {
        "csv": create_timer(to_csv),
        "geojson": create_timer(lambda: run(georeferenced_path, f"--output={directory}/frame.geojson")),
        "decode": create_timer(lambda: cv2.imread(str(image_path))),
    }
    if context.mode != "quick":
        timers["jax"] = create_timer(lambda: to_csv("--engine=jax"))
        timers["baseline"] = _create_forward_timer(context, "PyTorch", height * width * (_FRAME_GSD / 0.2) ** 2)
    times = time_interleaved(timers, context.rounds)
    workload = f"{width} x {height} JPEG at 13 cm to"
    yield BenchmarkResult(f"{workload} CSV", times["csv"], "decoding it alone", times["decode"])
    yield BenchmarkResult(f"{workload} GeoJSON", times["geojson"], "decoding it alone", times["decode"])
    if "jax" in times:
        baseline_name = "yolo26n-obb, PyTorch, at 20 cm"
        yield BenchmarkResult(f"{workload} CSV with JAX", times["jax"], baseline_name, times["baseline"])


def create_process_timers(
    context: BenchmarkContext, ossd_arguments: list[object], yolo_arguments: list[object]
) -> dict[str, Timer]:
    """Returns timers, `ossd` and `baseline`, of whole processes: `ossd_arguments` and `yolo obb predict`.

    The latter gets `yolo_arguments`, and runs in the directory of `context`.
    """
    baselines = context.baselines
    baselines.create_timer("PyTorch", "checkpoint")()
    run = functools.partial(subprocess.run, check=True, capture_output=True, env=baselines.environment)
    ossd_command = [sys.executable, "-m", "experiments.cli", *ossd_arguments, f"--weights={context.weights}"]
    yolo_command = [baselines.python.with_name("yolo"), "obb", "predict", "model=peer.pt", "save=False", "device=cpu"]
    return {
        "ossd": create_timer(lambda: run(list(map(str, ossd_command)))),
        "baseline": create_timer(lambda: run(list(map(str, yolo_command + yolo_arguments)), cwd=baselines.directory)),
    }


def benchmark_process(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `ossd detect` from the start of Python to its exit, with warm caches."""
    directory = context.baselines.directory
    small_image_path = directory / "small.jpg"
    cv2.imwrite(str(small_image_path), create_mosaic(context, 512, 512)[..., ::-1])
    inputs: dict[str, tuple[list[object], Path]] = {
        "one 512 px image": ([small_image_path, "--gsd=0.2"], small_image_path)
    }
    if context.images:
        paths = [str(entry.path.absolute()) for entry in find_images(context.images)]
        (directory / "images.txt").write_text("\n".join(paths))
        inputs[f"{len(paths)} images"] = ([context.images], directory / "images.txt")
    for name, (arguments, source) in inputs.items():
        ossd_arguments = ["detect", *arguments, f"--output={directory}/detections.csv"]
        timers = create_process_timers(context, ossd_arguments, [f"source={source}", "imgsz=512"])
        times = time_interleaved(timers, min(context.rounds, 3))
        yield BenchmarkResult(f"ossd detect as a process, {name}", times["ossd"], "yolo obb predict", times["baseline"])
