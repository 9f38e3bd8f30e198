"""The training and validation examples of one run."""

import hashlib
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.records import Labels
from ossd_jax.training.examples import ExampleRef

# Downsampled by more than this, a car is a few pixels long.
_MAX_DOWNSAMPLE_FACTOR = 4


class TrainingData(NamedTuple):
    """The two splits, and what identifies their sources."""

    training: list[ExampleRef]
    validation: list[ExampleRef]
    class_names: tuple[str, ...]
    datasets: list[str]
    """The full TFDS name of each source."""
    licenses: list[str]
    """The licences that the sources state."""
    split_description: str
    """How the images were grouped for the validation split, for the user to see."""

    def get_image_fingerprints(self) -> dict[str, list[str]]:
        """Returns the entries of `Weights.training` that identify the training and validation image files."""
        splits = {"image_fingerprints": self.training, "validation_image_fingerprints": self.validation}
        return {key: sorted({record.image_fingerprint for record in splits[key]} - {""}) for key in splits}

    def compute_fingerprint(self) -> str:
        """Returns a hash of the training images' names, GSDs and labels, independent of their directory."""
        digest = hashlib.sha256(repr(self.class_names).encode())
        for record in self.training:
            digest.update(f"{PurePath(record.image_id).name} {record.gsd:.5g}".encode())
            digest.update(b"".join(column.tobytes() for column in vars(record.labels).values()))
        return digest.hexdigest()[:16]

    def compute_median_widths(self) -> tuple[float, ...]:
        """Returns the median width of each class in metres; for a class with no label, that of all labels."""
        labels = Labels.concatenate([record.labels for record in self.training])
        widths = np.concatenate([record.labels.boxes[:, 3] * record.gsd for record in self.training])[~labels.ignore]
        class_masks = [labels.classes[~labels.ignore] == index for index in range(len(self.class_names))]
        return tuple(round(float(np.median(widths[rows] if rows.any() else widths)), 3) for rows in class_masks)

    def compute_block_size(self, input_size: int) -> list[int]:
        """Returns the median width and height of the training images, which must be resizable to `input_size`.

        Rotated copies count as the same size.
        """
        sample = self.training[:: len(self.training) // 32 + 1]
        sizes = np.array([record.load().image.shape[1::-1] for record in sample])
        short_side, long_side = np.median(np.sort(sizes), axis=0).astype(int).tolist()
        if long_side > _MAX_DOWNSAMPLE_FACTOR * input_size:
            raise InputError(
                f"the training images are about {long_side} px wide, too large for model.input_size={input_size}; "
                "cut them into blocks, as dlr_munich/blocks does"
            )
        return [long_side, short_side] if (sizes[:, 0] >= sizes[:, 1]).any() else [short_side, long_side]
