"""The benchmark cases of `rotated_iou` and `rotated_nms`."""

import concurrent.futures
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from experiments.benchmark.context import BenchmarkContext
from experiments.benchmark.random_boxes import generate_boxes, generate_candidates
from experiments.benchmark.timing import BenchmarkResult, Timer, create_timer, time_interleaved
from ossd_jax import rotated_iou, rotated_nms

_MAX_VARIED_BOX_COUNT = 5000


def _create_blocking_timer(function: Callable[..., Any], *arguments: object) -> Timer:
    return create_timer(lambda: function(*arguments).block_until_ready())


def benchmark_nms(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `rotated_nms` from NumPy arrays, on the first seed on which the baseline does not crash."""
    for count, (layout, boxes_per_car) in itertools.product(
        context.select_by_mode((3000, 10_000, 30_000, 100_000), toy=(3000,)), [("sparse", 1), ("ten to a car", 10)]
    ):
        for seed in range(10):
            rows = generate_candidates(count, boxes_per_car, seed)
            baseline_timer = context.baselines.create_timer(
                "powerboxes", "nms", context.baselines.save_array(f"{count}-{boxes_per_car}-{seed}", rows), 0.3
            )
            if not math.isnan(baseline_timer()):
                break
        ossd_timer = _create_blocking_timer(rotated_nms, rows[:, :5].copy(), rows[:, 5].copy(), 0.3)
        times = time_interleaved({"ossd": ossd_timer, "baseline": baseline_timer}, context.rounds)
        yield BenchmarkResult(
            f"rotated_nms, {count:,} boxes, {layout}", times["ossd"], "powerboxes R-tree", times["baseline"]
        )


def benchmark_iou(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `rotated_iou` against the faster of the serial and parallel functions of the baseline."""
    count = context.select_by_mode(2000, toy=200)
    for layout, spacing in [("sparse", 40), ("all overlapping", 0.1)]:
        a = generate_boxes(count, spacing, 1)
        b = generate_boxes(count, spacing, 2)
        files = context.baselines.save_array(f"a {layout}", a), context.baselines.save_array(f"b {layout}", b)
        names = "rotated_iou_distance", "parallel_rotated_iou_distance"
        baseline_timers = {name: context.baselines.create_timer("powerboxes", "iou", name, *files) for name in names}
        times = time_interleaved({"ossd": _create_blocking_timer(rotated_iou, a, b), **baseline_timers}, context.rounds)
        yield BenchmarkResult(
            f"rotated_iou, {count:,} x {count:,}, {layout}", times.pop("ossd"), "powerboxes", min(times.values())
        )


def _time_varied_sizes(input_count: int) -> tuple[float, float]:
    """Returns the seconds of a first and a second pass over `input_count` inputs of different sizes."""
    counts = np.random.default_rng(0).choice(np.arange(10, _MAX_VARIED_BOX_COUNT), input_count, replace=False)
    # Prefixes of one list have from a few isolated boxes to ten on each vehicle.
    rows = generate_candidates(_MAX_VARIED_BOX_COUNT, 10, seed=0)

    def run_all() -> None:
        for count in counts:
            rotated_iou(rows[:count, :5], rows[-count // 2 :, :5]).block_until_ready()
            rotated_nms(rows[:count, :5], rows[:count, 5], 0.3).block_until_ready()

    timer = create_timer(run_all)
    return timer(), timer()


def benchmark_varied_sizes(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times both functions on inputs of different sizes in a new process, so that compilation is included."""
    input_count = context.select_by_mode(200, toy=5)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        first_seconds, second_seconds = executor.submit(_time_varied_sizes, input_count).result()
    workload = f"rotated_iou and rotated_nms, {input_count} sizes up to {_MAX_VARIED_BOX_COUNT:,}, with compilation"
    yield BenchmarkResult(workload, first_seconds, "the same calls again", second_seconds)
