"""The sources that `config.data` names: parsed, checked and prepared."""

import contextlib
import io
import logging
import math
import os
from pathlib import Path

import tensorflow_datasets as tfds
from ml_collections import ConfigDict

from ossd_datasets import LabelledFolder
from ossd_datasets.base import VehicleBuilder
from ossd_datasets.registry import create_builder
from ossd_jax.errors import InputError
from ossd_jax.evaluation.inspection import inspect_labels
from ossd_jax.formats.labels.common.label_set_builder import format_warning

_LOGGER = logging.getLogger(__name__)


def _is_layer_name(geopackage: Path, text: str) -> bool:
    """Returns whether `text`, which follows `geopackage` and a colon, is one of its layers and not the next path."""
    import pyogrio  # OGR is slow to load.

    if not Path(text).expanduser().exists():
        return "/" not in text
    with contextlib.suppress(pyogrio.errors.DataSourceError):
        return text in pyogrio.list_layers(geopackage)[:, 0]
    return False


def parse_data_paths(data: str) -> list[Path]:
    """Returns the paths that `os.pathsep` joins in `data`. `FILE.gpkg:LAYER` is one path."""
    paths: list[Path] = []
    for text in filter(None, data.split(os.pathsep)):
        if os.pathsep == ":" and paths and paths[-1].suffix.lower() == ".gpkg" and _is_layer_name(paths[-1], text):
            paths[-1] = Path(f"{paths[-1]}:{text}")
        else:
            paths.append(Path(text).expanduser())
    return paths


def parse_sampling_weights(config: ConfigDict, source_count: int) -> list[float]:
    """Returns `config.data_weights`, by default 1 for each of the `source_count` sources."""
    weights = tuple(config.get("data_weights") or [1.0] * source_count)
    if len(weights) != source_count:
        raise InputError(f"data_weights must have one number for each of the {source_count} data paths, got {weights}")
    if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights):
        raise InputError(f"data_weights must be positive numbers, got {weights}")
    return [float(weight) for weight in weights]


def _check_labels(path: Path, builder: LabelledFolder) -> None:
    """Runs the checks of `ossd inspect`. Raises `InputError` for a fatal problem, and prints the others."""
    inspection = inspect_labels(builder.label_set)
    if inspection.fatal_problems:
        (line,) = format_warning(*inspection.fatal_problems[0])
        raise InputError(f"{path}: cannot train on these labels: {line}; `ossd inspect` lists all problems")
    for line in [*builder.notes, *(line for problem in inspection.problems for line in format_warning(*problem))]:
        _LOGGER.warning(f"{path}: {line}")


def create_checked_builder(config: ConfigDict, path: Path) -> VehicleBuilder:
    """Returns the builder of `config.dataset` for the source at `path`, once its labels have passed the checks."""
    if not path.exists() and ".gpkg:" not in path.name.lower():
        raise InputError(f"{path}: no such file or directory; set --config.data=PATH to the labelled images")
    if config.dataset != LabelledFolder.name:
        return create_builder(config.dataset, config.data_dir)
    builder = LabelledFolder(path=path, data_dir=config.data_dir)
    _check_labels(path, builder)
    return builder


def prepare_source(builder: VehicleBuilder, path: Path) -> None:
    """Prepares `builder` from the source at `path`, with one line of output instead of that of TFDS."""
    if not builder.is_prepared():
        print(f"Preparing {path} in {builder.data_dir_root}", flush=True)
    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=path))
