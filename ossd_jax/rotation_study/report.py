"""The report of a study: a CSV of all metrics, a table of means over seeds, and figures."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ossd_jax.files import write_atomically
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.formats.text.csv_tables import write_table
from ossd_jax.reports.report_table import ReportTable

_TABLE_NAME = "results.csv"
_REPORT_NAME = "report.md"

type ResultRow = Mapping[str, str | int | float]


def _format_metric_cell(rows: Sequence[ResultRow], metric: str) -> str:
    """Formats the mean and standard deviation of `metric` over `rows`, and the count if some rows lack it."""
    values = [float(row[metric]) for row in rows if metric in row]
    if not values:
        return "-"
    cell = f"{statistics.mean(values):.4g}"
    if len(values) > 1:
        cell += f" ± {statistics.stdev(values):.2g}"
    if len(values) < len(rows):
        cell += f" ({len(values)} of {len(rows)})"
    return cell


def format_summary_table(rows: Sequence[ResultRow], *, keys: Sequence[str], metrics: Sequence[str]) -> str:
    """Groups `rows` by `keys`, and formats the mean and standard deviation of `metrics` as a Markdown table."""
    groups: dict[tuple[str, ...], list[ResultRow]] = {}
    for row in rows:
        groups.setdefault(tuple(str(row[key]) for key in keys), []).append(row)
    table_rows = [
        [*key_values, str(len(group)), *(_format_metric_cell(group, metric) for metric in metrics)]
        for key_values, group in groups.items()
    ]
    return ReportTable([*keys, "seeds", *metrics], table_rows).to_markdown()


def check_report(directory: Path, policy: OutputPolicy) -> None:
    """Raises InputError if `policy` protects the text of an earlier report in `directory`."""
    policy.check([directory / _TABLE_NAME, directory / _REPORT_NAME])


def write_report(
    directory: Path, *, text: str, rows: Sequence[ResultRow], figures: Mapping[str, Figure], policy: OutputPolicy
) -> None:
    """Writes a study's report.

    Args:
        directory: The output directory.
        text: The start of report.md. Links to the figures follow it.
        rows: The contents of results.csv.
        figures: The figures to save as PNG files, by file stem.
        policy: Decides whether existing files may be replaced.
    """
    header = list(dict.fromkeys(name for row in rows for name in row))
    figure_paths = {name: directory / f"{name}.png" for name in figures}
    targets = [directory / _TABLE_NAME, directory / _REPORT_NAME, *figure_paths.values()]
    paragraphs = [text, *(f"![{name}]({name}.png)" for name in figures)]
    with policy.protect(targets):
        write_table(directory / _TABLE_NAME, header, ([row.get(name, "") for name in header] for row in rows))
        for name, figure in figures.items():
            with write_atomically(figure_paths[name]) as temporary_path:
                figure.savefig(temporary_path)
        with write_atomically(directory / _REPORT_NAME) as temporary_path:
            temporary_path.write_text("\n\n".join(paragraphs) + "\n", "utf-8")
