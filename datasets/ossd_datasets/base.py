"""The features and base class of the vehicle builders, which need neither TensorFlow nor a network."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import filelock
import numpy as np
import shapely
import tensorflow_datasets as tfds
from jaxtyping import UInt8

from ossd_datasets.integrity import are_class_names_intact, are_json_files_intact, are_shards_intact
from ossd_jax.records import Labels
from ossd_jax.training.examples import LabelKind

PIXEL_REVISION = 2
"""Part of each source fingerprint. Increment it whenever `read_image` returns other pixels for the same file."""
_INFO_FILE = "dataset_info.json"

# TFDS warns of every config that a builder derives from its arguments, which is how these builders work.
logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith("Using custom data configuration"))


def create_vehicle_features(class_names: Sequence[str], **extra_features: Any) -> tfds.features.FeaturesDict:
    """Returns the features of a vehicle dataset with `class_names`, plus `extra_features`."""
    objects = {
        "box": tfds.features.Tensor(shape=(5,), dtype=np.float32, doc="x, y, length, width, angle in radians"),
        "label": tfds.features.ClassLabel(names=list(class_names)),
        "front_known": np.bool_,
        "ignore": np.bool_,
    }
    return tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "image_id": tfds.features.Text(),
            "gsd": tfds.features.Scalar(np.float32, doc="Metres per pixel."),
            "scene": tfds.features.Text(doc="Images of one scene belong on the same side of a split."),
            "objects": tfds.features.Sequence(objects),
            **extra_features,
        }
    )


def convert_labels_to_objects(labels: Labels) -> dict[str, Any]:
    """Returns `labels` as the `objects` feature of an example."""
    return {
        "box": labels.boxes.astype(np.float32),
        "label": labels.classes,
        "front_known": labels.front_known,
        "ignore": labels.ignore,
    }


def convert_objects_to_labels(objects: dict[str, Any]) -> Labels:
    """Returns the `objects` feature of an example as `Labels`."""
    return Labels(
        np.array(objects["box"], float).reshape(-1, 5),
        np.array(objects["label"], int),
        np.array(objects["front_known"], bool),
        np.array(objects["ignore"], bool),
    )


def encode_png(image: UInt8[np.ndarray, "height width 3"]) -> bytes:
    """Encodes the RGB `image` as PNG. TFDS would need TensorFlow to encode an array itself."""
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()


class ExampleOrigin(NamedTuple):
    """Metadata of an example that is not among its stored features."""

    path: Path | None = None
    """The image file that the example was read from."""
    footprint: shapely.Polygon | None = None
    label_kind: LabelKind = "rotated"


class VehicleBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes ArrayRecord files, for random access by `as_data_source` and Grain. A corrupt copy is rebuilt."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "file_format": kwargs.get("file_format") or "array_record"})

    def _build_data_dir(self, given_data_dir: Any) -> Any:
        """TFDS calls this just before it reads the metadata of a prepared copy, which fails if that is corrupt."""
        root, data_dir = super()._build_data_dir(given_data_dir)
        info_path = Path(data_dir) / _INFO_FILE
        if info_path.exists() and not are_json_files_intact(Path(data_dir)):
            # Without this file TFDS reads none of the others, and `download_and_prepare` replaces the directory.
            info_path.replace(info_path.with_suffix(".corrupt"))
        return root, data_dir

    def is_intact(self) -> bool:
        """Returns whether a prepared copy exists, and all of its records can be read."""
        if not (self.data_path / _INFO_FILE).exists():
            return False
        if not self.info.splits:  # Another process prepared it after this builder was constructed.
            self.info.read_from_directory(self.data_dir)
        return are_class_names_intact(self.info, Path(self.data_dir)) and are_shards_intact(self.info)

    def get_example_origins(self) -> dict[str, ExampleOrigin]:
        """Returns the origins that are known, by `image_id` or by its part before the `#` of a block."""
        return {}

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        """Prepares the dataset as TFDS does, unless an intact copy exists."""
        config = (download_config or tfds.download.DownloadConfig()).replace(try_download_gcs=False)
        may_reuse = not config.download_mode.overwrite_dataset
        if may_reuse and self.is_intact():
            return
        # Of the runs that start together, one prepares the copy and the others wait for it.
        with filelock.FileLock(f"{self.data_dir}.lock"):
            if may_reuse and self.is_intact():
                return
            if may_reuse and self.data_path.exists():
                logging.getLogger(__name__).warning("%s: the prepared dataset is corrupt; rebuilding it", self.data_dir)
                shutil.rmtree(self.data_dir)
            super().download_and_prepare(download_config=config, **kwargs)
