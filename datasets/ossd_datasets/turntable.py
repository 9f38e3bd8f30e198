"""Rendered views of objects at known rotations (Konen, section III-D)."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import Float

from ossd_datasets.base import VehicleBuilder, encode_png
from ossd_jax.errors import InputError
from ossd_jax.rotation_study.rotations import Quaternion, create_z_rotation

MOTIONS = ("z", "so3")


def _find_meshes(path: Path, count: int | None) -> list[Path]:
    """Returns the first `count` of obj_*.ply in the directory `path`, or in `models` of a BOP dataset there."""
    meshes = sorted(path.glob("obj_*.ply")) or sorted(path.glob("models/obj_*.ply"))
    if not meshes:
        raise InputError(f"{path}: no meshes named like obj_000001.ply found")
    if count is not None and not 1 <= count <= len(meshes):
        raise InputError(f"{path}: objects must be from 1 to its {len(meshes)} meshes, got {count}")
    return meshes[:count]


class Turntable(VehicleBuilder):
    """`tfds.builder("turntable", path=MESHES)`: `views` of each object in `train`, and `test_views` in `is_test`.

    With `motion="z"` the object rotates in equal steps, and test views lie half way between two of them. With "so3"
    every view has an independent, uniformly random rotation. `objects` limits the number of meshes.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(
        self,
        *,
        path: str | Path,
        motion: str = "z",
        views: int = 1000,
        test_views: int = 200,
        size: int = 128,
        objects: int | None = None,
        **kwargs: Any,
    ) -> None:
        if motion not in MOTIONS:
            raise InputError(f"motion must be one of {', '.join(MOTIONS)}, got {motion!r}")
        if size < 1:
            raise InputError(f"size must be at least 1, got {size}")
        if not 1 <= test_views <= views:
            raise InputError(f"test_views must be from 1 to views={views}, got {test_views}")
        self._meshes = _find_meshes(Path(path), objects)
        self._motion = motion
        self._views = views
        self._test_views = test_views
        self._size = size
        options = {"motion": motion, "views": views, "test_views": test_views, "size": size}
        digest = hashlib.sha256()
        for mesh in self._meshes:
            digest.update(mesh.name.encode() + mesh.read_bytes())
        name = "_".join(map(str, [*options.values(), digest.hexdigest()[:16]]))
        super().__init__(**{**kwargs, "config": tfds.core.BuilderConfig(name=name)})
        self._original_state.update(path=path, objects=objects, **options)  # What TFDS pickles.

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(self._size, self._size, 3)),
            "image_id": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=[mesh.stem for mesh in self._meshes]),
            "rotation": tfds.features.Tensor(shape=(3, 3), dtype=np.float32, doc="Object to world, with z up."),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Meshes seen by a fixed camera, each view with the object's rotation and class.",
            features=tfds.features.FeaturesDict(features),
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {"train": self._generate_examples(is_test=False), "test": self._generate_examples(is_test=True)}

    def _generate_rotations(self, label: int, *, is_test: bool) -> Float[np.ndarray, "views 3 3"]:
        count = self._test_views if is_test else self._views
        if self._motion == "so3":
            return np.asarray(Quaternion().decode(np.random.default_rng([label, is_test]).normal(size=(count, 4))))
        steps = np.floor((np.arange(count) + 0.5) * self._views / count) + 0.5 * is_test
        return np.asarray(create_z_rotation(steps * math.tau / self._views))

    def _generate_examples(self, *, is_test: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        from ossd_datasets.mesh_renderer import MeshRenderer  # trimesh is an optional dependency.

        for label, mesh in enumerate(self._meshes):
            render = MeshRenderer(mesh, self._size)
            for view, rotation in enumerate(self._generate_rotations(label, is_test=is_test)):
                name = f"{mesh.stem}/{view:06}"
                example = {"image": encode_png(render(rotation)), "image_id": name, "label": label}
                yield name, {**example, "rotation": rotation.astype(np.float32)}
