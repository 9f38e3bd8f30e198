"""Usage: python -m experiments.tracking_study [--seeds=0,1,2] [--weights=NAME]

Tracks synthetic videos, and prints one JSON line of metrics for each. It needs motmetrics, from the dev extra.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.evaluation.synthetic_tracking import evaluate_synthetic_video

FLAGS = flags.FlagValues()
flags.DEFINE_list("seeds", "0,1,2", "The seed of each video.", flag_values=FLAGS)
flags.DEFINE_string("weights", "fast", "A bundled model, a weights file or a training workdir.", FLAGS)


def main(argv: Sequence[str]) -> int:
    """Runs the study with the arguments `argv`, and returns the exit status."""
    command.parse_flags(FLAGS, argv, __doc__)
    if not all(seed.isdecimal() for seed in FLAGS.seeds):
        raise InputError(f"--seeds must be integers of 0 or more, got {','.join(FLAGS.seeds)}")
    with tempfile.TemporaryDirectory() as directory:
        for seed in FLAGS.seeds:
            print(evaluate_synthetic_video(int(seed), Path(directory), weights=FLAGS.weights), flush=True)
    return 0


if __name__ == "__main__":
    command.run_main(main)
