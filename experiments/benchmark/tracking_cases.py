"""The benchmark case of `ossd track`."""

import functools
from collections.abc import Iterator
from pathlib import Path

from experiments import track
from experiments.benchmark.baseline_worker import TILE_SIZE, Workload
from experiments.benchmark.cases import create_process_timers
from experiments.benchmark.context import BenchmarkContext, run_checked
from experiments.benchmark.scaling import measure_scaling
from experiments.benchmark.timing import BenchmarkResult, time_interleaved
from ossd_jax.formats.video import write_video
from ossd_jax.scenes import SyntheticVideo
from ossd_jax.tracking.pipeline import DEFAULT_DETECTION_RATE

_FPS = 30
_FULL_HD = ((1920, 1080), 0.05)
_ULTRA_HD = ((3840, 2160), 0.025)
_TOY_FORMAT = ((384, 256), 0.15)


def _write_frames(video: SyntheticVideo, frame_count: int, directory: Path) -> Path:
    path = directory / f"video{video.size[0]}-{frame_count}.mp4"
    write_video(path, ((video.times[index], video.draw_frame(index)) for index in range(frame_count)), fps=_FPS)
    return path


def _benchmark_video(context: BenchmarkContext, size: tuple[int, int], gsd: float) -> Iterator[BenchmarkResult]:
    directory = context.baselines.directory
    video = SyntheticVideo(0, size=size, gsd=gsd, duration=context.select_by_mode(20, quick=5, toy=2), fps=_FPS)
    frame_count = len(video.times)
    paths = {factor: _write_frames(video, frame_count * factor // 10, directory) for factor in (1, 10)}
    flags = [f"--gsd={gsd}", f"--output={directory}/tracks.csv"]
    video_name = f"{frame_count} frames of {size[0]} x {size[1]}"

    ossd_arguments: list[object] = ["track", paths[10], *flags]
    yolo_arguments: list[object] = [f"source={paths[10]}", f"imgsz={TILE_SIZE}"]
    timers = create_process_timers(context, ossd_arguments, yolo_arguments)
    baseline_names = {"baseline": "yolo obb predict"}
    if context.mode != "quick":
        # `ossd track` runs its detector on only some frames, so the baseline is also timed on as few.
        stride_argument = f"vid_stride={round(_FPS / DEFAULT_DETECTION_RATE)}"
        timers["strided"] = create_process_timers(context, ossd_arguments, [*yolo_arguments, stride_argument])[
            "baseline"
        ]
        baseline_names["strided"] = f"yolo obb predict {stride_argument}"
    times = time_interleaved(timers, rounds=1)
    for key, name in baseline_names.items():
        yield BenchmarkResult(f"ossd track as a process, {video_name}", times["ossd"], name, times[key])

    def create_workload(factor: int) -> Workload:
        return functools.partial(run_checked, track.main, paths[factor], *flags, f"--weights={context.weights}")

    yield measure_scaling(context, f"ossd track, {video_name}", create_workload)


def benchmark_track(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Times `ossd track`, from a synthetic H.264 file to a CSV, beside `yolo obb predict` on the same file."""
    for size, gsd in context.select_by_mode([_FULL_HD, _ULTRA_HD], quick=[_FULL_HD], toy=[_TOY_FORMAT]):
        yield from _benchmark_video(context, size, gsd)
