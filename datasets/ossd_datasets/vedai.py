"""VEDAI, Vehicle Detection in Aerial Imagery (Razakarivony and Jurie 2016)."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from ossd_datasets.base import create_vehicle_features, encode_png
from ossd_datasets.manual_download import ManualDownloadBuilder, create_example, merge_classes
from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import list_files
from ossd_jax.formats.labels import vedai
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.rasters.images import read_image, read_image_size
from ossd_jax.formats.text.text_files import read_text
from ossd_jax.records import ImageEntry, Labels, LabelSet

_HOMEPAGE = "https://downloads.greyc.fr/vedai/"
_CITATION = """@article{razakarivony2016vehicle,
  author = {Razakarivony, S. and Jurie, F.},
  title = {Vehicle detection in aerial imagery: A small target detection benchmark},
  journal = {Journal of Visual Communication and Image Representation},
  volume = {34},
  pages = {187--203},
  year = {2016}
}"""


@dataclasses.dataclass(eq=False)
class VedaiConfig(tfds.core.BuilderConfig):
    """An image size, a fold, and which classes and bands to include."""

    image_size: int = 512
    fold: int = 1
    cars_only: bool = False
    infrared: bool = False


def _create_config(image_size: int, fold: int, infrared: bool, cars_only: bool) -> VedaiConfig:
    name = f"{image_size}_fold{fold:02}{'_cars' if cars_only else ''}{'_ir' if infrared else ''}"
    classes = "cars" if cars_only else "all classes"
    description = f"{image_size} px, fold {fold}, {classes}{', with infrared' if infrared else ''}."
    return VedaiConfig(
        name=name, description=description, image_size=image_size, fold=fold, cars_only=cars_only, infrared=infrared
    )


def _get_infrared_path(image_path: Path) -> Path:
    return image_path.with_name(image_path.name.replace("_co", "_ir"))


class Vedai(ManualDownloadBuilder):
    """Rural and urban scenes of Utah, at 512 px (25 cm) or 1024 px (12.5 cm), in ten folds of 1,089 and 121 images."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"""
    Get the images and the annotations of the size that you want from {_HOMEPAGE} and unpack them anywhere under that
    directory.
    """
    BUILDER_CONFIGS = tuple(
        itertools.starmap(_create_config, itertools.product((512, 1024), range(1, 11), (False, True), (False, True)))
    )

    @property
    def _class_names(self) -> tuple[str, ...]:
        return ("car",) if self.builder_config.cars_only else tuple(vedai.CLASS_NAMES_BY_TYPE_ID.values())

    def _info(self) -> tfds.core.DatasetInfo:
        extra_features = (
            {"infrared": tfds.features.Image(shape=(None, None, 1))} if self.builder_config.infrared else {}
        )
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=create_vehicle_features(self._class_names, **extra_features),
            homepage=_HOMEPAGE,
            citation=_CITATION,
            license="Non-commercial research only.",
            metadata=tfds.core.MetadataDict(),
        )

    def _read_splits(self, directory: Path, text_paths: Sequence[Path]) -> dict[str, str]:
        """Returns the split of each image of the fold. Both sizes have the same folds."""
        splits: dict[str, str] = {}
        by_name = {file.name.lower(): file for file in text_paths}
        for split, suffix in [("train", ""), ("test", "test")]:
            name = f"fold{self.builder_config.fold:02}{suffix}.txt"
            if name not in by_name:
                raise self._create_missing_error(directory, f"no {name} found")
            splits |= {number.zfill(8): split for number in read_text(by_name[name]).split()}
        return splits

    def _read_labels(self, directory: Path, text_paths: Sequence[Path]) -> dict[str, Labels]:
        """Returns the labels by scene, from the combined annotation file, or else from the file of each image."""
        image_size = str(self.builder_config.image_size)
        files = [file for file in text_paths if file.name.lower() == f"annotation{image_size}.txt"][:1]
        per_image_files = {
            file.name: file
            for file in text_paths
            if re.fullmatch(r"\d{8}", file.stem) and image_size in file.parent.name
        }
        files = files or list(per_image_files.values())
        if not files:
            raise self._create_missing_error(
                directory, f"no annotation{image_size}.txt found, nor files like Annotations{image_size}/00000000.txt"
            )
        label_set = vedai.read_vedai(LabelSource(directory, files))
        if unknown_classes := label_set.class_names[len(vedai.CLASS_NAMES_BY_TYPE_ID) :]:
            raise InputError(f"{files[0].parent}: has the class {unknown_classes[0]}, which VEDAI does not")
        return {entry.scene: labels for entry, labels in zip(label_set.images, label_set.labels, strict=True)}

    def _find_images(self, directory: Path) -> dict[str, Path]:
        """Returns the image paths by scene. Both sizes use the same names, so each header is read."""
        config = self.builder_config
        candidates = [file for file in list_files(directory, [".png"]) if re.fullmatch(r"\d{8}_co", file.stem)]
        image_paths = [file for file in candidates if read_image_size(file) == (config.image_size, config.image_size)]
        if not image_paths:
            raise self._create_missing_error(
                directory,
                f"no {config.image_size} px image found, such as Vehicules{config.image_size}/00000000_co.png",
            )
        usable = [file for file in image_paths if not config.infrared or _get_infrared_path(file).is_file()]
        if not usable:
            raise self._create_missing_error(
                directory, f"no infrared image found, such as {_get_infrared_path(image_paths[0]).name}"
            )
        return {file.stem[:8]: file for file in usable}

    def labelled_images(self, folder: Path) -> LabelSet:
        """Returns the images under `folder`, each with its split, which is empty for the few that are in no fold."""
        config = self.builder_config
        text_paths = list_files(folder, [".txt"])
        labels_by_scene = self._read_labels(folder, text_paths)
        splits = self._read_splits(folder, text_paths)
        image_paths = self._find_images(folder)
        scenes = sorted(image_paths.keys() & labels_by_scene.keys())
        if not splits.keys() & scenes:
            raise self._create_missing_error(folder, f"no image of fold {config.fold} found with its labels")
        gsd = vedai.GSD[str(config.image_size)]
        car_class = list(vedai.CLASS_NAMES_BY_TYPE_ID.values()).index("car")
        images = [ImageEntry(scene, image_paths[scene], gsd, scene, splits.get(scene, "")) for scene in scenes]
        labels = [
            merge_classes(labels_by_scene[scene], [car_class]) if config.cars_only else labels_by_scene[scene]
            for scene in scenes
        ]
        return LabelSet(images, labels, self._class_names, notes=tuple(self._describe_missing_images(images, splits)))

    def _generate_examples(self, scenes: Sequence[tuple[ImageEntry, Labels]]) -> Iterator[tuple[str, dict[str, Any]]]:
        for entry, labels in scenes:
            example = create_example(entry, read_image(entry.path), labels)
            if self.builder_config.infrared:
                example["infrared"] = encode_png(read_image(_get_infrared_path(entry.path), normalize=False)[..., :1])
            yield entry.name, example
