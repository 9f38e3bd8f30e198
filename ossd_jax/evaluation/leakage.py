"""Detects data leakage: scoring weights on images that they were trained on."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from ossd_jax.errors import InputError
from ossd_jax.inference.weights import Weights
from ossd_jax.records import ImageEntry

FINGERPRINT_KEYS = {"training": "image_fingerprints", "validation": "validation_image_fingerprints"}
"""For each split, the key of `Weights.training` that lists the fingerprints of its images."""


def compute_image_fingerprint(path: Path) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of the file at `path`, which survive renaming and moving it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def find_leaked_images(weights: Weights, images: Sequence[ImageEntry]) -> dict[str, list[str] | None]:
    """Returns the names of those `images` that `weights` saw in `training`, and those that they saw in `validation`.

    A value is None if the header of `weights` does not record that split's images.
    """
    recorded = {split: weights.training.get(key) for split, key in FINGERPRINT_KEYS.items()}
    leaked: dict[str, list[str] | None] = dict.fromkeys(recorded)
    fingerprints = [compute_image_fingerprint(entry.path) for entry in images] if any(recorded.values()) else []
    for split, split_fingerprints in recorded.items():
        if split_fingerprints is not None:
            seen = set(split_fingerprints)
            leaked[split] = [images[index].name for index, value in enumerate(fingerprints) if value in seen]
    return leaked


def _parse_fold(dataset: str) -> str | None:
    match = re.match(r"vedai/\d+_(fold\d+)", dataset)
    return match[1] if match else None


def check_data_leakage(name: str, weights: Weights, images: Sequence[ImageEntry], test_split_of: str = "") -> None:
    """Raises `InputError` if `weights` were trained on a VEDAI fold and `images` are VEDAI's, outside its test split.

    Each of the ten folds trains on the test images of the other nine, at either size. `name` is for the message.
    `test_split_of` is the full name of the dataset whose test split `images` are, if they are one.
    """
    if not any(re.fullmatch(r"\d{8}", entry.scene) and entry.path.stem.startswith(entry.scene) for entry in images):
        return
    for dataset in weights.training.get("datasets", ()):
        fold = _parse_fold(dataset)
        if fold and fold != _parse_fold(test_split_of):
            config = "/".join(dataset.split("/")[:2])
            raise InputError(
                f"{name}: trained on VEDAI {fold}, so it has seen the images outside that fold's test split; "
                f"score it with --dataset={config} --split=test"
            )
