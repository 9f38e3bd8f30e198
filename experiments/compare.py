"""Usage: ossd compare BEFORE AFTER [--zones=POLYGONS] --output=FILE

Marks each vehicle as arrived, departed or stayed between two dates, after removing the offset between them. A date is
a raster, a directory of rasters or a vehicle layer. See docs/counting.md.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from experiments.common import command
from ossd_jax.analysis.arguments import list_paths
from ossd_jax.analysis.offset_field import DEFAULT_MAX_OFFSET
from ossd_jax.errors import InputError
from ossd_jax.formats.detections.registry import FORMATS, check_outputs, write_result_files
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.formats.vector_layers import pause_garbage_collection
from ossd_jax.inference.scanning.comparison import ComparisonResults, compare_vehicles

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string("output", None, f"A {', '.join(FORMATS)}.", FLAGS)
command.define_overwrite_flag(FLAGS)
flags.DEFINE_string("zones", None, "A layer of polygons. Each gets a count for each date and each change.", FLAGS)
flags.DEFINE_string("area", None, "A layer of polygons. Only they are compared.", FLAGS)
flags.DEFINE_float(
    "min_score", None, "The score that a vehicle needs on one date. By default the model's.", flag_values=FLAGS
)
flags.DEFINE_float(
    "max_offset", DEFAULT_MAX_OFFSET, "The largest offset to search for, in metres. 0 is none.", flag_values=FLAGS
)
flags.DEFINE_bool("rescan", True, "Search a layer's rasters again where a change may be due to its threshold.", FLAGS)
flags.DEFINE_string("title", None, "The heading of the map.", FLAGS)
flags.DEFINE_string("weights", "fast", "For rasters: a bundled model, a weights file or a training workdir.", FLAGS)
flags.DEFINE_string("engine", None, "For rasters: jax or openvino. By default the faster one.", FLAGS)
flags.DEFINE_bool("tta", False, "For rasters: average over eight rotations and flips.", FLAGS)
flags.DEFINE_string("bands", None, "For rasters: the bands of red, green and blue, or one band for grey.", FLAGS)
flags.DEFINE_bool("normalize", True, "For rasters: correct dark and low-range imagery.", FLAGS)
flags.DEFINE_string("crs", None, "For rasters: the coordinate system of files that name none.", FLAGS)
flags.DEFINE_string("scheduler", None, "For rasters: the address of a Dask scheduler.", FLAGS)


def _format_summary(results: ComparisonResults, paths: Sequence[Path]) -> str:
    summary = ", ".join(f"{count:,} {change}" for change, count in results.change_counts.items())
    if results.offset is not None:
        east, north = results.offset
        summary += f" (offset {east:z.2f} m east, {north:z.2f} m north)"
    return f"{summary} -> {', '.join(map(str, paths))}"


def main(argv: Sequence[str]) -> int:
    """Runs `ossd compare` with the arguments `argv`, and returns the exit status."""
    dates = command.parse_flags(FLAGS, argv, __doc__)
    if len(dates) != 2:
        raise InputError(f"two inputs are required, BEFORE and AFTER, got {len(dates)}; a date may be a directory")
    if not FLAGS.output:
        raise InputError("--output is required")
    paths = list_paths(*FLAGS.output)
    policy = OutputPolicy("compare", inputs=list_paths(*dates, FLAGS.zones, FLAGS.area), overwrite=FLAGS.overwrite)
    check_outputs(paths, policy, has_zones=FLAGS.zones is not None)
    options: dict[str, Any] = {name: FLAGS[name].value for name in FLAGS if name not in ("output", "overwrite")}
    results = compare_vehicles(*dates, progress=True, **options)
    policy = OutputPolicy(results.producer, inputs=results.input_paths, overwrite=FLAGS.overwrite)
    with pause_garbage_collection():
        written_paths = write_result_files(paths, results.detection_results, policy)
    print(_format_summary(results, written_paths))
    return 0


if __name__ == "__main__":
    command.run_main(main)
