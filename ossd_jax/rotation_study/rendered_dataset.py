"""The study's rendered views in memory, and a batch iterator over them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int, UInt8

from ossd_jax.rotation_study.rotations import compute_yaw
from ossd_jax.training.step import Batch


@dataclasses.dataclass(frozen=True, eq=False)
class RenderedDataset:
    """Images of objects, with the rotation matrix and the object index of each."""

    images: UInt8[np.ndarray, "views height width 3"]
    rotations: Float[np.ndarray, "views 3 3"]
    labels: Int[np.ndarray, " views"]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def degrees(self) -> Float[np.ndarray, " views"]:
        """The rotation about z, from 0 to 360."""
        return np.degrees(compute_yaw(self.rotations) % math.tau)

    def iterate_batches(self, start_step: int, *, batch_size: int, seed: int) -> Iterator[Batch]:
        """Yields shuffled batches of `batch_size` from `start_step` on, without end. Each epoch drops its remainder.

        A batch depends only on `seed` and its step, so a resumed run gets the same data.
        """
        steps_per_epoch = len(self) // batch_size
        first_epoch, skipped_count = divmod(start_step, steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(len(self))
            batch_indices = order[: steps_per_epoch * batch_size].reshape(-1, batch_size)
            for indices in batch_indices[skipped_count:]:
                yield {
                    "image": self.images[indices],
                    "rotation": self.rotations[indices],
                    "label": self.labels[indices],
                }
            skipped_count = 0
