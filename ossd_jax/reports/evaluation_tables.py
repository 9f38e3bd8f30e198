"""The contents of report.json as tables, for the terminal and the HTML page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from ossd_jax.evaluation.subgroups import CONFIDENT_FRONT_SCORE
from ossd_jax.evaluation.summary import PAPER_IOU
from ossd_jax.reports.report_table import ReportTable

type Models = Sequence[Mapping[str, Any]]

_RATES = {"precision": "precision:.3f", "recall": "recall:.3f", "F1": "f1:.3f"}
# Column headings of the sweeps whose key in report.json is not the standard term.
_SWEEP_HEADINGS = {"turn": "rotation", "mirror": "flip"}
_COUNTS = {"TP": "hits:,", "FP": "false_alarms:,", "FN": "misses:,"}


def _create_table(title: str, rows: Models, columns: Mapping[str, str]) -> ReportTable:
    """Returns a table of `rows`. `columns` maps each heading to a key and its format, as in `ap:.3f`."""

    def format_value(row: Mapping[str, Any], column: str) -> str | None:
        key, _, format_spec = column.partition(":")
        return None if row.get(key) is None else format(row[key], format_spec)

    cells = [[row["name"], *(format_value(row, column) for column in columns.values())] for row in rows]
    return ReportTable(["model", *columns], cells, title=title)


def _list_group_rows(models: Models, key: str) -> list[dict[str, Any]]:
    return [{"name": model["name"], "group": group, **row} for model in models for group, row in model[key].items()]


def create_threshold_table(models: Models, iou: float) -> ReportTable:
    """Returns the metrics of `models` at their operating thresholds. `iou` is for the title."""
    columns = {"threshold": "threshold:.2f", **_COUNTS, **_RATES, "direction": "direction_accuracy:.3f"}
    columns |= {"count error": "count_error_mean_absolute:.2f", "count bias": "count_error_mean:+.2f"}
    columns |= {"empty km2": "empty_km2:.3g", "FP/km2": "false_alarms_per_km2:,.1f"}
    rows = [{"name": model["name"], **model["at_threshold"]} for model in models]
    return _create_table(f"At the operating threshold, IoU {iou:g}", rows, columns)


def create_ap_table(models: Models, iou: float) -> ReportTable:
    """Returns the AP of `models`, and their metrics at the best F1 for `iou`."""
    columns = {"AP 0.3": "ap_30:.3f", "AP 0.5": "ap_50:.3f", f"AP {iou:g}": "ap:.3f", "AP 0.5:0.95": "ap_50_95:.3f"}
    columns |= _RATES | {"at score": "score_at_best_f1:.2f", "direction": "direction_accuracy:.3f"}
    columns |= {"axis error": "axis_error_median:.1f", "heading RMSE": "heading_rmse:.1f"}
    return _create_table(f"AP, and other metrics at the best F1 for IoU {iou:g}", models, columns)


def create_length_table(models: Models, iou: float) -> ReportTable:
    """Returns a row for each of `models` and range of vehicle length. `iou` is for the title."""
    columns = {"length": "group", "vehicles": "vehicles:,", "AP": "ap:.3f", **_RATES}
    title = f"By vehicle length: AP, and other metrics at the operating threshold, IoU {iou:g}"
    return _create_table(title, _list_group_rows(models, "lengths"), columns)


def create_class_table(models: Models, iou: float) -> ReportTable:
    """Returns a row for each of `models` and label class. `iou` is for the title."""
    columns = {"class": "group", "vehicles": "vehicles:,", "AP": "ap:.3f", "F1": "f1:.3f"}
    columns |= {"recall as any class": "recall_as_any_class:.3f", "direction": "direction_accuracy:.3f"}
    title = f"By class: AP, and other metrics at the best F1 for IoU {iou:g}"
    return _create_table(title, _list_group_rows(models, "classes"), columns)


def create_confusion_table(model: Mapping[str, Any]) -> ReportTable:
    """Returns the class confusion matrix of `model`, without the label classes that have no vehicle."""
    confusion = model["confusion"]
    *class_counts, false_positives = confusion["counts"]
    rows = [
        [name, *counts] for name, counts in zip(confusion["label_classes"], class_counts, strict=True) if any(counts)
    ]
    rows.append(["no label (FP)", *false_positives[:-1], None])
    header = ["label \\ detected as", *confusion["detection_classes"], "not detected (FN)"]
    return ReportTable(header, rows, title=f"Class confusion at the operating threshold: {model['name']}")


def create_direction_table(models: Models) -> ReportTable:
    """Returns the direction accuracy of `models` by class and GSD."""
    columns = {"class": "class", "GSD": "gsd", "known fronts": "vehicles:,", "accuracy": "accuracy:.3f"}
    columns[f"accuracy at front_score >= {CONFIDENT_FRONT_SCORE:g}"] = "confident_accuracy:.3f"
    columns["fraction covered"] = "confident_fraction:.3f"
    rows = [
        row | {"name": model["name"], "class": row["class"] or "all", "gsd": row["gsd"] or "all"}
        for model in models
        for row in model["directions"]
    ]
    return _create_table("Direction at the operating threshold", rows, columns)


def create_paper_table(models: Models) -> ReportTable:
    """Returns the columns of Tang's Tables 2-4 for `models`."""
    columns = {"vehicles": "vehicles:,", "TP": "hits:,", "FP": "false_alarms:,", **_RATES}
    columns |= {"bin accuracy": "correct:.3f", "RMSE": "rmse:.2f", "W-Mean": "w_mean:.2f"}
    columns |= {"s/image": "seconds_per_image:.3g"}
    rows = [model | model["paper"] | model["paper"]["orientation"] for model in models]
    return _create_table(f"Tang's metrics, at the best F1 for IoU {PAPER_IOU:g}", rows, columns)


def create_robustness_table(models: Models) -> ReportTable:
    """Returns a row for each of `models` that has `robustness` results."""
    columns = {"AP range over 90-degree rotations and flips": "symmetry_ap_range:.4f"}
    rows = []
    for model in models:
        if "robustness" in model:
            sweeps = model["robustness"]["sweeps"]
            min_aps = {name: min((row["ap"] for row in sweep), default=None) for name, sweep in sweeps.items()}
            columns |= {_SWEEP_HEADINGS.get(name, name): f"{name}:.3f" for name in sweeps}
            rows.append(model | model["robustness"] | min_aps)
    return _create_table("Robustness, with the lowest AP in each sweep", rows, columns)


def format_coverage(results: Mapping[str, Any]) -> str:
    """Returns a line that says which labels `results` cover, and how they were matched."""
    line = f"{results['labels']}: {results['images']:,} images, {results['vehicles']:,} vehicles"
    if results["axis_aligned"]:
        line += "; the labels are axis-aligned, so detections are compared by their axis-aligned bounding boxes"
    return line


def format_results(results: Mapping[str, Any]) -> str:
    """Returns `results`, the contents of report.json, as text. Tables with no row are left out."""
    models = results["models"]
    iou = results["iou"]
    tables = [
        create_threshold_table(models, iou),
        create_ap_table(models, iou),
        create_length_table(models, iou),
        create_class_table(models, iou),
        *map(create_confusion_table, models),
        create_direction_table(models),
        create_paper_table(models),
        create_robustness_table(models),
    ]
    return "\n\n".join([format_coverage(results), *(table.to_text() for table in tables if table.rows)])
