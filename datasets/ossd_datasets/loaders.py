"""Reads prepared datasets into batches, with Grain."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import grain
import numpy as np
import tensorflow_datasets as tfds

from ossd_datasets.base import convert_objects_to_labels
from ossd_jax.inference.gsd_estimation import CAR_WIDTH
from ossd_jax.training.augment import AugmentConfig, sample_training_crop
from ossd_jax.training.examples import (
    ExampleCache,
    ExampleRef,
    sample_records,
)

# Crops are extracted with bilinear sampling, which would alias if its source were much finer than the crop.
_MIN_SOURCE_GSD_RATIO = 0.8
_DEFAULT_GSD = 0.2
_CAR_ASPECT_RATIO = 2.4


def get_class_names(builder: tfds.core.DatasetBuilder) -> list[str]:
    """Returns the class names of the dataset of `builder`."""
    return list(builder.info.features["objects"]["label"].names)


def read_records(builder: tfds.core.DatasetBuilder, split: str, class_indices: Sequence[int]) -> list[ExampleRef]:
    """Returns the examples of `split` of the prepared `builder`, sorted by `image_id`.

    `class_indices` maps each class of `builder` to the model's class index.
    """
    source = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    records = []
    for index, row in enumerate(source):
        labels = convert_objects_to_labels(row["objects"])
        labels = dataclasses.replace(labels, classes=np.array(class_indices, int)[labels.classes])
        records.append(ExampleRef(source, index, row["image_id"].decode(), row["scene"].decode(), row["gsd"], labels))
    return sorted(records, key=lambda record: record.image_id)


def _estimate_vehicle_width(record: ExampleRef) -> float:
    """Returns the median width in pixels of the vehicles of `record`."""
    short_sides, long_sides = np.sort(record.labels.boxes[~record.labels.ignore, 2:4], axis=1).T
    if record.label_kind != "axis_aligned":
        return float(np.median(short_sides))
    # The extent of a car at an angle a is (length cos a + width sin a) by (length sin a + width cos a).
    ratios = short_sides / long_sides
    angles = np.arctan2(np.maximum(_CAR_ASPECT_RATIO * ratios - 1, 0), _CAR_ASPECT_RATIO - ratios)
    return float(np.median(short_sides / (_CAR_ASPECT_RATIO * np.sin(angles) + np.cos(angles))))


def impute_gsd(records: Sequence[ExampleRef]) -> list[ExampleRef]:
    """Returns `records` with each unknown gsd set to that at which the labels of the image are as wide as cars.

    Width is a better estimator than length, since a bus is three times as long as a car but hardly wider.
    """
    estimates = {}
    for record in records:
        if math.isnan(record.gsd) and not record.labels.ignore.all():
            estimates[record] = CAR_WIDTH / _estimate_vehicle_width(record)
    known_gsds = [record.gsd for record in records if not math.isnan(record.gsd)]
    fallback_gsd = statistics.median(list(estimates.values()) or known_gsds or [_DEFAULT_GSD])
    return [
        dataclasses.replace(record, gsd=estimates.get(record, fallback_gsd)) if math.isnan(record.gsd) else record
        for record in records
    ]


class CropLoader:
    """An infinite stream of batches of training crops, which depend only on the seed and the step.

    Args:
        records: The examples to sample from.
        gsd: The metres per pixel of the crops, or None to keep that of each image.
        augment: The crop size and augmentation.
        batch_size: The number of crops in a batch, over all processes.
        seed: The seed of sampling and augmentation.
    """

    def __init__(
        self, records: Sequence[ExampleRef], *, gsd: float | None, augment: AugmentConfig, batch_size: int, seed: int
    ) -> None:
        self._batch_size = batch_size
        load_example = ExampleCache(gsd and _MIN_SOURCE_GSD_RATIO * gsd)
        sample_crop = functools.partial(sample_training_crop, gsd=gsd, config=augment)
        self._crops = sample_records(records, seed=seed).map(load_example).random_map(sample_crop)

    def iterate_batches(
        self, step: int, *, process_index: int = 0, process_count: int = 1, thread_count: int = 1
    ) -> Iterable[Any]:
        """Returns the shard of each batch from `step` on for `process_index`, read by `thread_count` threads."""
        shard = self._crops[step * self._batch_size + process_index :: process_count]
        batches = shard.batch(self._batch_size // process_count, drop_remainder=True)
        return batches.to_iter_dataset(
            grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=2 * thread_count + 2)
        )
