"""The inference flags that `ossd detect` and `ossd evaluate` share."""

import math

from absl import flags

from ossd_jax.errors import InputError


def define_model_flags(flag_values: flags.FlagValues, *, gsd_help: str) -> None:
    """Adds --gsd, with the help text `gsd_help`, --engine and --tta to `flag_values`."""
    flags.DEFINE_float("gsd", None, gsd_help, flag_values=flag_values)
    flags.DEFINE_string(
        "engine", None, "jax or openvino. By default the faster one on this machine.", flag_values=flag_values
    )
    flags.DEFINE_bool(
        "tta",
        False,
        "Test-time augmentation: average over eight rotations and flips, at eight times the cost.",
        flag_values=flag_values,
    )


def validate_model_flags(flag_values: flags.FlagValues) -> None:
    """Raises InputError if a flag of `define_model_flags` is invalid in `flag_values`."""
    if flag_values.gsd is not None and not 0 < flag_values.gsd < math.inf:
        raise InputError(f"--gsd must be a number of metres per pixel above 0, got {flag_values.gsd:g}")
