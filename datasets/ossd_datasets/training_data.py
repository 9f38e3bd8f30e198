"""The images that a training config names, split into training and validation records."""

import dataclasses
import json
import logging
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from ossd_datasets import SyntheticScenes
from ossd_datasets.base import VehicleBuilder
from ossd_datasets.loaders import get_class_names, impute_gsd
from ossd_datasets.sources import create_checked_builder, parse_data_paths, parse_sampling_weights, prepare_source
from ossd_datasets.splits import RecordSplit, SourceRecord, read_source_records, split_source_separately, split_sources
from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import index_class_names, normalize_class_name
from ossd_jax.training.training_data import TrainingData

_LOGGER = logging.getLogger(__name__)


def _choose_class_names(config: ConfigDict, builders: Sequence[VehicleBuilder]) -> tuple[str, ...]:
    """Returns `config.model.class_names`, or else the classes of all `builders`, with spellings of one name merged."""
    _, source_names = index_class_names([name for builder in builders for name in get_class_names(builder)])
    class_names = tuple(config.model.class_names or source_names)
    if not class_names:
        raise InputError(f"{config.data}: no labels in it")
    keys = set(map(normalize_class_name, class_names))
    unknown_names = [name for name in source_names if normalize_class_name(name) not in keys]
    if len(class_names) > 1 and unknown_names:
        raise InputError(
            f"{config.data}: has the class {unknown_names[0]!r}, but model.class_names is {class_names}; "
            'pass --config.model.class_names="()" to take the classes from the data'
        )
    return class_names


def _read_source(builder: VehicleBuilder, class_names: Sequence[str], sampling_weight: float) -> list[SourceRecord]:
    """A model with one class takes every class of `builder` as that one."""
    indices = {normalize_class_name(name): index for index, name in enumerate(class_names)}
    class_indices = [indices.get(normalize_class_name(name), 0) for name in get_class_names(builder)]
    return [
        source_record._replace(record=dataclasses.replace(source_record.record, sampling_weight=sampling_weight))
        for source_record in read_source_records(builder, class_indices)
    ]


def _join_sources(record_splits: Sequence[RecordSplit]) -> RecordSplit:
    """Concatenates `record_splits`, imputing each unknown gsd from the labels of its own source."""
    joined = RecordSplit([], [])
    for training, validation in record_splits:
        records = impute_gsd([*training, *validation])
        joined.training.extend(records[: len(training)])
        joined.validation.extend(record for record in records[len(training) :] if record.label_kind != "unlabelled")
    return joined


def _impute_unlabelled_gsd(record_splits: Sequence[RecordSplit], paths: Sequence[Path]) -> list[RecordSplit]:
    """Gives a source with no labels and no gsd at all the median gsd of the labelled images."""
    labelled_gsds = [record.gsd for record in _join_sources(record_splits).training if len(record.labels)]
    results = []
    for path, (training, validation) in zip(paths, record_splits, strict=True):
        if (
            labelled_gsds
            and training
            and all(record.label_kind == "unlabelled" and math.isnan(record.gsd) for record in training)
        ):
            gsd = statistics.median(labelled_gsds)
            _LOGGER.warning(f"{path}: gsd is not set; assuming gsd={gsd:.3g} m/pixel, as in the labelled images")
            training = [dataclasses.replace(record, gsd=gsd) for record in training]
        results.append(RecordSplit(training, validation))
    return results


def _read_stored_fingerprint(workdir: Path | None) -> str | None:
    """Returns the `TrainingData.compute_fingerprint` of the run in `workdir`, if it has a checkpoint to resume from."""
    if workdir is None or not any(workdir.glob("checkpoints/*[0-9]")):
        return None
    try:
        return str(json.loads((workdir / "config.json").read_bytes())["labels"])
    except (OSError, ValueError, KeyError):
        return None


def _restore_separate_splits(
    data: TrainingData, sources: Sequence[Sequence[SourceRecord]], *, validation_fraction: float
) -> TrainingData:
    """Returns `data` with the split, and the imputed gsd, of a run that split each source separately."""
    record_splits = [split_source_separately(source, validation_fraction=validation_fraction) for source in sources]
    training = []
    validation = []
    for source_training, source_validation in record_splits:
        records = [*source_training, *source_validation]
        imputed = impute_gsd([dataclasses.replace(record, label_kind="rotated") for record in records])
        records = [
            dataclasses.replace(record, gsd=imputed_record.gsd)
            for record, imputed_record in zip(records, imputed, strict=True)
        ]
        training += records[: len(source_training)]
        validation += [record for record in records[len(source_training) :] if record.label_kind != "unlabelled"]
    description = f"Validation split: the {len(validation):,} images that this workdir was started with."
    return data._replace(training=training, validation=validation, split_description=description)


def load_training_data(config: ConfigDict, *, workdir: Path | None = None) -> TrainingData:
    """Checks, prepares and splits the sources of `config`. A run that resumes from `workdir` keeps its split.

    Raises:
        InputError: If a source cannot be read, or has a problem that would ruin the model.
    """
    paths = parse_data_paths(config.data)
    if not paths and config.dataset != SyntheticScenes.name:
        raise InputError("--config.data=PATH is required: the labelled images to train on")
    paths = paths or [Path()]
    sampling_weights = parse_sampling_weights(config, len(paths))
    if not 0 <= config.tuning_share < 1:
        raise InputError(f"tuning_share must be at least 0 and below 1, got {config.tuning_share:g}")
    builders = [create_checked_builder(config, path) for path in paths]
    class_names = _choose_class_names(config, builders)
    sources = []
    for path, builder, sampling_weight in zip(paths, builders, sampling_weights, strict=True):
        prepare_source(builder, path)
        sources.append(_read_source(builder, class_names, sampling_weight))
    record_splits, description = split_sources(sources, validation_fraction=config.tuning_share)
    training, validation = _join_sources(_impute_unlabelled_gsd(record_splits, paths))
    data = TrainingData(
        training,
        validation,
        class_names,
        datasets=[builder.info.full_name for builder in builders],
        licenses=list(dict.fromkeys(filter(None, (builder.info.redistribution_info.license for builder in builders)))),
        split_description=description,
    )
    stored_fingerprint = _read_stored_fingerprint(workdir)
    if stored_fingerprint not in (None, data.compute_fingerprint()):
        restored = _restore_separate_splits(data, sources, validation_fraction=config.tuning_share)
        data = restored if restored.compute_fingerprint() == stored_fingerprint else data
    if all(record.labels.ignore.all() for record in data.training):
        raise InputError(f"{config.data}: no labels to learn from in its training split")
    return data
