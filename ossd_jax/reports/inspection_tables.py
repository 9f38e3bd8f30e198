"""The summary tables of `ossd inspect`, for the terminal and the HTML page."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ossd_jax.evaluation.inspection import DatasetReport
from ossd_jax.reports.report_table import ReportTable


def create_split_table(inspection: DatasetReport) -> ReportTable:
    """Returns the image count, box count and gsd range of each split in `inspection`."""
    rows: list[Sequence[object]] = []
    counts = np.bincount(inspection.image_indices, minlength=len(inspection.gsd))
    names = np.array([entry.split for entry in inspection.dataset.images], str)
    for name in sorted(set(names.tolist()), key=("train", "validation", "test", "").index):
        is_member = names == name
        gsd = inspection.gsd[is_member & ~np.isnan(inspection.gsd)]
        gsd_range = f"{gsd.min():.3g} to {gsd.max():.3g}" if len(gsd) else "unknown"
        empty_count = int((counts[is_member] == 0).sum())
        box_count = int(counts[is_member].sum())
        rows.append(
            [
                name or "not stated",
                int(is_member.sum()),
                empty_count,
                box_count,
                gsd_range,
                int(is_member.sum()) - len(gsd),
            ]
        )
    return ReportTable(["split", "images", "with no box", "boxes", "gsd (m)", "with no gsd"], rows)


def create_class_table(inspection: DatasetReport) -> ReportTable:
    """Returns the box counts and the median box size of each class in `inspection`."""
    rows: list[Sequence[object]] = []
    for class_index, name in enumerate(inspection.dataset.class_names):
        is_member = inspection.labels.classes == class_index
        labels = inspection.labels[is_member]
        pixels = labels.boxes[:, 2:4]
        metres = pixels * inspection.gsd[inspection.image_indices[is_member], None]
        counts = len(labels), int(labels.front_known.sum()), int(labels.ignore.sum())
        rows.append([name, *counts, _format_median_size(pixels), _format_median_size(metres)])
    return ReportTable(["class", "boxes", "front known", "ignored", "size (px)", "size (m)"], rows)


def _format_median_size(sizes: Float[np.ndarray, "n 2"]) -> str | None:
    sizes = sizes[~np.isnan(sizes[:, 0])]
    return "{:.1f} x {:.1f}".format(*np.median(sizes, axis=0)) if len(sizes) else None
