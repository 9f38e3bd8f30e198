"""Usage: ossd demo [--output=DIR] [--seed=N]

Draws a synthetic aerial scene, runs `ossd detect` on it, and reports how many vehicles the bundled model detected.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments import detect
from experiments.common import command
from ossd_jax.errors import InputError
from ossd_jax.evaluation.demo import run_demo

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", "demo", "The directory for the scene, its detections and the overlay.", FLAGS)
flags.DEFINE_integer("seed", 0, "The random seed of the scene.", lower_bound=0, flag_values=FLAGS)
command.define_overwrite_flag(FLAGS)


def _run_detect_command(scene_path: Path, gsd: float, table_path: Path) -> bool:
    """Prints and runs the command that a user would type, and returns whether it succeeded."""
    arguments = [f"--gsd={gsd}", f"--output={table_path}", f"--overlay={table_path.parent}"]
    if FLAGS.overwrite:
        arguments.append("--overwrite")
    print("ossd detect", scene_path, *arguments, flush=True)
    return detect.main([*arguments, "--", str(scene_path)]) == 0


def main(argv: Sequence[str]) -> int:
    """Runs `ossd demo` with the arguments `argv`, and returns the exit status."""
    arguments = command.parse_flags(FLAGS, argv, __doc__)
    if arguments:
        raise InputError(f"unexpected argument {arguments[0]!r}; to process your own image, use ossd detect")
    output_directory = Path(FLAGS.output).expanduser()
    result = run_demo(output_directory, _run_detect_command, seed=FLAGS.seed, overwrite=FLAGS.overwrite)
    if result is None:
        return 1
    print(
        f"Detected {result.true_positive_count} of the {result.ground_truth_count} vehicles not truncated by the edge, "
        f"{result.correct_direction_count} of them with the correct heading. "
        f"False positives: {result.false_positive_count}."
    )
    print("The scene is synthetic: this shows that the installation works, not how accurate the model is.")
    print(f"Open {result.overlay_path} to see each box, with an arrowhead at its front.")
    return 0


if __name__ == "__main__":
    command.run_main(main)
