"""Trains a detector, and writes DIR/weights.safetensors, which --weights=DIR loads.

Usage: ossd train --config=NAME_OR_FILE --workdir=DIR [--config.key=value ...]
"""

from collections.abc import Sequence

from absl import flags

from experiments.common import command
from experiments.common.allocator import disable_malloc_trim
from experiments.common.config_loading import parse_config
from experiments.common.distributed import define_distributed_flags, initialize_distributed_from_flags
from experiments.common.training_run import train_detector
from ossd_jax.errors import InputError
from ossd_jax.training.loop import DivergedError


def main(argv: Sequence[str]) -> int:
    """Runs `ossd train` with the arguments `argv`, and returns the exit status."""
    flag_values = flags.FlagValues()
    define_distributed_flags(flag_values)
    command.define_overwrite_flag(flag_values)
    config, workdir = parse_config(argv, __doc__, default="fast", flag_values=flag_values)
    if "model" not in config:
        raise InputError(
            f"--config={flag_values.config} is not a detector's config; "
            "the rotation study runs with python -m experiments.rotation_study"
        )
    initialize_distributed_from_flags(flag_values)
    disable_malloc_trim()
    try:
        train_detector(config, workdir, overwrite=flag_values.overwrite)
    except DivergedError as error:
        raise InputError(f"{workdir}: {error}") from None
    return 0


if __name__ == "__main__":
    command.run_main(main)
