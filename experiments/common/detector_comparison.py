"""Trains variants of one detector config with the same step count, and compares them on its validation split."""

import copy
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from experiments.common.training_run import train_detector
from ossd_datasets.loaders import read_records
from ossd_datasets.synthetic_scenes import SyntheticScenes
from ossd_datasets.training_data import load_training_data
from ossd_jax.errors import InputError
from ossd_jax.evaluation.matches import MatchResult
from ossd_jax.evaluation.metrics import score_matches
from ossd_jax.formats.labels.native_csv import write_label_csv
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.geometry.angles import ANGLE_ENCODINGS
from ossd_jax.imaging.drawing import save_image
from ossd_jax.records import ImageEntry, LabelSet
from ossd_jax.rotation_study.plots import plot_error_by_angle
from ossd_jax.rotation_study.report import ResultRow, check_report, format_summary_table, write_report
from ossd_jax.scenes import CLASS_NAMES
from ossd_jax.training.loop import DivergedError
from ossd_jax.training.validation import match_validation_set

type Variants = Mapping[str, Mapping[str, Any]]
"""The config overrides of each named variant, by dotted key."""

_METRIC_NAMES = ("ap", "direction_accuracy", "axis_error_median", "heading_rmse")
_SECTOR_COUNT = 12


def create_heading_variants() -> Variants:
    """Returns a variant for each angle encoding except `none`."""
    return {name: {"model.heading": name} for name, encoding in ANGLE_ENCODINGS.items() if encoding.size}


def _export_synthetic_scenes(config: ConfigDict, workdir: Path, *, scene_count: int) -> Path:
    """Writes `SyntheticScenes` as images and a label CSV, which can be mixed with other data. Returns the CSV path."""
    builder = SyntheticScenes(scenes=scene_count, data_dir=config.data_dir)
    labels_path = workdir / f"drawn-{scene_count}-{builder.version}" / "labels.csv"
    if labels_path.exists():
        return labels_path
    builder.download_and_prepare()
    examples = read_records(builder, "train", range(len(CLASS_NAMES)))
    entries = []
    for example in examples:
        image_path = labels_path.with_name(f"{example.image_id}.png")
        save_image(example.load().image, image_path)
        entries.append(ImageEntry(image_path.name, image_path, float(example.gsd), example.scene))
    write_label_csv(LabelSet(entries, [example.labels for example in examples], CLASS_NAMES), labels_path)
    return labels_path


def create_data_variants(config: ConfigDict, workdir: Path, *, scene_count: int) -> Variants:
    """Returns variants that train on `config.data`, on `scene_count` synthetic scenes in `workdir`, and on both."""
    if config.dataset != "labelled_folder":
        raise InputError(f"--compare=data requires dataset=labelled_folder, got {config.dataset!r}")
    if config.init:
        raise InputError(f"--compare=data requires training from scratch, got init={config.init!r}")
    synthetic_path = str(_export_synthetic_scenes(config, workdir, scene_count=scene_count))
    return {
        "real": {},
        f"drawn_{scene_count}": {"data": synthetic_path, "terms": ""},
        f"real_and_drawn_{scene_count}": {"data": os.pathsep.join([config.data, synthetic_path])},
    }


def _plot_heading_errors(matches_by_variant: Mapping[str, Sequence[MatchResult]]) -> Figure:
    """Plots the heading error by true angle for matches with a known front, pooled over the seeds of each variant."""
    angles_and_errors = {}
    for name, seed_matches in matches_by_variant.items():
        true_angles = np.concatenate([matches.true_angles[matches.front_known] for matches in seed_matches])
        errors = np.concatenate([matches.heading_error[matches.front_known] for matches in seed_matches])
        angles_and_errors[name] = (np.degrees(true_angles), errors)
    return plot_error_by_angle(angles_and_errors, sector_count=_SECTOR_COUNT)


def compare_variants(
    config: ConfigDict, variants: Variants, *, seeds: Sequence[int], workdir: Path, overwrite: bool = False
) -> str:
    """Trains or resumes each variant with each seed, and writes the report.

    Args:
        config: The base config. Every model is scored on its validation split, whatever data the variant uses.
        variants: The overrides to compare.
        seeds: The training seeds.
        workdir: The directory of the runs and the report.
        overwrite: Whether to replace report files that the study did not write.

    Returns:
        The summary table, as Markdown.
    """
    policy = OutputPolicy("study", overwrite=overwrite)
    check_report(workdir, policy)
    validation_set = load_training_data(config).validation
    if not any((example.labels.front_known & ~example.labels.ignore).any() for example in validation_set):
        raise InputError(
            f"{config.data}: the validation split has no vehicle with a known front; "
            f"increase tuning_share from {config.tuning_share}"
        )

    rows: list[ResultRow] = []
    matches_by_variant: dict[str, list[MatchResult]] = {name: [] for name in variants}
    for seed, name in itertools.product(seeds, variants):
        variant_config = copy.deepcopy(config)
        variant_config.update_from_flattened_dict({**variants[name], "seed": seed})
        # Extending a finished run would give it a different schedule, so each step count has its own directory.
        run_directory = workdir / f"{name}-seed{seed}-{config.steps}steps"
        print(f"Run {len(rows) + 1} of {len(seeds) * len(variants)}: {run_directory.name}", flush=True)
        try:
            weights = train_detector(variant_config, run_directory)
        except DivergedError as error:
            raise InputError(f"{run_directory}: {error}") from None
        matches = match_validation_set(weights, validation_set)
        metrics = score_matches(matches)
        rows.append({"variant": name, "seed": seed, **metrics})
        matches_by_variant[name].append(matches.filter_by_score(metrics.get("score_at_best_f1", 0)))

    table = format_summary_table(rows, keys=["variant"], metrics=_METRIC_NAMES)
    caption = f"On {len(validation_set)} validation images after {config.steps} steps, errors in degrees."
    text = f"# Detector comparison\n\n{caption}\n\n{table}"
    figures = {"error_by_angle": _plot_heading_errors(matches_by_variant)}
    write_report(workdir, text=text, rows=rows, figures=figures, policy=policy)
    return table
