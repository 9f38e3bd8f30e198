"""A report's two files: the metrics as JSON, and one HTML page that compares the models."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from ossd_jax.evaluation.metrics import compute_precision_recall
from ossd_jax.evaluation.pipeline import REPORT_FILES
from ossd_jax.evaluation.robustness import SWEEPS
from ossd_jax.evaluation.summary import PAPER_IOU, Summary
from ossd_jax.files import write_atomically
from ossd_jax.reports import evaluation_tables, examples, html, plots
from ossd_jax.reports.report_table import ReportTable

JSON_FILE, PAGE_FILE = REPORT_FILES


def _render_section(table: ReportTable, explanation: str) -> list[Markup]:
    return [html.render_heading(table.title), html.render_paragraph(explanation), table.to_html()] if table.rows else []


def _render_curves(summaries: Sequence[Summary], iou: float) -> Markup:
    aps = {PAPER_IOU: "ap_30", iou: "ap"}
    figures = []
    for curve_iou, ap_key in reversed(aps.items()):
        curves = {}
        for summary in summaries:
            ap = summary.metrics[ap_key]
            label = f"{summary.predictions.name}, {'cut by a threshold' if ap is None else f'AP {ap:.3f}'}"
            curves[label] = compute_precision_recall(summary.matches if ap_key == "ap" else summary.paper_matches)
        figures.append(
            html.render_figure(plots.plot_precision_recall(curves), f"Precision and recall at IoU {curve_iou:g}")
        )
    return html.render_gallery(figures)


def _render_metrics(results: Mapping[str, Any], summaries: Sequence[Summary]) -> Iterator[Markup]:
    models = results["models"]
    iou = results["iou"]
    yield from _render_section(
        evaluation_tables.create_threshold_table(models, iou),
        "The threshold is --threshold, or else the model's own; a detection file that records none counts in full. "
        "TP, FP and FN are true positives, false positives and false negatives, with all classes as "
        "one. Direction is the fraction of true positives with a known front whose heading is within 22.5 degrees. The "
        "count error is the mean absolute error of the count per image; the bias keeps its sign. False positives per "
        "square kilometre are on images with no label.",
    )
    yield from _render_section(
        evaluation_tables.create_ap_table(models, iou),
        "The best F1, chosen on these labels, is optimistic. Angles are in degrees; the axis error is a median.",
    )
    yield _render_curves(summaries, iou)
    yield from _render_section(
        evaluation_tables.create_length_table(models, iou),
        "A true positive is binned by the length of its label, and a false positive by its own.",
    )
    yield from _render_section(
        evaluation_tables.create_class_table(models, iou),
        "AP and F1 require the correct class, and are given for the classes that the model has.",
    )
    for model in models:
        yield from _render_section(
            evaluation_tables.create_confusion_table(model), "Rows are labels, and columns detections."
        )
    yield from _render_section(
        evaluation_tables.create_direction_table(models),
        "Over the true positives whose label has a known front. The last column is the fraction of them whose "
        "front_score reaches the stated value. GSD is in metres per pixel.",
    )
    yield from _render_section(
        evaluation_tables.create_paper_table(models),
        "As in Tables 2-4 and Figure 7 of Tang et al. (2017): a label is matched to the detection with the "
        "highest IoU, and headings are rounded to eight directions. The time runs from file to boxes.",
    )
    histograms = {model["name"]: model["paper"]["orientation"]["histogram"] for model in models}
    if any(any(histogram.values()) for histogram in histograms.values()):
        yield html.render_figure(plots.plot_orientation_errors(histograms), "Orientation error histogram")


def _render_robustness(models: Sequence[Mapping[str, Any]]) -> Iterator[Markup]:
    yield from _render_section(
        evaluation_tables.create_robustness_table(models), "Each point runs the model again on perturbed images."
    )
    for name, sweep in SWEEPS.items():
        rows = {model["name"]: model["robustness"]["sweeps"][name] for model in models}
        image_counts = sorted({row["images"] for sweep_rows in rows.values() for row in sweep_rows})
        if image_counts:
            caption = f"{sweep.caption}; images: {' or '.join(f'{count:,}' for count in image_counts)}"
            yield html.render_figure(plots.plot_sweep(sweep.caption, rows), caption)


def _render_examples(summary: Summary) -> Iterator[Markup]:
    groups = examples.create_example_images(
        summary.predictions.dataset.images, summary.matches.filter_by_score(summary.predictions.threshold)
    )
    yield html.render_heading(f"Examples: {summary.predictions.name}")
    yield html.render_paragraph(
        f"At the operating threshold. {examples.LEGEND}" if groups else "There is no image file to show."
    )
    for title, group in groups.items():
        yield html.render_heading(title, level=3)
        yield html.render_gallery(html.render_image(*example) for example in group)


def write_report(output_directory: Path, results: Mapping[str, Any], summaries: Sequence[Summary]) -> None:
    """Writes `REPORT_FILES` into `output_directory`. `results` and `summaries` are those of `evaluate_models`."""
    with write_atomically(output_directory / JSON_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(results, indent=1) + "\n")
    parts = [
        html.render_paragraph(evaluation_tables.format_coverage(results)),
        html.render_list(results["notes"]),
        *_render_metrics(results, summaries),
    ]
    robustness_models = [model for model in results["models"] if "robustness" in model]
    if robustness_models:
        parts += _render_robustness(robustness_models)
    for summary in summaries:
        parts += _render_examples(summary)
    html.write_page(output_directory / PAGE_FILE, "Evaluation", parts)
