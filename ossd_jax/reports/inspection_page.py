"""Renders a `DatasetReport` as one HTML page."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from ossd_jax.evaluation.inspection import DatasetIssue, DatasetReport
from ossd_jax.records import Labels
from ossd_jax.reports import html
from ossd_jax.reports.contact_sheet import create_contact_sheets
from ossd_jax.reports.inspection_tables import create_class_table, create_split_table

_SECTOR_COUNT = 24
_MAX_LOCATIONS = 50


def count_heading_sectors(labels: Labels) -> tuple[Float[np.ndarray, " sectors"], Float[np.ndarray, " sectors"]]:
    """Counts `labels` by heading sector, clockwise from the sector centred on +x.

    Returns:
        The counts of the boxes with a known front, and of the others, which add a half at each end of their axis.
    """
    sectors = np.round(labels.boxes[:, 4] / math.tau * _SECTOR_COUNT).astype(int) % _SECTOR_COUNT
    front_counts, axis_counts = (
        np.bincount(sectors[rows], minlength=_SECTOR_COUNT) for rows in (labels.front_known, ~labels.front_known)
    )
    return front_counts.astype(float), (axis_counts + np.roll(axis_counts, _SECTOR_COUNT // 2)) / 2


def plot_heading_histogram(labels: Labels) -> Figure:
    """Plots the headings of `labels` as a polar histogram."""
    figure = html.create_figure(4.6, 4.4)
    axes = figure.add_subplot(projection="polar", theta_direction=-1)
    front_counts, axis_counts = count_heading_sectors(labels)
    angles = np.arange(_SECTOR_COUNT) * math.tau / _SECTOR_COUNT
    width = 0.9 * math.tau / _SECTOR_COUNT
    axes.bar(angles, front_counts, width, color="#1f6fb2", label="front known")
    axes.bar(angles, axis_counts, width, bottom=front_counts, color="#b8c0c9", label="axis only, half at each end")
    axes.set_xticks(np.arange(4) * math.pi / 2, ["right", "down", "left", "up"])
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_size_histogram(sizes: Float[np.ndarray, "n 2"], unit: str) -> Figure:
    """Plots `sizes`, lengths and widths in `unit`. Outliers go in the last bin, so as not to compress the axis."""
    figure = html.create_figure(4.6, 3.2)
    axes = figure.add_subplot(xlabel=unit, ylabel="boxes")
    edges = np.linspace(0, max(1.1 * float(np.quantile(sizes, 0.995)), 1e-3), 51)
    for column, name in zip(np.minimum(sizes, edges[-1]).T, ("length", "width"), strict=True):
        axes.stairs(np.histogram(column, edges)[0], edges, fill=True, alpha=0.65, label=name)
    axes.legend(frameon=False)
    return figure


def _render_plots(inspection: DatasetReport) -> list[str]:
    is_scored = ~inspection.labels.ignore
    labels = inspection.labels[is_scored]
    if not len(labels):
        return []
    pixels = labels.boxes[:, 2:4]
    metres = pixels * inspection.gsd[inspection.image_indices[is_scored], None]
    metres = metres[~np.isnan(metres[:, 0])]
    figures = [html.render_figure(plot_heading_histogram(labels), "Headings, as seen on screen")]
    for unit, sizes in (("pixels", pixels), ("metres", metres)):
        if len(sizes):
            figures.append(html.render_figure(plot_size_histogram(sizes, unit), f"Sizes in {unit}"))
    return [html.render_heading("Headings and sizes"), html.render_gallery(figures)]


def _render_problems(problems: Sequence[DatasetIssue]) -> Iterator[str]:
    yield html.render_heading("Problems")
    if not problems:
        yield html.render_paragraph("None found.")
    for description, locations in problems:
        items = list(locations[:_MAX_LOCATIONS])
        if len(locations) > _MAX_LOCATIONS:
            items.append(f"and {len(locations) - _MAX_LOCATIONS:,} more")
        yield html.render_heading(f"{description}: {len(locations):,}", level=3)
        yield html.render_list(items)


def write_inspection_page(inspection: DatasetReport, path: Path, *, title: str) -> list[DatasetIssue]:
    """Writes `inspection` to `path` as a page with `title`.

    Returns:
        The problems of `inspection`, and the images that failed to decode for the contact sheets.
    """
    sheets, decode_errors = create_contact_sheets(inspection)
    problems = list(inspection.problems)
    if decode_errors:
        problems.append(DatasetIssue("corrupt images", decode_errors))
    parts: list[str] = [create_split_table(inspection).to_html(), create_class_table(inspection).to_html()]
    parts += _render_problems(problems)
    if inspection.dataset.notes:
        parts += [html.render_heading("Reader warnings"), html.render_list(inspection.dataset.notes)]
    parts += _render_plots(inspection)
    if sheets:
        explanation = (
            "A sample of each class. A vehicle with an arrowhead should face right; the others may face either way."
        )
        parts += [html.render_heading("Vehicles"), html.render_paragraph(explanation)]
    for name, sheet in sheets.items():
        parts += [html.render_heading(name, level=3), html.render_image(sheet, f"Boxes labelled {name}")]
    html.write_page(path, title, parts)
    return problems
