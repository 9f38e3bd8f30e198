"""Padded training batches from a vehicle builder, for a model of one's own."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ossd_datasets.base import VehicleBuilder
from ossd_datasets.loaders import CropLoader, get_class_names, impute_gsd
from ossd_datasets.splits import read_source_records
from ossd_jax.errors import InputError
from ossd_jax.training.augment import AugmentConfig
from ossd_jax.training.weak_labels import WeakLabels


def load_batches(
    builder: VehicleBuilder,
    split: str = "train",
    *,
    batch_size: int,
    gsd: float | None = 0.2,
    augment: AugmentConfig | None = None,
    seed: int = 0,
    start_step: int = 0,
) -> Iterator[dict[str, np.ndarray]]:
    """Returns an infinite stream of batches of augmented crops, with labels padded to `augment.max_labels`.

    Unlabelled images are skipped, since they are not background.

    Args:
        builder: A prepared vehicle dataset.
        split: The name of one of its splits.
        batch_size: The number of crops in a batch.
        gsd: The metres per pixel of the crops. None resizes each whole image to the crop size.
        augment: The crop size, the label count and the augmentation. None selects the defaults.
        seed: The seed of sampling and augmentation. A batch depends only on it and on the step.
        start_step: The index of the first batch, for resuming a run.

    Returns:
        Dicts of `image` and the fields of `Targets`.
    """
    if not builder.is_prepared():
        raise InputError(f"{builder.name} is not prepared; call builder.download_and_prepare() first")
    records = []
    for record, stated_split, _ in read_source_records(builder, range(len(get_class_names(builder)))):
        if stated_split == split and record.label_kind != "unlabelled":
            records.append(record)
    if not records:
        split_names = ", ".join(builder.info.splits)
        raise InputError(f"{builder.name} has no labelled image in split={split!r}; its splits are {split_names}")
    records = [
        dataclasses.replace(record, labels=WeakLabels.from_axis_aligned(record.labels))
        if record.label_kind == "axis_aligned"
        else record
        for record in impute_gsd(records)
    ]
    loader = CropLoader(records, gsd=gsd, augment=augment or AugmentConfig(), batch_size=batch_size, seed=seed)
    return iter(loader.iterate_batches(start_step))
