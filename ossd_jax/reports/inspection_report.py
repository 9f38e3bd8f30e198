"""Inspects a labelled dataset and reports on it: the work of `ossd inspect`."""

from pathlib import Path
from typing import NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.evaluation.inspection import DatasetIssue, inspect_labels
from ossd_jax.formats.labels.common.label_set_builder import format_warning
from ossd_jax.formats.labels.registry import read_labels
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.reports.inspection_page import write_inspection_page
from ossd_jax.reports.inspection_tables import create_class_table, create_split_table
from ossd_jax.reports.report_table import replace_unprintable


class InspectionResult(NamedTuple):
    """The result of `write_inspection_report`."""

    text: str
    """The tables, warnings and problems, formatted for a terminal."""
    problems: list[DatasetIssue]


def write_inspection_report(
    labels_path: Path,
    output_path: Path,
    *,
    input_format: str | None = None,
    image_directory: Path | None = None,
    overwrite: bool = False,
) -> InspectionResult:
    """Inspects a labelled dataset, writes the HTML page, and returns the summary.

    Args:
        labels_path: A label file or directory.
        output_path: The page to write.
        input_format: The label format. By default it is detected.
        image_directory: The directory of the images, if they are not with the labels.
        overwrite: Whether to replace an `output_path` that is not the unmodified output of an earlier inspection.
    """
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output must end in .html, got {output_path}")
    policy = OutputPolicy("inspect", inputs=[labels_path], overwrite=overwrite)
    policy.check([output_path])
    inspection = inspect_labels(read_labels(labels_path, format=input_format, images=image_directory))
    with policy.protect([output_path]):
        problems = write_inspection_page(inspection, output_path, title=f"Labels in {labels_path}")

    lines = [f"note: {warning}" for warning in inspection.dataset.notes]
    lines += [f"problem: {line}" for problem in problems for line in format_warning(*problem)]
    if not problems:
        lines.append("No problems found.")
    lines.append(f"Wrote {output_path}")
    sections = [
        create_split_table(inspection).to_text(),
        create_class_table(inspection).to_text(),
        "\n".join(map(replace_unprintable, lines)),
    ]
    return InspectionResult("\n\n".join(sections), problems)
