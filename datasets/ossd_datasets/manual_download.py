"""The base class of manually downloaded datasets, which locates the files and accepts a partial download."""

import abc
import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import UInt8

from ossd_datasets.base import PIXEL_REVISION, ExampleOrigin, VehicleBuilder, convert_labels_to_objects, encode_png
from ossd_jax.errors import InputError
from ossd_jax.records import ImageEntry, Labels, LabelSet

SPLITS = ("train", "test")


def merge_classes(labels: Labels, classes: Sequence[int]) -> Labels:
    """Returns those of `labels` that are in `classes`, as class 0. The others become background."""
    kept = labels[np.isin(labels.classes, classes)]
    return dataclasses.replace(kept, classes=np.zeros_like(kept.classes))


def create_example(entry: ImageEntry, image: UInt8[np.ndarray, "height width 3"], labels: Labels) -> dict[str, Any]:
    """Returns the TFDS example for `image` and its `labels`, with the metadata of `entry`."""
    return {
        "image": encode_png(image),
        "image_id": entry.name,
        "gsd": entry.gsd,
        "scene": entry.scene,
        "objects": convert_labels_to_objects(labels),
    }


def _compute_fingerprint(dataset: LabelSet) -> str:
    digest = hashlib.sha256(repr(PIXEL_REVISION).encode())
    for entry, labels in zip(dataset.images, dataset.labels, strict=True):
        status = entry.path.stat()
        digest.update(repr((entry.name, entry.split, status.st_size, status.st_mtime_ns, len(labels))).encode())
        for column in vars(labels).values():
            digest.update(column.tobytes())
    return digest.hexdigest()[:16]


class ManualDownloadBuilder(VehicleBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Builds from whatever part of the download is under the manual directory, and again when that changes.

    `info.metadata["notes"]` lists what was missing.
    """

    _dataset: LabelSet

    @abc.abstractmethod
    def labelled_images(self, folder: Path) -> LabelSet:
        """Returns the images under `folder`, each with its split, unprepared. `notes` count the missing ones."""

    def _create_missing_error(self, directory: Path, reason: str) -> InputError:
        return InputError(f"{directory}: {reason}. {' '.join(self.MANUAL_DOWNLOAD_INSTRUCTIONS.split())}")

    def _describe_missing_images(self, present: Sequence[ImageEntry], expected: dict[str, str]) -> list[str]:
        """Returns a warning for each split that lacks images. `expected` maps every scene to its split."""
        present_scenes = {entry.scene for entry in present}
        notes = []
        for split in SPLITS:
            split_scenes = sorted(scene for scene in expected if expected[scene] == split)
            missing = [scene for scene in split_scenes if scene not in present_scenes]
            if missing:
                suffix = "; that split is left out" if missing == split_scenes else ""
                notes.append(
                    f"{self.name}: {len(missing):,} of the {len(split_scenes):,} {split} images, or their labels, "
                    f"are missing (first: {missing[0]}){suffix}"
                )
        return notes

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        """Prepares the dataset as TFDS does, unless an intact copy of the same download exists."""
        config = download_config or tfds.download.DownloadConfig()
        manual_directory = Path(
            config.manual_dir or Path(kwargs.get("download_dir") or self.data_dir_root / "downloads") / "manual"
        )
        is_reusable = not config.download_mode.overwrite_dataset and self.is_intact()
        try:
            self._dataset = self.labelled_images(manual_directory)
        except InputError:
            # The download may have been deleted once it was prepared. An explicit `manual_dir` must be valid.
            if config.manual_dir or not is_reusable:
                raise
        else:
            source = {"source": _compute_fingerprint(self._dataset), "notes": list(self._dataset.notes)}
            if dict(self.info.metadata) != source:
                if is_reusable:
                    config = config.replace(download_mode=tfds.GenerateMode.REUSE_CACHE_IF_EXISTS)
                is_reusable = False
                self.info.metadata.update(source)
        for note in self.notes:
            logging.getLogger(__name__).warning(note)
        if not is_reusable:
            super().download_and_prepare(download_config=config, **kwargs)

    def get_example_origins(self) -> dict[str, ExampleOrigin]:
        """Returns the file of each image, once `download_and_prepare` has found the download."""
        images = self._dataset.images if hasattr(self, "_dataset") else ()
        return {entry.name: ExampleOrigin(entry.path) for entry in images}

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings about missing images, as stored with the prepared dataset."""
        return tuple(self.info.metadata.get("notes", ()))

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        pairs = list(zip(self._dataset.images, self._dataset.labels, strict=True))
        members = {split: [pair for pair in pairs if pair[0].split == split] for split in SPLITS}
        return {split: self._generate_examples(examples) for split, examples in members.items() if examples}
