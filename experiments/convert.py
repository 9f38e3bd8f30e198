"""Usage: ossd convert LABELS --output=PATH [--format=NAME]

Converts a file or directory of labels or detections to another format. docs/labels.md lists what each format keeps.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.formats.labels.conversion import convert_labels
from ossd_jax.formats.labels.registry import READABLE_FORMATS, WRITABLE_FORMATS

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "A .csv, a .json (COCO), a .yaml (YOLO-OBB), or any path with --format.", FLAGS)
flags.DEFINE_enum("format", None, list(WRITABLE_FORMATS), "The output format.", FLAGS)
flags.DEFINE_enum("input_format", None, list(READABLE_FORMATS), "The input format. By default it is detected.", FLAGS)
flags.DEFINE_string("images", None, "The image directory, if it is not beside the labels.", FLAGS)
flags.DEFINE_bool("trust_fronts", False, "Mark every front as known, if every box angle points to the front.", FLAGS)
command.define_overwrite_flag(FLAGS)


def main(argv: Sequence[str]) -> int:
    """Runs `ossd convert` with the command line `argv` and returns the exit status."""
    inputs = command.parse_flags(FLAGS, argv, __doc__)
    if len(inputs) != 1:
        raise InputError(f"expected one label file or directory, got {len(inputs)}")
    if not FLAGS.output:
        raise InputError("--output=PATH is required")
    output = Path(FLAGS.output).expanduser()
    dataset, output_format, warnings = convert_labels(
        Path(inputs[0]).expanduser(),
        output,
        input_format=FLAGS.input_format,
        output_format=FLAGS.format,
        images=Path(FLAGS.images).expanduser() if FLAGS.images else None,
        trust_fronts=FLAGS.trust_fronts,
        overwrite=FLAGS.overwrite,
    )
    for warning in warnings:
        command.print_error(warning)
    print(f"{sum(map(len, dataset.labels)):,} boxes on {len(dataset.images):,} images -> {output} ({output_format})")
    return 0


if __name__ == "__main__":
    command.run_main(main)
