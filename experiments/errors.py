"""Breaks down a model's errors on the validation split of a config, at the model's score threshold.

Usage: python -m experiments.errors [--weights=NAME_OR_PATH] [--config=NAME_OR_FILE] [--config.key=value ...]
"""

from collections.abc import Sequence

import numpy as np
from absl import flags

from experiments.common import command
from experiments.common.config_loading import parse_settings
from ossd_datasets.training_data import load_training_data
from ossd_jax.errors import InputError
from ossd_jax.inference.weights import load_weights
from ossd_jax.reports.error_analysis import create_error_table
from ossd_jax.training.validation import match_validation_set


def main(argv: Sequence[str]) -> int:
    """Prints the error table for the arguments `argv`, and returns the exit status."""
    flag_values = flags.FlagValues()
    flags.DEFINE_string("weights", "fast", "A bundled model, a weights file or a workdir.", flag_values=flag_values)
    config = parse_settings(argv, __doc__, default="fast", flag_values=flag_values)
    weights = load_weights(flag_values.weights)
    if "model" not in config:
        raise InputError(f"--config={flag_values.config} is not a detector's config")
    config.model.class_names = weights.config.class_names
    records = load_training_data(config).validation
    if not records:
        raise InputError(f"{config.data}: the validation split is empty with tuning_share={config.tuning_share:g}")
    matches = match_validation_set(weights, records).filter_by_score(weights.score_threshold)
    images = (record.load().image for record in records)
    gsds = np.array([record.gsd for record in records])
    print(create_error_table(matches, images, gsds, weights.config.class_names).to_text())
    return 0


if __name__ == "__main__":
    command.run_main(main)
