"""The DLR 3K Munich vehicle dataset (Liu and Mattyus 2015), as full frames and as Tang's training blocks."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import UInt8

from ossd_datasets.base import create_vehicle_features
from ossd_datasets.manual_download import ManualDownloadBuilder, create_example, merge_classes
from ossd_jax.formats.image_list import list_files, list_images
from ossd_jax.formats.labels import dlr
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.rasters.images import read_image
from ossd_jax.geometry.boxes import box_corners, transform_boxes
from ossd_jax.inference.fixed_size import PAPER_BLOCK_SIZE
from ossd_jax.records import ImageEntry, Labels, LabelSet

_FRAME_NUMBERS = {
    "train": (10, 20, 30, 40, 51, 60, 70, 80, 90, 100),
    "test": (110, 120, 130, 140, 150, 160, 250, 265, 278, 285),
}
FRAMES = {
    f"2012-04-26-Muenchen-Tunnel_4K0G{number:04}": split for split in _FRAME_NUMBERS for number in _FRAME_NUMBERS[split]
}
# The only choice of types that gives Tang's counts of 3,191 and 5,799.
_PAPER_CAR_CLASSES = {"train": ["car"], "test": ["car", "van"]}

_HOMEPAGE = (
    "https://www.dlr.de/en/eoc/about-us/remote-sensing-technology-institute/photogrammetry-and-image-analysis/"
    "public-datasets/dlr-mvda"
)
_CITATION = """@article{liu2015fast,
  author = {Liu, Kang and Mattyus, Gellert},
  title = {Fast Multiclass Vehicle Detection on Aerial Images},
  journal = {IEEE Geoscience and Remote Sensing Letters},
  volume = {12},
  pages = {1938--1942},
  year = {2015},
  doi = {10.1109/LGRS.2015.2439517}
}"""


def split_labels_into_blocks(labels: Labels, width: int, height: int) -> Iterator[tuple[int, int, Labels]]:
    """Yields (left, top, labels) for each block, at half overlap, that contains a complete vehicle.

    `labels` are those of a frame of `width` by `height` pixels. The labels of truncated vehicles are dropped.
    """
    block_width, block_height = PAPER_BLOCK_SIZE
    corners = box_corners(labels.boxes)
    tops = range(0, height - block_height + 1, block_height // 2)
    lefts = range(0, width - block_width + 1, block_width // 2)
    for top, left in itertools.product(tops, lefts):
        contained = labels[
            ((corners >= (left, top)) & (corners <= (left + block_width, top + block_height))).all(axis=(1, 2))
        ]
        if len(contained):
            yield left, top, contained.replace_boxes(contained.boxes - np.array([left, top, 0, 0, 0]))


def _rotate_by_right_angles(
    image: UInt8[np.ndarray, "height width 3"], labels: Labels
) -> Iterator[tuple[int, UInt8[np.ndarray, "height width 3"], Labels]]:
    for degrees in (0, 90, 180, 270):
        yield degrees, image, labels
        clockwise = np.array([[0, -1, len(image)], [1, 0, 0]])
        image = np.rot90(image, -1)
        labels = labels.replace_boxes(transform_boxes(labels.boxes, clockwise))


class DlrMunich(ManualDownloadBuilder):
    """Twenty frames of 5616 x 3744 pixels at 13 cm over Munich: ten in `train` and ten in `test`."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"""
    Get MunichDatasetVehicleDetection-2015-old.zip from {_HOMEPAGE} and unpack it anywhere under that directory.
    """
    BUILDER_CONFIGS = (
        tfds.core.BuilderConfig(name="frames", description="Whole frames, with all eight types of vehicle."),
        tfds.core.BuilderConfig(name="cars", description="Whole frames, with the cars that Tang et al. count."),
        tfds.core.BuilderConfig(name="blocks", description="As cars, with `train` cut into Tang's rotated blocks."),
    )

    @property
    def _class_names(self) -> tuple[str, ...]:
        return tuple(dlr.CLASS_NAMES_BY_TYPE_ID.values()) if self.builder_config.name == "frames" else ("car",)

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=create_vehicle_features(self._class_names),
            homepage=_HOMEPAGE,
            citation=_CITATION,
            license="From the German Aerospace Center (DLR), which asks for the citation. Its terms are on its page.",
            metadata=tfds.core.MetadataDict(),
        )

    def labelled_images(self, folder: Path) -> LabelSet:
        """Returns the frames under `folder`, each with its split. `notes` count the missing ones."""
        # By name, so that a second copy of the download does not label every vehicle twice.
        label_paths = {file.name: file for file in list_files(folder, [".samp"])}
        frames = [frame for frame in FRAMES if f"{frame}_pkw.samp" in label_paths]
        if not frames:
            raise self._create_missing_error(folder, f"no DLR label file found, such as {min(FRAMES)}_pkw.samp")
        image_paths = {file.stem: file for file in list_images(folder) if file.stem in frames}
        if not image_paths:
            raise self._create_missing_error(
                folder, f"has the labels of {len(frames)} frames but no image, such as {frames[0]}.JPG"
            )

        images = []
        labels = []
        for frame, image_path in sorted(image_paths.items()):
            frame_label_paths = [file for name, file in label_paths.items() if name.startswith(frame)]
            label_set = dlr.read_dlr(LabelSource(folder, frame_label_paths))
            frame_labels = Labels.concatenate(label_set.labels)
            frame_labels = frame_labels[frame_labels.classes < len(dlr.CLASS_NAMES_BY_TYPE_ID)]
            car_classes = [label_set.class_names.index(name) for name in _PAPER_CAR_CLASSES[FRAMES[frame]]]
            images.append(ImageEntry(frame, image_path, dlr.GSD, frame, FRAMES[frame]))
            labels.append(
                frame_labels if self.builder_config.name == "frames" else merge_classes(frame_labels, car_classes)
            )
        return LabelSet(images, labels, self._class_names, notes=tuple(self._describe_missing_images(images, FRAMES)))

    def _generate_examples(self, frames: Sequence[tuple[ImageEntry, Labels]]) -> Iterator[tuple[str, dict[str, Any]]]:
        block_width, block_height = PAPER_BLOCK_SIZE
        for entry, labels in frames:
            image = read_image(entry.path)
            if self.builder_config.name != "blocks" or entry.split != "train":
                yield entry.name, create_example(entry, image, labels)
                continue
            for left, top, block_labels in split_labels_into_blocks(labels, *image.shape[1::-1]):
                block = image[top : top + block_height, left : left + block_width]
                for degrees, rotated_block, rotated_labels in _rotate_by_right_angles(block, block_labels):
                    name = f"{entry.name}#{left},{top}@{degrees}"
                    yield name, create_example(dataclasses.replace(entry, name=name), rotated_block, rotated_labels)
