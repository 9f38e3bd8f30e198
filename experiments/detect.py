"""Usage: ossd detect INPUT... [--output=FILE] [--gsd=METRES] [--overlay=DIR]

Finds the vehicles in images. An INPUT is an image of any size, a URL, a directory, or a CSV list of image and gsd.
docs/detecting.md has examples, and docs/large-jobs.md covers map sheets, resuming and clusters.
"""

import time
from collections.abc import Sequence

from absl import flags

from experiments.common import command, model_flags
from experiments.common.summary import format_count
from ossd_jax.analysis.vehicle_results import VehicleResults
from ossd_jax.inference.scanning.api import AllInputsFailedError, detect_vehicles

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "output", None, "A .csv, .geojson, .gpkg, .parquet, .shp, .kml or .html; by default detections.csv", FLAGS
)
flags.DEFINE_string("overlay", None, "A directory for an overlay of each image with its detections.", FLAGS)
flags.DEFINE_string("crops", None, "A directory for a crop of each vehicle, with its front to the right.", FLAGS)
flags.DEFINE_string(
    "format", None, "Write labels: dota, dota_task1, yolo_obb, label_studio, anylabeling, labelme, coco or csv.", FLAGS
)
command.define_overwrite_flag(FLAGS)
model_flags.define_model_flags(
    FLAGS, gsd_help="Metres per pixel. By default from the list, the georeference or the image."
)
flags.DEFINE_float("min_score", None, "The lowest score to keep. By default the model's threshold.", flag_values=FLAGS)
flags.DEFINE_string("weights", "fast", "A bundled model, a weights file or a training workdir.", FLAGS)
flags.DEFINE_string("bands", None, "The bands of red, green and blue, such as 5,3,2, or one band for grey.", FLAGS)
flags.DEFINE_bool("normalize", True, "Correct dark and low-range imagery. --nonormalize turns it off.", FLAGS)
flags.DEFINE_string("crs", None, "The coordinate system of files that have a position but name none.", FLAGS)
flags.DEFINE_string("area", None, "A layer of polygons. Only they are searched.", FLAGS)
flags.DEFINE_string("zones", None, "A layer of polygons. Each gets a count and a density.", FLAGS)
flags.DEFINE_string("capacity_field", None, "The zones' field of parking spaces; by default `capacity`.", FLAGS)
flags.DEFINE_string("title", None, "The heading of a .html map.", FLAGS)
flags.DEFINE_bool("merge", True, "Count a vehicle once where rasters overlap. --nomerge keeps them apart.", FLAGS)
flags.DEFINE_string("scheduler", None, "The address of a Dask scheduler whose workers see the same files.", FLAGS)


def _format_summary(results: VehicleResults, *, seconds: float) -> str:
    details = [f"{seconds:.1f} s"]
    if results.resumed_window_count:
        details.append(f"{format_count(results.resumed_window_count, 'window')} resumed")
    if results.errors:
        details.append(f"{format_count(len(results.errors), 'input')} failed")
    counts = f"{format_count(len(results), 'vehicle')} in {format_count(len(results.image_names), 'image')}"
    return f"{counts} ({', '.join(details)}) -> {', '.join(map(str, results.output_paths))}"


def main(argv: Sequence[str]) -> int:
    """Runs `ossd detect` with the arguments `argv`, and returns the exit status."""
    start_time = time.perf_counter()
    sources = command.parse_flags(FLAGS, argv, __doc__)
    options = FLAGS.flag_values_dict()  # Each flag is the keyword of the same name.
    if not (FLAGS.output or FLAGS.format):
        options["output"] = "detections.csv"
    try:
        results = detect_vehicles(sources, **options, skip_errors=True, progress=True, on_message=command.print_error)
    except AllInputsFailedError:
        return 1
    print(_format_summary(results, seconds=time.perf_counter() - start_time))
    return 1 if results.errors else 0


if __name__ == "__main__":
    command.run_main(main)
