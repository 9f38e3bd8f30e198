"""Writes a model as ONNX: the network and its decoding, with the classes and thresholds as metadata.

Usage: ossd export --output=model.onnx [--weights=NAME_OR_PATH] [--size=PIXELS] [--nms]
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.inference.export.files import write_onnx_files

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", "model.onnx", "The file to write.", flag_values=FLAGS)
flags.DEFINE_string("weights", "fast", "A bundled model, a weights file or a workdir.", flag_values=FLAGS)
flags.DEFINE_integer(
    "size", None, "Input size in pixels; by default 1024, or the model's fixed size.", 32, 8192, flag_values=FLAGS
)
flags.DEFINE_bool("nms", False, "Include NMS and the refiner, so that the outputs are final.", flag_values=FLAGS)
flags.DEFINE_float(
    "min_score", None, "With --nms, the lowest score to keep; by default the model's threshold.", flag_values=FLAGS
)
command.define_overwrite_flag(FLAGS)


def main(argv: Sequence[str]) -> int:
    """Runs `ossd export` with the arguments `argv`, and returns the exit status."""
    arguments = command.parse_flags(FLAGS, argv, __doc__)
    if arguments:
        raise InputError(f"unexpected argument {arguments[0]!r}; name the file with --output")
    output = Path(FLAGS.output).expanduser()
    result = write_onnx_files(
        FLAGS.weights, output, size=FLAGS.size, nms=FLAGS.nms, min_score=FLAGS.min_score, overwrite=FLAGS.overwrite
    )
    print(f"Wrote {result.path}, for tiles of {result.tile_size} x {result.tile_size} pixels")
    if result.refiner_path:
        print(f"Wrote {result.refiner_path}, for RoI crops of the boxes that it proposes")
    return 0


if __name__ == "__main__":
    command.run_main(main)
