"""Conversion of labels from one format to another."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ossd_jax.formats.labels.registry import (
    describe_losses,
    list_label_files,
    read_labels,
    resolve_output_format,
    write_labels,
)
from ossd_jax.formats.overwrite import OutputPolicy, read_output_metadata
from ossd_jax.records import LabelSet


class ConversionResult(NamedTuple):
    """The converted labels, the name of the output format, and the warnings of the reader and the writer."""

    dataset: LabelSet
    format: str
    warnings: list[str]


def _mark_fronts_known(dataset: LabelSet) -> LabelSet:
    labels = [dataclasses.replace(labels, front_known=np.ones(len(labels), bool)) for labels in dataset.labels]
    return dataclasses.replace(dataset, labels=labels)


def _find_earlier_output(source: Path, output: Path, metadata: Mapping[str, str]) -> Path | None:
    """Returns `output` as a path under the directory `source`, if it is there and was written with `metadata`."""
    if source.resolve() not in output.resolve().parents or read_output_metadata(output) != metadata:
        return None
    return source / output.resolve().relative_to(source.resolve())


def convert_labels(
    source: Path,
    output: Path,
    *,
    input_format: str | None = None,
    output_format: str | None = None,
    images: Path | None = None,
    trust_fronts: bool = False,
    overwrite: bool = False,
) -> ConversionResult:
    """Reads the labels at `source` and writes them to `output`.

    Args:
        source: A label file or directory.
        output: The file or directory to write.
        input_format: One of `registry.READABLE_FORMATS`. None detects it.
        output_format: One of `registry.WRITABLE_FORMATS`. None selects it by the extension of `output`.
        images: The directory of the images, if they are not in a default location.
        trust_fronts: Whether to mark the front of every box as known.
        overwrite: Whether to replace files other than the unmodified output of a conversion of `source`.
    """
    output_format = resolve_output_format(output, output_format)
    metadata = {"source": os.path.relpath(source.resolve(), output.resolve().parent)}
    earlier_output = _find_earlier_output(source, output, metadata)
    dataset = read_labels(source, format=input_format, images=images, exclude=earlier_output)
    if trust_fronts:
        dataset = _mark_fronts_known(dataset)
    label_paths = list_label_files(source, format=input_format, exclude=earlier_output)
    input_paths = [*label_paths, *(entry.path for entry in dataset.images)]
    # Converted labels are the user's work, so only a conversion of the same source replaces a file of them.
    policy = OutputPolicy(f"convert {metadata['source']}", inputs=input_paths, overwrite=overwrite)
    write_labels(dataset, output, format=output_format, policy=policy, metadata=metadata)
    losses = describe_losses(dataset, output_format, output=output)
    return ConversionResult(dataset, output_format, [*dataset.notes, *losses])
