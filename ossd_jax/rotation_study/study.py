"""The complete study: trains every run and writes the report."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from ossd_jax.errors import InputError
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.rotation_study.rendered_dataset import RenderedDataset
from ossd_jax.rotation_study.report import format_summary_table, write_report
from ossd_jax.rotation_study.results import METRIC_NAMES, History, build_result_rows, plot_study_figures
from ossd_jax.rotation_study.runs import RunSpec, StudyConfig
from ossd_jax.rotation_study.training import load_measurements, train_run
from ossd_jax.training.loop import DivergedError


def run_study(
    runs: Sequence[RunSpec],
    config: StudyConfig,
    workdir: Path,
    *,
    load_datasets: Callable[[str], tuple[RenderedDataset, RenderedDataset]],
    policy: OutputPolicy,
    report_progress: Callable[[str], None],
) -> str:
    """Trains or resumes every run, and writes the report.

    Args:
        runs: The runs from `plan_runs`, grouped by motion.
        config: The settings that all runs share.
        workdir: The output directory.
        load_datasets: Returns the training and test views of a motion.
        policy: Decides whether an existing report may be replaced.
        report_progress: Receives a line of text at the start of each run.

    Returns:
        The summary table of the last epoch, as Markdown.

    Raises:
        InputError: If a run diverges.
    """
    # A config may be replaced until `checkpoints` has contents, which is the sign that training has started.
    runs_directory = workdir / "checkpoints"
    histories: dict[RunSpec, History] = {}
    for motion, motion_runs in itertools.groupby(runs, key=lambda run: run.motion):
        train, test = load_datasets(motion)
        for run in motion_runs:
            report_progress(f"Run {len(histories) + 1} of {len(runs)}: {run.name}")
            try:
                train_run(run, config, train=train, test=test, runs_directory=runs_directory)
            except DivergedError as error:
                raise InputError(f"{runs_directory / run.name}: {error}") from None
            histories[run] = load_measurements(runs_directory, run, config)

    rows = build_result_rows(histories)
    final_rows = [row for row in rows if row["epoch"] == config.epochs]
    table = format_summary_table(final_rows, keys=("motion", "representation", "regime"), metrics=METRIC_NAMES)
    caption = f"On rendered test views after {config.epochs} epochs, errors in degrees. config.json has the settings."
    text = f"# Rotation study\n\n{caption}\n\n{table}"
    write_report(workdir, text=text, rows=rows, figures=plot_study_figures(histories), policy=policy)
    return table
