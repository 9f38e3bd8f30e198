"""A file that holds one model's detections on the training images, so that a resumed run does not repeat the pass."""

import contextlib
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ossd_jax.files import write_atomically
from ossd_jax.records import Detections

FORMAT_VERSION = 1


def save_detections(path: Path, detections: Sequence[Detections], *, key: str) -> None:
    """Writes the `detections` of each image to the .npz file `path`. `key` identifies the model and the images."""
    counts = np.array([len(image_detections) for image_detections in detections], int)
    columns = vars(Detections.concatenate(detections))
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, format_version=FORMAT_VERSION, key=key, counts=counts, **columns)


def load_detections(path: Path, *, key: str) -> list[Detections] | None:
    """Returns what `save_detections` wrote, or None if `path` is missing, corrupt, or has another version or `key`."""
    # The CRC of each zip member detects corrupt arrays; corrupt headers raise the other errors.
    errors = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)
    with contextlib.suppress(*errors), path.open("rb") as file, np.load(file) as arrays:
        if arrays["format_version"] != FORMAT_VERSION or arrays["key"] != key or arrays.zip.testzip():
            return None
        joined = Detections(**{name: arrays[name] for name in vars(Detections.empty())})
        counts = arrays["counts"]
        return [joined[stop - count : stop] for stop, count in zip(counts.cumsum(), counts, strict=True)]
    return None
