"""The train/validation split of prepared datasets. `ossd_jax.formats.splits` holds the grouping rules."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import shapely

from ossd_datasets.base import ExampleOrigin, VehicleBuilder
from ossd_datasets.loaders import read_records
from ossd_jax.evaluation.leakage import compute_image_fingerprint
from ossd_jax.formats.splits import SplitItem, split_items
from ossd_jax.training.examples import ExampleRef


class SourceRecord(NamedTuple):
    """A record, and what the split needs to know of it."""

    record: ExampleRef
    stated_split: str
    footprint: shapely.Polygon | None


class RecordSplit(NamedTuple):
    """The records of one source. Those that must not be used are in neither list."""

    training: list[ExampleRef]
    validation: list[ExampleRef]


def read_source_records(builder: VehicleBuilder, class_indices: Sequence[int]) -> list[SourceRecord]:
    """Returns the records of every split of `builder`. `class_indices` maps its classes to those of the model."""
    origins = builder.get_example_origins()
    paths = {origin.path for origin in origins.values() if origin.path}
    fingerprints = {path: compute_image_fingerprint(path) for path in paths}
    source_records = []
    for split in builder.info.splits:
        for record in read_records(builder, split, class_indices):
            origin = origins.get(record.image_id) or origins.get(record.image_id.partition("#")[0], ExampleOrigin())
            fingerprint = fingerprints[origin.path] if origin.path else ""
            record = dataclasses.replace(record, label_kind=origin.label_kind, image_fingerprint=fingerprint)
            source_records.append(SourceRecord(record, split, origin.footprint))
    return source_records


def _create_split_item(source_record: SourceRecord, source_index: int) -> SplitItem:
    record = source_record.record
    chip_name = record.image_id.partition("#")[2]
    return SplitItem(
        record.image_id,
        scene=record.scene,
        footprint=source_record.footprint,
        content_id=(record.image_fingerprint, chip_name) if record.image_fingerprint else None,
        source=source_index,
        stated_split=source_record.stated_split,
        is_labelled=record.label_kind != "unlabelled",
    )


def split_sources(
    sources: Sequence[Sequence[SourceRecord]], *, validation_fraction: float
) -> tuple[list[RecordSplit], str]:
    """Returns each of `sources` divided by one split over all of them, and a description of that split."""
    items = [
        _create_split_item(source_record, index) for index, source in enumerate(sources) for source_record in source
    ]
    split = split_items(items, validation_fraction=validation_fraction)
    record_splits = []
    for source, end in zip(sources, itertools.accumulate(map(len, sources)), strict=True):
        records = [source_record.record for source_record in source]
        rows = slice(end - len(source), end)
        training = list(itertools.compress(records, split.is_training[rows]))
        validation = list(itertools.compress(records, split.is_validation[rows]))
        record_splits.append(RecordSplit(training, validation))
    return record_splits, split.description


def split_source_separately(source: Sequence[SourceRecord], *, validation_fraction: float) -> RecordSplit:
    """Returns the split of `source` by scene name or image name alone, which older workdirs were started with.

    Such a run must keep it, or it would validate on images that it has trained on.
    """
    records = [source_record.record for source_record in source if source_record.stated_split == "train"]
    if stated_validation := [
        source_record.record for source_record in source if source_record.stated_split == "validation"
    ]:
        return RecordSplit(records, stated_validation)
    has_scenes = len({record.scene for record in records} - {""}) > 1
    groups: dict[str, list[ExampleRef]] = {}
    for record in records:
        groups.setdefault(record.scene if has_scenes else record.image_id, []).append(record)
    validation: set[ExampleRef] = set()
    for name in sorted(groups.keys() - {""}, key=lambda name: hashlib.sha256(name.encode()).digest())[:-1]:
        if len(validation) >= validation_fraction * len(records):
            break
        validation.update(groups[name])
    training = [record for record in records if record not in validation]
    return RecordSplit(training, [record for record in records if record in validation])
