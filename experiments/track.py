"""Usage: ossd track VIDEO [--gsd=METRES] [--lines=FILE] [--zones=FILE] [--output=FILE]

Tracks the vehicles in a video taken from above, and measures their speeds over the ground. VIDEO is a file, or a
directory of frames with --fps. docs/tracking.md has examples.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.formats.video import open_video
from ossd_jax.tracking import pipeline
from ossd_jax.tracking.outputs import TrackOutputs

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "output", None, "A .csv, .mp4 or .html, or with --reference a .gpkg or .geojson; by default tracks.csv", FLAGS
)
command.define_overwrite_flag(FLAGS)
flags.DEFINE_float(
    "gsd", None, "Metres per pixel in the first frame. By default from --reference or the vehicles.", flag_values=FLAGS
)
flags.DEFINE_float("fps", None, "Frames per second of a directory. Replaces a file's timestamps.", flag_values=FLAGS)
flags.DEFINE_string("lines", None, "Lines whose crossings are counted: a CSV (name,x1,y1,x2,y2) or a layer.", FLAGS)
flags.DEFINE_string("zones", None, "Polygons for a turning-movement table: a CSV (name,x,y) or a layer.", FLAGS)
flags.DEFINE_float("interval", pipeline.DEFAULT_INTERVAL, "Seconds per row of a count table.", flag_values=FLAGS)
flags.DEFINE_string("reference", None, "A georeferenced raster of the site, which gives map positions.", FLAGS)
flags.DEFINE_string("weights", "fast", "A bundled model, a weights file or a training workdir.", FLAGS)
flags.DEFINE_string("engine", None, "jax or openvino. By default the faster one on this machine.", FLAGS)
flags.DEFINE_float(
    "min_score", None, "The score of a confident detection. By default the model's threshold.", flag_values=FLAGS
)
flags.DEFINE_float(
    "detection_rate", pipeline.DEFAULT_DETECTION_RATE, "About how many frames to search per second.", flag_values=FLAGS
)
flags.DEFINE_bool("normalize", True, "Correct dark and low-contrast video. --nonormalize turns it off.", FLAGS)


def _build_options() -> pipeline.TrackingOptions:
    return pipeline.TrackingOptions(
        gsd=FLAGS.gsd,
        lines=pipeline.parse_optional_path(FLAGS.lines),
        zones=pipeline.parse_optional_path(FLAGS.zones),
        interval=FLAGS.interval,
        reference=pipeline.parse_optional_path(FLAGS.reference),
        weights=FLAGS.weights,
        engine=FLAGS.engine,
        min_score=FLAGS.min_score,
        detection_rate=FLAGS.detection_rate,
        normalize=FLAGS.normalize,
        progress=True,
    )


def _format_summary(tracks: pipeline.Tracks, paths: Sequence[Path], *, seconds: float) -> str:
    details = [f"{sum(tracks.summary['moving']):,} moving"]
    for name, table in (("line crossings", tracks.line_counts), ("turning movements", tracks.turning_movements)):
        if table is not None:
            details.append(f"{name}: {sum(table['count']):,}")
    totals = f"{len(tracks):,} track{'' if len(tracks) == 1 else 's'} in {len(tracks.frame_times):,} frames"
    return f"{totals} ({', '.join(details)}, {seconds:.1f} s) -> {', '.join(map(str, paths))}"


def main(argv: Sequence[str]) -> int:
    """Runs `ossd track` with the arguments `argv`, and returns the exit status."""
    start_time = time.perf_counter()
    sources = command.parse_flags(FLAGS, argv, __doc__)
    if len(sources) != 1:
        raise InputError(f"expected one VIDEO, got {len(sources)}; see ossd track --help")
    options = _build_options()
    video = open_video(Path(sources[0]).expanduser(), fps=FLAGS.fps)
    outputs = TrackOutputs(
        [Path(name).expanduser() for name in FLAGS.output or ["tracks.csv"]],
        inputs=options.list_input_paths(video),
        has_lines=options.lines is not None,
        has_zones=options.zones is not None,
        has_reference=options.reference is not None,
        overwrite=FLAGS.overwrite,
    )
    tracks = pipeline.run_tracking(video, options)
    outputs.write(tracks, progress=True)
    for error in tracks.errors:
        command.print_error(error)
    print(_format_summary(tracks, outputs.paths, seconds=time.perf_counter() - start_time))
    return 1 if tracks.errors else 0


if __name__ == "__main__":
    command.run_main(main)
