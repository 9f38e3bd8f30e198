"""Aggregation of the runs' measurements into result rows and figures."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from ossd_jax.rotation_study import plots
from ossd_jax.rotation_study.measurement import Measurement
from ossd_jax.rotation_study.report import ResultRow
from ossd_jax.rotation_study.runs import RunSpec

type History = Mapping[int, Measurement]
"""The measurements of one run, by epoch."""
type Histories = Mapping[RunSpec, History]

METRIC_NAMES = ("mean_error", "median_error", "error_at_seam", "error_elsewhere", "class_accuracy", "class_loss")
_SECTOR_COUNT = 72


def build_result_rows(histories: Histories) -> list[ResultRow]:
    """Returns a row of metrics for each run and epoch in `histories`."""
    return [
        {**run._asdict(), "epoch": epoch, **measurement.compute_metrics(has_discontinuity=run.motion == "z")}
        for run, history in histories.items()
        for epoch, measurement in history.items()
    ]


def _plot_mean_learning_curves(histories: Histories) -> Figure:
    """Plots the rotation error and the class loss of each representation and regime, averaged over seeds."""
    seed_curves: dict[str, dict[str, list[list[float]]]] = {}
    for run, history in histories.items():
        epoch_metrics = [measurement.compute_metrics(has_discontinuity=False) for measurement in history.values()]
        for metric in ("mean_error", "class_loss"):
            if metric in epoch_metrics[0]:
                curve = [metrics[metric] for metrics in epoch_metrics]
                panel = seed_curves.setdefault(f"{metric} on test views", {})
                panel.setdefault(f"{run.representation}, {run.regime}", []).append(curve)
    mean_curves = {
        title: {name: np.mean(curves, axis=0) for name, curves in panel.items()} for title, panel in seed_curves.items()
    }
    epochs = list(next(iter(histories.values())))
    return plots.plot_learning_curves(mean_curves, epochs)


def _plot_motion_figures(motion: str, histories: Histories) -> dict[str, Figure]:
    """Plots the runs of one `motion`. Errors pool the seeds of the rotation-only runs; PCA uses the first seed."""
    figures = {"learning": _plot_mean_learning_curves(histories)}
    seed_histories: dict[str, list[History]] = {}
    for run, history in histories.items():
        if run.regime == "rotation":
            seed_histories.setdefault(run.representation, []).append(history)
    if not seed_histories:
        return figures

    errors = {}
    angles_and_errors = {}
    for representation, group in seed_histories.items():
        final_measurements = [history[max(history)] for history in group]
        errors[representation] = np.concatenate([measurement.error for measurement in final_measurements])
        degrees = np.concatenate([measurement.degrees for measurement in final_measurements])
        angles_and_errors[representation] = (degrees, errors[representation])
    figures["error_distribution"] = plots.plot_error_distribution(errors)
    if motion == "z":
        figures["error_by_angle"] = plots.plot_error_by_angle(angles_and_errors, sector_count=_SECTOR_COUNT)
        first_history = next(iter(seed_histories.values()))[0]
        figures["pca_before_training"] = plots.plot_initial_pca(first_history[0])
        for representation, group in seed_histories.items():
            figures[f"pca_{representation}"] = plots.plot_pca_by_epoch(representation, group[0])
    return figures


def plot_study_figures(histories: Histories) -> dict[str, Figure]:
    """Returns the figures for every motion in `histories`, by file stem."""
    figures = {}
    for motion in dict.fromkeys(run.motion for run in histories):
        motion_histories = {run: history for run, history in histories.items() if run.motion == motion}
        for name, figure in _plot_motion_figures(motion, motion_histories).items():
            figures[f"{motion}_{name}"] = figure
    return figures
