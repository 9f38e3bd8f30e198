"""Pairing of the image ids in a detector's result file, which are file names or stems, with images."""

from collections.abc import Sequence
from pathlib import Path

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import IMAGE_SUFFIXES
from ossd_jax.formats.labels.common.directory_writer import create_unique_stems
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.records import ImageEntry


def _normalize_image_id(image_id: str) -> str:
    """Task 1 files have hyphens for spaces, and Ultralytics stores a stem of digits as an integer."""
    key = "-".join(image_id.casefold().split())
    return key.lstrip("0") if key.isdecimal() else key


def _index_images(images: Sequence[ImageEntry]) -> dict[str, dict[Path, ImageEntry]]:
    index: dict[str, dict[Path, ImageEntry]] = {}
    for entry, written_stem in zip(images, create_unique_stems(images), strict=True):
        for name in (entry.path.stem, entry.path.name, written_stem, written_stem + entry.path.suffix):
            index.setdefault(_normalize_image_id(name), {})[entry.path] = entry
    return index


def find_result_images(source: LabelSource, image_ids: Sequence[str], *, default_suffix: str) -> list[ImageEntry]:
    """Returns the image of each of `image_ids`: from `source.reference`, or else from the files near `source`.

    An id that has no image gets a new entry, with `default_suffix` if it has no extension.
    """
    file = source.files[0]
    index = _index_images(source.reference.images) if source.reference else {}
    entries = []
    for image_id in image_ids:
        candidates = list(index.get(_normalize_image_id(image_id), {}).values())
        if len(candidates) > 1:
            candidates = [entry for entry in candidates if image_id in (entry.path.stem, entry.path.name)] or candidates
        if len(candidates) > 1:
            raise InputError(f"{file}: image {image_id!r} could be {candidates[0].name} or {candidates[1].name}")
        has_suffix = Path(image_id).suffix.lower() in IMAGE_SUFFIXES
        file_name = image_id if has_suffix else image_id + default_suffix
        entries.append(candidates[0] if candidates else source.find_entry(file, image_id, file_name))
    return entries
