"""Trains the detector with each angle encoding for the same number of steps, and compares them on the validation split.

Usage: python -m experiments.heading_study --workdir=DIR [--compare=data] [--seeds=0,1] [--config.key=value ...]

--compare=data compares training on real images, on synthetic scenes and on both, with the same real validation split.
"""

from collections.abc import Sequence

from absl import flags

from experiments.common import command
from experiments.common.allocator import disable_malloc_trim
from experiments.common.config_loading import parse_config
from experiments.common.detector_comparison import compare_variants, create_data_variants, create_heading_variants
from ossd_jax.errors import InputError


def _define_flags() -> flags.FlagValues:
    flag_values = flags.FlagValues()
    flags.DEFINE_enum("compare", "heading", ["heading", "data"], "The setting to vary.", flag_values=flag_values)
    flags.DEFINE_list("seeds", "0,1", "Random seeds. Each variant is trained once per seed.", flag_values=flag_values)
    flags.DEFINE_integer(
        "drawn", 500, "The number of synthetic scenes for --compare=data.", lower_bound=2, flag_values=flag_values
    )
    command.define_overwrite_flag(flag_values)
    return flag_values


def _parse_seeds(values: Sequence[str]) -> list[int]:
    if not values or not all(value.isdecimal() for value in values):
        raise InputError(f"--seeds must be non-negative integers such as 0,1, got {','.join(values)!r}")
    return sorted(set(map(int, values)))


def main(argv: Sequence[str]) -> int:
    """Runs the comparison with the flags in `argv`, and returns the exit status."""
    flag_values = _define_flags()
    config, workdir = parse_config(argv, __doc__, default="fast_brief", flag_values=flag_values)
    if "model" not in config:
        raise InputError("--config must be a detector config, such as fast_brief")
    seeds = _parse_seeds(flag_values.seeds)
    disable_malloc_trim()
    if flag_values.compare == "heading":
        variants = create_heading_variants()
    else:
        variants = create_data_variants(config, workdir, scene_count=flag_values.drawn)
    output_directory = workdir / flag_values.compare
    print(compare_variants(config, variants, seeds=seeds, workdir=output_directory, overwrite=flag_values.overwrite))
    print(f"Wrote {output_directory / 'report.md'}")
    return 0


if __name__ == "__main__":
    command.run_main(main)
