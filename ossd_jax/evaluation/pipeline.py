"""Scores models and detection files against labels: the work of `ossd evaluate`."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.evaluation import filters, leakage
from ossd_jax.evaluation.predictions import AP_MIN_SCORE, Predictions, read_predictions, run_detector
from ossd_jax.evaluation.robustness import evaluate_robustness
from ossd_jax.evaluation.summary import Summary, summarize_predictions
from ossd_jax.formats.axis_aligned import is_axis_aligned
from ossd_jax.formats.labels.common.label_set_builder import format_warning
from ossd_jax.formats.labels.registry import read_labels
from ossd_jax.inference.detector import Detector
from ossd_jax.records import Labels, LabelSet

FORMAT_VERSION = 2
"""Of report.json. docs/evaluation.md says how it differs from version 1."""
REPORT_FILES = ("report.json", "report.html")


class DatasetReader(NamedTuple):
    """Reads the download of a public dataset, in place of `read_labels`."""

    name: str
    """As the user spelt it."""
    full_name: str
    """With its config and version, as weights record it."""
    read: Callable[[Path], LabelSet]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The flags of `ossd evaluate` by the same names, which docs/evaluation.md describes."""

    weights: Sequence[str] = ()
    detections: Sequence[str | Path] = ()
    dataset: DatasetReader | None = None
    split: str | None = None
    classes: Sequence[str] = ()
    iou: float = 0.5
    min_score: float | None = None
    threshold: float | None = None
    axis_aligned: bool | None = None
    gsd: float | None = None
    engine: str | None = None
    tta: bool = False
    robustness: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.iou <= 1:
            raise InputError(f"--iou must be above 0 and at most 1, got {self.iou:g}")
        for name, value in {"min_score": self.min_score, "threshold": self.threshold}.items():
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"--{name} must be from 0 to 1, got {value:g}")
        if self.detections and not self.weights and (self.robustness or self.tta):
            raise InputError("--robustness and --tta run a model, so they need --weights")


class Evaluation(NamedTuple):
    """The result of `evaluate_models`."""

    results: dict[str, Any]
    """The contents of report.json."""
    summaries: list[Summary]
    """One for each entry of `results["models"]`."""


def _read_ground_truth(path: Path, options: EvaluationOptions) -> LabelSet:
    dataset = options.dataset.read(path) if options.dataset else read_labels(path)
    if not dataset.images:
        raise InputError(f"{path}: no labelled images found")
    filters.validate_class_names(path, dataset, options.classes)
    if options.gsd:
        images = [dataclasses.replace(entry, gsd=options.gsd) for entry in dataset.images]
        return dataclasses.replace(dataset, images=images)
    return dataset


def _load_detectors(dataset: LabelSet, options: EvaluationOptions) -> dict[str, Detector]:
    names = options.weights or ([] if options.detections else ["fast"])
    missing_paths = [entry.path for entry in dataset.images if not entry.path.is_file()]
    if names and missing_paths:
        is_download = missing_paths[0].name.endswith(("_co.png", ".JPG"))
        raise InputError(
            f"{missing_paths[0]}: no such file; {len(missing_paths):,} of the {len(dataset.images):,} labelled images "
            f"are missing{'; --dataset scores a partial download' if is_download else ''}"
        )
    test_split_of = options.dataset.full_name if options.dataset and options.split == "test" else ""
    detectors = {name: Detector.load(name, options.engine) for name in names}
    for name, detector in detectors.items():
        leakage.check_data_leakage(name, detector.weights, dataset.images, test_split_of)
    return detectors


def _describe_class_mismatch(predictions: Predictions, selected_names: Sequence[str]) -> list[str]:
    """Returns a warning if the classes of the labels and of the detector differ in a way that changes the metrics."""
    if selected_names:
        is_detected = filters.create_class_mask(selected_names, predictions.class_names)
        if is_detected.all():
            return []
        return [
            f"{predictions.name}: has no class {selected_names[int(is_detected.argmin())]!r}, so all its detections "
            "count except those that match a label of an unselected class"
        ]
    labels = Labels.concatenate(predictions.dataset.labels)
    label_names = [
        predictions.dataset.class_names[index] for index in sorted(set(labels.classes[~labels.ignore].tolist()))
    ]
    is_detected = filters.create_class_mask(label_names, predictions.class_names)
    other_names = [name for name, detected in zip(label_names, is_detected, strict=True) if not detected]
    if not is_detected.any():
        return []
    return format_warning(
        f"{predictions.name}: label classes that it lacks, counted as vehicles unless --classes omits them", other_names
    )


def _describe_score_cut(summary: Summary) -> list[str]:
    predictions = summary.predictions
    if predictions.cut_at is None or summary.metrics["ap_50_95"] is not None:
        return []
    return [
        f"{predictions.name}: has no score below {predictions.cut_at:.3g}, so a threshold has cut it "
        "and its AP is unknown; precision, recall and F1 hold. For AP, detect again with a minimum score of "
        f"{AP_MIN_SCORE:g} (ossd detect --min_score={AP_MIN_SCORE:g}), or pass --weights"
    ]


def _score_predictions(predictions: Predictions, options: EvaluationOptions) -> Summary:
    """Applies `options.classes` and `options.threshold`, and adds the resulting warnings to those of `predictions`."""
    axis_aligned = bool(options.axis_aligned)
    warnings = [*predictions.warnings, *_describe_class_mismatch(predictions, options.classes)]
    if options.classes:
        predictions = filters.filter_by_classes(
            predictions, options.classes, iou=options.iou, axis_aligned=axis_aligned
        )
    if options.threshold is not None:
        predictions = dataclasses.replace(
            predictions, threshold=max(options.threshold, options.min_score or 0.0, predictions.cut_at or 0.0)
        )
    summary = summarize_predictions(predictions, iou=options.iou, axis_aligned=axis_aligned)
    summary.warnings.extend([*warnings, *_describe_score_cut(summary)])
    return summary


def _score_detector(name: str, detector: Detector, dataset: LabelSet, options: EvaluationOptions) -> Summary:
    threshold = detector.score_threshold if options.threshold is None else options.threshold
    min_score = min(AP_MIN_SCORE, threshold) if options.min_score is None else options.min_score
    predictions = run_detector(name, detector, dataset, min_score=min_score, tta=options.tta)
    summary = _score_predictions(predictions, options)
    summary.metrics.update(engine=detector.engine.name, tta=options.tta, min_score=min_score)

    leaked = leakage.find_leaked_images(detector.weights, dataset.images)
    summary.metrics["leaked_images"] = {split: None if names is None else len(names) for split, names in leaked.items()}
    for split, names in leaked.items():
        summary.warnings.extend(
            format_warning(f"{name}: data leakage inflates its metrics; images from its {split} set", names or [])
        )

    if options.robustness:
        summary.metrics["robustness"] = evaluate_robustness(
            detector,
            dataset,
            min_score=min_score,
            iou=options.iou,
            tta=options.tta,
            axis_aligned=bool(options.axis_aligned),
            classes=options.classes,
        )
    return summary


def evaluate_models(labels: str | Path, options: EvaluationOptions | None = None) -> Evaluation:
    """Scores the models and detection files in `options` against the label file or directory `labels`.

    Show `results["notes"]` to the user. Raises `InputError` for input that cannot be scored.
    """
    path = Path(labels)
    options = options or EvaluationOptions()
    reference = _read_ground_truth(path, options)
    split = options.split or ("test" if options.dataset else None)
    axis_aligned = is_axis_aligned(reference) if options.axis_aligned is None else options.axis_aligned
    options = dataclasses.replace(options, split=split, axis_aligned=axis_aligned)
    dataset = filters.filter_by_split(path, reference, split) if split else reference

    # All input is read before a model runs, so that a bad file is reported at once.
    detectors = _load_detectors(dataset, options)
    file_predictions = [
        read_predictions(Path(name), dataset, reference=reference, min_score=options.min_score or 0.0)
        for name in dict.fromkeys(options.detections)
    ]
    summaries = [_score_detector(name, detector, dataset, options) for name, detector in detectors.items()]
    summaries += [_score_predictions(predictions, options) for predictions in file_predictions]

    choices = {"dataset": options.dataset and options.dataset.name, "split": split}
    results = {
        "format_version": FORMAT_VERSION,
        "labels": ", ".join([str(labels), *(f"{name} {value}" for name, value in choices.items() if value)]),
        "classes": list(options.classes or dataset.class_names),
        "images": len(dataset.images),
        "vehicles": summaries[0].metrics["vehicles"],
        "iou": options.iou,
        "axis_aligned": axis_aligned,
        "notes": [*dataset.notes, *(note for summary in summaries for note in summary.warnings)],
        "models": [summary.metrics for summary in summaries],
    }
    return Evaluation(results, summaries)
