"""The report's figures. Each model keeps its colour in all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ossd_jax.evaluation.metrics import PrecisionRecallCurve
from ossd_jax.evaluation.orientation import BIN_DEGREES
from ossd_jax.reports.html import create_figure, escape_plot_text

_SWEEP_METRICS = {
    "ap": "AP",
    "direction_accuracy": "direction accuracy",
    "heading_rmse": "heading RMSE, degrees",
    "axis_error_median": "median axis error, degrees",
}


def _add_legend_and_grid(figure: Figure) -> Figure:
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper left", frameon=False, fontsize="small"
    )
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure


def plot_precision_recall(curves: Mapping[str, PrecisionRecallCurve]) -> Figure:
    """Plots `curves`, whose keys are the legend entries."""
    figure = create_figure(5.2, 3.8 + 0.2 * len(curves))
    axes = figure.subplots()
    for name, curve in curves.items():
        # The first precision holds from recall 0, which also makes a line of a single point.
        recall = np.r_[0, curve.recall] if len(curve.recall) else curve.recall
        precision = np.r_[curve.precision[:1], curve.precision]
        axes.plot(recall, precision, drawstyle="steps-pre", label=escape_plot_text(name))
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    return _add_legend_and_grid(figure)


def plot_orientation_errors(histograms: Mapping[str, Mapping[str, int]]) -> Figure:
    """Plots `histograms`, the orientation error counts by model name, as percentages."""
    figure = create_figure(7, 3.2 + 0.2 * len(histograms))
    axes = figure.subplots()
    bar_width = 38 / len(histograms)
    for index, (name, histogram) in enumerate(histograms.items()):
        counts = np.array(list(histogram.values()))
        positions = BIN_DEGREES + (index + 0.5) * bar_width - 19
        axes.bar(positions, 100 * counts / max(counts.sum(), 1), bar_width, label=escape_plot_text(name))
    axes.set(xlabel="orientation error, degrees", ylabel="% of true positives with a known front", xticks=BIN_DEGREES)
    return _add_legend_and_grid(figure)


def plot_sweep(caption: str, sweeps: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """Plots `sweeps`, the rows of one robustness sweep by model name. `caption` labels the x axis."""
    figure = create_figure(11, 2.6 + 0.2 * len(sweeps))
    for axes, (key, title) in zip(figure.subplots(1, len(_SWEEP_METRICS)), _SWEEP_METRICS.items(), strict=True):
        for name, rows in sweeps.items():
            values = [row["value"] for row in rows]
            axes.plot(values, [row.get(key, np.nan) for row in rows], marker=".", label=escape_plot_text(name))
        axes.set(ylabel=title, ylim=(0, 1.2 * abs(axes.get_ylim()[1]) if "degrees" in title else 1.02))
    figure.supxlabel(caption, fontsize="medium")
    return _add_legend_and_grid(figure)
