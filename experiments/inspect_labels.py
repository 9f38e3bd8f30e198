"""Usage: ossd inspect LABELS [--output=PAGE.html]

Prints the statistics and problems of a labelled dataset. The page adds sizes, headings and contact sheets.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.formats.labels.registry import READABLE_FORMATS
from ossd_jax.reports.inspection_report import write_inspection_report

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", "inspection.html", "The page to write.", FLAGS)
flags.DEFINE_enum("input_format", None, list(READABLE_FORMATS), "The label format. Default: detected.", FLAGS)
flags.DEFINE_string("images", None, "The directory of images, if they are not with the labels.", FLAGS)
flags.DEFINE_bool("strict", False, "Exit with status 1 if there is a problem.", FLAGS)
command.define_overwrite_flag(FLAGS)


def main(argv: Sequence[str]) -> int:
    """Runs `ossd inspect` with the arguments `argv`, and returns the exit status."""
    inputs = command.parse_flags(FLAGS, argv, __doc__)
    if len(inputs) != 1:
        raise InputError(f"LABELS must be one file or directory, got {len(inputs)} arguments")
    result = write_inspection_report(
        Path(inputs[0]).expanduser(),
        Path(FLAGS.output).expanduser(),
        input_format=FLAGS.input_format,
        image_directory=Path(FLAGS.images).expanduser() if FLAGS.images else None,
        overwrite=FLAGS.overwrite,
    )
    print(result.text)
    return 1 if FLAGS.strict and result.problems else 0


if __name__ == "__main__":
    command.run_main(main)
