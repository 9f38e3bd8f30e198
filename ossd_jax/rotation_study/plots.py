"""The study's plots."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from ossd_jax.reports.html import create_figure
from ossd_jax.rotation_study.measurement import Measurement

_ANGLE_TICKS = range(0, 361, 90)
_MAX_EPOCH_COLUMNS = 6
_MAX_SCATTER_POINTS = 1000
_COLOUR_CYCLE_LENGTH = 10

type _ViewValues = Float[np.ndarray, " views"]
type _ActivationsAndDegrees = tuple[Float[np.ndarray, "views features"], _ViewValues]


def compute_principal_components(
    samples: Float[np.ndarray, "n features"], *, count: int = 3
) -> Float[np.ndarray, "n count"]:
    """Projects `samples` onto their first `count` principal axes. Components beyond the rank are 0."""
    centred = samples - samples.mean(axis=0, dtype=float)
    left_vectors, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    components = (left_vectors * singular_values)[:, :count]
    return np.pad(components, [(0, 0), (0, count - components.shape[1])])


def _plot_pca_grid(columns: Mapping[str, _ActivationsAndDegrees], *, title: str) -> Figure:
    """Plots the activations of each of `columns` in two and in three principal components, coloured by angle."""
    column_count = len(columns)
    figure = create_figure(2.7 * column_count + 1.2, 5.6)
    figure.suptitle(title)
    for column, (name, (activations, degrees)) in enumerate(columns.items(), start=1):
        points = compute_principal_components(activations)
        axes_2d = figure.add_subplot(2, column_count, column, title=name, xlabel="PC 1", ylabel="PC 2")
        axes_3d: Any = figure.add_subplot(2, column_count, column_count + column, projection="3d")
        style: dict[str, Any] = {"c": degrees, "cmap": "viridis_r", "vmin": 0, "vmax": 360, "s": 12}
        scatter = axes_2d.scatter(points[:, 0], points[:, 1], **style)
        axes_2d.set_aspect("equal", adjustable="datalim")
        axes_3d.scatter(*points.T, depthshade=False, **style)
        axes_3d.set(xlabel="PC 1", ylabel="PC 2", zlabel="PC 3", xticklabels=[], yticklabels=[], zticklabels=[])
        for axis in (axes_3d.xaxis, axes_3d.yaxis, axes_3d.zaxis):
            axis.labelpad = -12
    figure.colorbar(scatter, ax=figure.axes, label="true angle (degrees)", ticks=_ANGLE_TICKS, shrink=0.7)
    return figure


def _select_first_object(measurement: Measurement) -> _ActivationsAndDegrees:
    is_first_object = measurement.labels == 0
    return measurement.hidden[is_first_object], measurement.degrees[is_first_object]


def plot_initial_pca(measurement: Measurement) -> Figure:
    """Plots the hidden layer of an untrained network's `measurement`, in the style of Konen's Figure 3."""
    indices = np.random.default_rng(0).permutation(len(measurement.labels))[:_MAX_SCATTER_POINTS]
    columns = {
        "all objects": (measurement.hidden[indices], measurement.degrees[indices]),
        "one object": _select_first_object(measurement),
    }
    return _plot_pca_grid(columns, title="Hidden layer before training")


def plot_pca_by_epoch(representation: str, history: Mapping[int, Measurement]) -> Figure:
    """Plots the hidden layer for `representation` over the epochs of `history`, in the style of Konen's Figure 4."""
    epochs = sorted(history)
    selected_epochs = [epochs[round(index)] for index in np.linspace(0, len(epochs) - 1, _MAX_EPOCH_COLUMNS)]
    columns = {f"epoch {epoch}": _select_first_object(history[epoch]) for epoch in selected_epochs}
    return _plot_pca_grid(columns, title=f"Hidden layer for one object: {representation}")


def compute_sector_means(
    degrees: Float[np.ndarray, " n"], values: Float[np.ndarray, " n"], *, sector_count: int
) -> tuple[Float[np.ndarray, " sectors"], Float[np.ndarray, " sectors"]]:
    """Returns the means of `degrees` and `values` in each non-empty one of `sector_count` sectors, starting at 0."""
    degrees = degrees % 360
    sector_indices = (degrees * sector_count / 360).astype(int)
    counts = np.bincount(sector_indices)
    has_samples = counts > 0
    mean_degrees = np.bincount(sector_indices, weights=degrees)[has_samples] / counts[has_samples]
    mean_values = np.bincount(sector_indices, weights=values)[has_samples] / counts[has_samples]
    return mean_degrees, mean_values


def plot_error_by_angle(errors: Mapping[str, tuple[_ViewValues, _ViewValues]], *, sector_count: int) -> Figure:
    """Plots a line for each (true angles, errors) pair in `errors`, in degrees, averaged in `sector_count` sectors."""
    figure = create_figure(7, 4)
    axes = figure.add_subplot(xlabel="true angle (degrees)", ylabel="mean error (degrees)", xticks=_ANGLE_TICKS)
    for name, (degrees, error) in errors.items():
        axes.plot(*compute_sector_means(degrees, error, sector_count=sector_count), marker=".", label=name)
    axes.set(xlim=(-5, 365), ylim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


def plot_error_distribution(errors: Mapping[str, _ViewValues]) -> Figure:
    """Plots the cumulative distribution of each array in `errors`, in degrees."""
    figure = create_figure(7, 4)
    axes = figure.add_subplot(xlabel="error (degrees)", ylabel="cumulative fraction of views")
    for name, error in errors.items():
        axes.ecdf(error, label=name)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_xlim(0, 180)
    figure.legend(loc="outside right upper")
    return figure


def plot_learning_curves(
    curves: Mapping[str, Mapping[str, Float[np.ndarray, " epochs"]]], epochs: Sequence[int]
) -> Figure:
    """Plots `curves` against `epochs`, with a panel for each outer key (metric) and a line for each inner key."""
    figure = create_figure(6 * len(curves), 5.5)
    for column, (metric, lines) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(1, len(curves), column, xlabel="epoch", ylabel=metric, yscale="log", xticks=epochs)
        for index, (name, values) in enumerate(lines.items()):
            axes.plot(epochs, values, ".-" if index < _COLOUR_CYCLE_LENGTH else ".--", label=name)
        axes.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    return figure
