"""Synthetic streets and car parks as a TFDS dataset."""

from collections.abc import Iterator
from typing import Any

import tensorflow_datasets as tfds

from ossd_datasets.base import VehicleBuilder, convert_labels_to_objects, create_vehicle_features, encode_png
from ossd_jax.errors import InputError
from ossd_jax.scenes import CLASS_NAMES, draw_scene

_SPLITS = ("train", "test")


class SyntheticScenes(VehicleBuilder):
    """`tfds.builder("synthetic_scenes")`: `scenes` images in `train`, and a tenth as many others in `test`."""

    # Prepared copies are found by this, so increment it whenever `ossd_jax.scenes` draws differently.
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, scenes: int = 500, size: int = 512, gsd: float = 0.2, seed: int = 0, **kwargs: Any) -> None:
        if scenes < 1:
            raise InputError(f"scenes must be at least 1, got {scenes}")
        if seed < 0:
            raise InputError(f"seed must be at least 0, got {seed}")
        self._scenes = scenes
        self._size = size
        self._gsd = gsd
        self._seed = seed
        name = f"{scenes}_of_{size}px_at_{gsd}m_seed_{seed}"
        super().__init__(**{**kwargs, "config": tfds.core.BuilderConfig(name=name)})
        self._original_state.update(scenes=scenes, size=size, gsd=gsd, seed=seed)  # What TFDS pickles.

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Synthetic aerial scenes with exact rotated vehicle boxes. None of it is a photograph.",
            features=create_vehicle_features(CLASS_NAMES),
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        counts = (self._scenes, max(self._scenes // 10, 1))
        return {split: self._generate_examples(split, count) for split, count in zip(_SPLITS, counts, strict=True)}

    def _generate_examples(self, split: str, count: int) -> Iterator[tuple[str, dict[str, Any]]]:
        for index in range(count):
            # The 1 keeps these apart from the scenes of integer seeds, which NumPy pads with zeros.
            seed = (self._seed, _SPLITS.index(split), index, 1)
            image, labels = draw_scene(seed, size=(self._size, self._size), gsd=self._gsd)
            name = f"drawn_{split}_{index:06}"
            example = {"image": encode_png(image), "image_id": name, "scene": name, "gsd": self._gsd}
            yield name, {**example, "objects": convert_labels_to_objects(labels)}
