"""Times ossd-jax against its baselines, interleaved and with the same threads, and prints a table.

Usage: python -m experiments.benchmark [--peers=PYTHON] [--images=LIST] [--cases=A,B] [--mode=quick] [--plot=FILE.png]
"""

import contextlib
import io
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from matplotlib.figure import Figure

from experiments.benchmark import application_cases, cases, geometry_cases, scaling, tracking_cases
from experiments.benchmark.context import MODES, BenchmarkContext
from experiments.benchmark.timing import TABLE_HEADER, THREAD_COUNT, BaselineWorkers, BenchmarkResult, format_result
from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically

CASES = {
    "detector": cases.benchmark_detector,
    "frame": cases.benchmark_frame,
    "suppression": geometry_cases.benchmark_nms,
    "track": tracking_cases.benchmark_track,
    "process": cases.benchmark_process,
    "accurate": cases.benchmark_accurate,
    "gsd": cases.benchmark_gsd,
    "overlap": geometry_cases.benchmark_iou,
    "sizes": geometry_cases.benchmark_varied_sizes,
    "detect_vehicles": application_cases.benchmark_detect_vehicles,
    "count": application_cases.benchmark_count,
    "compare": application_cases.benchmark_compare,
    "scaling": scaling.benchmark_scaling,
}
_ROUNDS_BY_MODE = {"full": 5, "quick": 2, "toy": 1}

FLAGS = flags.FlagValues()
flags.DEFINE_string("peers", ".venv-peers/bin/python", "The Python that has the baselines.", flag_values=FLAGS)
flags.DEFINE_string("images", None, "A CSV list or directory of real images. Default: synthetic.", flag_values=FLAGS)
flags.DEFINE_string("weights", "fast", "The model to time.", flag_values=FLAGS)
flags.DEFINE_list("cases", list(CASES), "What to time.", flag_values=FLAGS)
flags.DEFINE_enum(
    "mode",
    "full",
    MODES,
    "quick has fewer rounds and no JAX rows; toy only checks that the cases run.",
    flag_values=FLAGS,
)
flags.DEFINE_integer(
    "rounds", None, "The number of interleaved rounds. Default: 5, or 2 if quick.", 1, flag_values=FLAGS
)
flags.DEFINE_string("plot", None, "An image file for a plot of the ratios.", flag_values=FLAGS)


def _plot_ratios(rows: Sequence[BenchmarkResult], path: Path) -> None:
    figure = Figure(figsize=(10, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row.baseline_seconds / row.seconds for row in rows]
    labels = [f"{row.workload}  |  {row.baseline_name}" for row in rows]
    axes.bar_label(
        axes.barh(labels, [ratio - 1 for ratio in ratios], left=1), [f"{ratio:.1f}" for ratio in ratios], padding=2
    )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="baseline time / ossd-jax time", xlim=(min(1, *ratios) / 2, 2 * max(ratios)))
    axes.invert_yaxis()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=80)


def main(argv: Sequence[str]) -> int:
    """Runs the benchmark with the arguments `argv`, and returns the exit status."""
    unknown = [*command.parse_flags(FLAGS, argv, __doc__), *(name for name in FLAGS.cases if name not in CASES)]
    if unknown:
        raise InputError(f"unexpected {unknown[0]!r}; the cases are {', '.join(CASES)}")
    results = []
    terminal = sys.stdout
    with tempfile.TemporaryDirectory() as directory, BaselineWorkers(Path(FLAGS.peers), Path(directory)) as baselines:
        rounds = FLAGS.rounds or _ROUNDS_BY_MODE[FLAGS.mode]
        context = BenchmarkContext(baselines, FLAGS.weights, FLAGS.images and Path(FLAGS.images), rounds, FLAGS.mode)
        print(f"{THREAD_COUNT} threads, {'real' if context.images else 'synthetic'} images, {FLAGS.mode} mode.\n")
        print(TABLE_HEADER, flush=True)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            for name in FLAGS.cases:
                for result in CASES[name](context):
                    print(format_result(result), file=terminal, flush=True)
                    if not math.isnan(result.baseline_seconds):
                        results.append(result)
    if FLAGS.plot and results:
        _plot_ratios(results, Path(FLAGS.plot))
    return 0


if __name__ == "__main__":
    command.run_main(main)
