"""Checks that commands and builders scale linearly, by timing them on an input and on one ten times as large."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from experiments import convert, evaluate
from experiments.benchmark.baseline_worker import Workload
from experiments.benchmark.context import BenchmarkContext, run_checked
from experiments.benchmark.random_boxes import generate_boxes
from experiments.benchmark.timing import BenchmarkResult, create_timer, time_interleaved
from ossd_jax.formats.labels.registry import write_labels
from ossd_jax.imaging.drawing import save_image
from ossd_jax.records import ImageEntry, Labels, LabelSet
from ossd_jax.scenes import draw_scene

_OUTPUT_COUNTER = itertools.count()


@functools.cache
def _write_dataset(directory: Path, image_count: int, boxes_per_image: int) -> Path:
    """Returns a new directory with labels.csv, and detections.csv, which has three detections per label."""
    directory = directory / f"{image_count}x{boxes_per_image}"
    rng = np.random.default_rng(0)
    image_path = directory / "0.png"
    save_image(draw_scene(0, size=(128, 128))[0], image_path)
    entries = [ImageEntry(f"{index}.png", directory / f"{index}.png", 0.2) for index in range(image_count)]
    for entry in entries[1:]:
        entry.path.hardlink_to(image_path)
    flags = np.zeros(boxes_per_image, int), np.ones(boxes_per_image, bool), np.zeros(boxes_per_image, bool)
    labels = [Labels(generate_boxes(boxes_per_image, 30, seed), *flags) for seed in range(image_count)]
    write_labels(LabelSet(entries, labels, ("car",)), directory / "labels.csv")
    detections = [rows[np.arange(3 * boxes_per_image) // 3] for rows in labels]
    detections = [
        rows.replace_boxes(rows.boxes + rng.normal(0, [2, 2, 1, 0.5, 0.1], rows.boxes.shape)) for rows in detections
    ]
    scores = [rng.random(len(rows)) for rows in detections]
    write_labels(LabelSet(entries, detections, ("car",)), directory / "detections.csv", scores=scores)
    return directory


def _create_evaluation(directory: Path) -> Workload:
    return lambda: run_checked(
        evaluate.main, f"--labels={directory}/labels.csv", f"--detections={directory}/detections.csv"
    )


def _create_conversion(directory: Path, format: str) -> Workload:
    return lambda: run_checked(
        convert.main, directory / "labels.csv", f"--format={format}", f"--output={directory}-{next(_OUTPUT_COUNTER)}"
    )


def _create_preparation(directory: Path, name: str, **options: object) -> Workload:
    import tensorflow_datasets as tfds

    import ossd_datasets  # noqa: F401 (registers the builders)

    return lambda: tfds.builder(
        name, data_dir=directory / f"tfds{next(_OUTPUT_COUNTER)}", **options
    ).download_and_prepare()


def measure_scaling(
    context: BenchmarkContext, name: str, create_workload: Callable[[int], Workload]
) -> BenchmarkResult:
    """Times `create_workload(10)`, called `name`, against ten times `create_workload(1)`, in the mode of `context`.

    A ratio of 1 is linear, and fixed costs raise it.
    """
    timers = {"small": create_timer(create_workload(1)), "large": create_timer(create_workload(10))}
    seconds = time_interleaved(timers, context.select_by_mode(min(context.rounds, 3), quick=1, toy=1))
    return BenchmarkResult(name, seconds["large"], "a tenth as much, times ten", 10 * seconds["small"])


def benchmark_scaling(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times evaluation, conversion and the dataset builders."""
    directory = context.baselines.directory
    image_count, vehicle_count, scene_count = context.select_by_mode((300, 4500, 20), toy=(2, 10, 1))

    def write_images(factor: int) -> Path:
        return _write_dataset(directory, image_count * factor, 15)

    images = f"{10 * image_count:,} images"
    workloads: dict[str, Callable[[int], Workload]] = {
        f"ossd evaluate, {images} of 15 vehicles": lambda factor: _create_evaluation(write_images(factor)),
        f"ossd evaluate, one image of {10 * vehicle_count:,} vehicles": lambda factor: _create_evaluation(
            _write_dataset(directory, 1, vehicle_count * factor)
        ),
        f"ossd convert to COCO, {images}": lambda factor: _create_conversion(write_images(factor), "coco"),
        f"ossd convert to YOLO-OBB, {images}": lambda factor: _create_conversion(write_images(factor), "yolo_obb"),
        f"labelled_folder, {images} of 128 px": lambda factor: _create_preparation(
            directory, "labelled_folder", path=write_images(factor) / "labels.csv"
        ),
        f"synthetic_scenes, {10 * scene_count} of 128 px": lambda factor: _create_preparation(
            directory, "synthetic_scenes", scenes=scene_count * factor, size=128
        ),
    }
    for name, create_workload in workloads.items():
        yield measure_scaling(context, name, create_workload)
