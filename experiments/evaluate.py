"""Usage: ossd evaluate --labels=PATH [--weights=NAME_OR_PATH]... [--detections=FILE]... [--report=DIR]

Scores models, or files of their detections, against labels. Repeat --weights or --detections to compare several.
With neither, it scores the default model. docs/evaluation.md defines the metrics.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from experiments.common import command, model_flags
from ossd_jax.errors import InputError
from ossd_jax.evaluation.pipeline import REPORT_FILES, DatasetReader, EvaluationOptions, evaluate_models
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.reports.evaluation_tables import format_results


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("labels", None, "A label file or directory, in any format that ossd convert reads.", values)
    flags.DEFINE_multi_string("weights", [], "A pretrained model, a weights file or a training workdir.", values)
    flags.DEFINE_multi_string("detections", [], "A detection CSV, DOTA Task 1 results or predictions.json.", values)
    flags.DEFINE_string("report", None, "A directory for report.json and report.html.", values)
    flags.DEFINE_bool("json", False, "Print the metrics as JSON in place of tables.", values)
    flags.DEFINE_string(
        "dataset", None, "Read --labels as a download of dlr_munich[/CONFIG] or vedai[/CONFIG].", values
    )
    flags.DEFINE_string("split", None, "Score only this split. With --dataset it is test unless given.", values)
    flags.DEFINE_list("classes", [], "Score only labels and detections of these classes, as DOTA does.", values)
    flags.DEFINE_float("iou", 0.5, "The minimum IoU of a true positive.", flag_values=values)
    flags.DEFINE_float(
        "min_score", None, "Leave out lower scores. Default: 0.05 for weights, 0 for a file.", 0, 1, values
    )
    flags.DEFINE_float("threshold", None, "The score at which to count. Default: a model's own.", 0, 1, values)
    flags.DEFINE_bool("axis_aligned", None, "Whether the labels are axis-aligned boxes. Default: recognized.", values)
    model_flags.define_model_flags(values, gsd_help="Metres per pixel of every image, in place of what the labels say.")
    flags.DEFINE_bool(
        "robustness", False, "Also score under rotation, GSD error, darkness and blur: 32 passes.", values
    )
    command.define_overwrite_flag(values)
    return values


def _create_dataset_reader(name: str) -> DatasetReader:
    from ossd_datasets.manual_download import ManualDownloadBuilder
    from ossd_datasets.registry import create_builder

    builder = create_builder(name)
    if not isinstance(builder, ManualDownloadBuilder):
        raise InputError(f"--dataset must be dlr_munich or vedai, got {name!r}")
    return DatasetReader(name, builder.info.full_name, builder.labelled_images)


def main(argv: Sequence[str]) -> int:
    """Runs `ossd evaluate` with the arguments `argv`, and returns the exit status."""
    values = _define_flags()
    arguments = command.parse_flags(values, argv, __doc__)
    if arguments or not values.labels:
        prefix = f"unexpected argument {arguments[0]!r}; " if arguments else ""
        raise InputError(f"{prefix}--labels=PATH is required")
    model_flags.validate_model_flags(values)
    if values.report and Path(values.report).is_file():
        raise InputError(f"{values.report}: is a file; --report takes a directory")
    options = EvaluationOptions(
        weights=values.weights,
        detections=values.detections,
        dataset=_create_dataset_reader(values.dataset) if values.dataset else None,
        split=values.split,
        classes=values.classes,
        iou=values.iou,
        min_score=values.min_score,
        threshold=values.threshold,
        axis_aligned=values.axis_aligned,
        gsd=values.gsd,
        engine=values.engine,
        tta=values.tta,
        robustness=values.robustness,
    )
    input_paths = map(Path, [values.labels, *values.detections, *values.weights])
    policy = OutputPolicy("evaluate", inputs=input_paths, overwrite=values.overwrite)
    report_paths = [Path(values.report, name) for name in REPORT_FILES] if values.report else []
    policy.check(report_paths)

    results, summaries = evaluate_models(values.labels, options)

    print(json.dumps(results, indent=1) if values.json else format_results(results))
    for warning in results["notes"]:
        command.print_error(warning)
    if values.report:
        from ossd_jax.reports.evaluation_report import write_report

        with policy.protect(report_paths):
            write_report(Path(values.report), results, summaries)
    return 0


if __name__ == "__main__":
    command.run_main(main)
