"""Usage: ossd count LAYER [--zones=POLYGONS] --output=FILE

Counts the vehicles of a layer by zone and writes them in any format, with no new detection. LAYER is an output of
`ossd detect`, which may have been edited in a GIS, or the download of a reviewed map. See docs/counting.md.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command
from experiments.common.summary import format_count
from ossd_jax.analysis.counting import count_vehicles
from ossd_jax.errors import InputError
from ossd_jax.formats.detections.registry import FORMATS

FLAGS = flags.FlagValues()
flags.DEFINE_multi_string("output", None, f"A {', '.join(FORMATS)}. It may be the GeoPackage that is read.", FLAGS)
flags.DEFINE_string("format", None, "Write labels in this format, as `ossd detect --format` does.", FLAGS)
command.define_overwrite_flag(FLAGS)
flags.DEFINE_string("zones", None, "A layer of polygons. Each gets a count and a density.", FLAGS)
flags.DEFINE_string("area", None, "A layer of polygons. Only the vehicles and the ground inside them count.", FLAGS)
flags.DEFINE_string("images", None, "The directory of the images, if they were moved.", FLAGS)
flags.DEFINE_float("min_score", None, "The lowest score to count. By default every vehicle counts.", flag_values=FLAGS)
flags.DEFINE_string("capacity_field", None, "The field of the zones that holds their parking spaces.", FLAGS)
flags.DEFINE_string("title", None, "The heading of the map.", FLAGS)


def main(argv: Sequence[str]) -> int:
    """Runs `ossd count` with the arguments `argv`, and returns the exit status."""
    layers = command.parse_flags(FLAGS, argv, __doc__)
    if len(layers) != 1:
        raise InputError(f"one LAYER is required, got {len(layers)}")
    if not FLAGS.output:
        raise InputError("--output is required")
    if FLAGS.format and (FLAGS.zones or len(FLAGS.output) > 1):
        raise InputError("--format needs one --output, and cannot hold --zones")
    paths = [Path(name).expanduser() for name in dict.fromkeys(FLAGS.output)]
    names = ("zones", "area", "images", "min_score", "capacity_field", "title")
    results = count_vehicles(layers[0], **{name: FLAGS[name].value for name in names})
    if not FLAGS.format:
        results.check_files(paths, overwrite=FLAGS.overwrite)
    written = [file for path in paths for file in results.to_file(path, format=FLAGS.format, overwrite=FLAGS.overwrite)]
    zones = results.detection_results.zones
    zone_text = f", {format_count(len(zones), 'zone')}" if zones else ""
    print(f"{format_count(len(results), 'vehicle')}{zone_text} -> {', '.join(map(str, written))}")
    return 0


if __name__ == "__main__":
    command.run_main(main)
