"""References to the examples of a prepared dataset, with caching and weighted sampling."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import cv2
import grain
import numpy as np
from jaxtyping import Float

from ossd_jax.records import Labels
from ossd_jax.training.augment import Example, resize_example

LabelKind = Literal["rotated", "axis_aligned", "unlabelled"]


_MAX_CACHE_BYTES = 3 * 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleRef:
    """One example of a prepared dataset, whose pixels stay on disk until `load` is called."""

    source: Any
    index: int
    image_id: str
    scene: str
    gsd: float
    labels: Labels
    hard_examples: Float[np.ndarray, "n 2"] = dataclasses.field(default_factory=lambda: np.zeros((0, 2)))
    label_kind: LabelKind = "rotated"
    """`axis_aligned` boxes give only an extent. An `unlabelled` image has no boxes but may hold vehicles."""
    sampling_weight: float = 1.0
    """How often the record is sampled, relative to the others. Must be positive."""
    image_fingerprint: str = ""
    """`compute_image_fingerprint` of the image file that the example was read from, if there is one."""

    def load(self) -> Example:
        """Reads and decodes the image."""
        encoded = np.frombuffer(self.source[self.index]["image"], np.uint8)
        image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))
        return Example(image, self.labels, self.gsd, hard_examples=self.hard_examples)


def _downsample_example(example: Example, gsd: float | None) -> Example:
    if gsd is None or example.gsd is None or example.gsd >= gsd:
        return example
    size = np.array(example.image.shape[1::-1])
    width, height = np.maximum(np.round(size * example.gsd / gsd), 1).astype(int).tolist()
    return resize_example(example, (width, height), gsd=gsd)


class ExampleCache:
    """Loads records, downsampled to `finest_gsd` if they are finer.

    Decoding costs more than a crop does. Epochs are shuffled, so no eviction policy beats keeping the first
    examples that fit.
    """

    def __init__(self, finest_gsd: float | None) -> None:
        self._finest_gsd = finest_gsd
        self._byte_count = 0
        self._examples: dict[ExampleRef, Example] = {}

    def __call__(self, record: ExampleRef) -> Example:
        example = self._examples.get(record) or _downsample_example(record.load(), self._finest_gsd)
        if record not in self._examples and self._byte_count < _MAX_CACHE_BYTES:
            self._examples[record] = example
            self._byte_count += example.image.nbytes
        return example


def sample_records(records: Sequence[ExampleRef], *, seed: int) -> grain.MapDataset[ExampleRef]:
    """Returns an infinite sequence of `records`, shuffled by `seed`, in proportion to their `sampling_weight`."""
    records_by_weight: dict[float, list[ExampleRef]] = {}
    for record in records:
        records_by_weight.setdefault(record.sampling_weight, []).append(record)
    if len(records_by_weight) <= 1:
        return grain.MapDataset.source(records).seed(seed).shuffle().repeat()
    streams = [grain.MapDataset.source(members).seed(seed).shuffle().repeat() for members in records_by_weight.values()]
    proportions = [weight * len(members) for weight, members in records_by_weight.items()]
    return grain.MapDataset.mix(streams, proportions).seed(seed)
