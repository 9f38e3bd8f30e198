"""Runs Konen's study of rotation representations, and writes its tables and figures to DIR.

Usage: python -m experiments.rotation_study [--config=rotation_full] --workdir=DIR [--config.key=value ...]
"""

from collections.abc import Sequence

from absl import flags

from experiments.common import command
from experiments.common.allocator import disable_malloc_trim
from experiments.common.config_loading import parse_config
from experiments.common.rotation_study_run import run_configured_study


def main(argv: Sequence[str]) -> int:
    """Runs the study with the flags in `argv`, and returns the exit status."""
    flag_values = flags.FlagValues()
    command.define_overwrite_flag(flag_values)
    config, workdir = parse_config(argv, __doc__, default="rotation_reduced", flag_values=flag_values)
    disable_malloc_trim()
    print(run_configured_study(config, workdir, overwrite=flag_values.overwrite))
    print(f"Wrote {workdir / 'report.md'}")
    return 0


if __name__ == "__main__":
    command.run_main(main)
