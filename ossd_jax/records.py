"""Labels and detections on the host. `geometry.boxes` defines a box."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class _BoxTable:
    """Arrays with one row per vehicle."""

    boxes: Float[np.ndarray, "n 5"]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def replace_boxes(self, boxes: Float[np.ndarray, "n 5"]) -> Self:
        """Returns a copy that has `boxes` and shares the other columns."""
        return dataclasses.replace(self, boxes=boxes)

    @classmethod
    def empty(cls) -> Self:
        """Returns an instance with no rows."""
        raise NotImplementedError

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Returns the rows of all `parts` in order, or no rows if `parts` is empty."""
        parts = parts or [cls.empty()]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])})


@dataclasses.dataclass(frozen=True, eq=False)
class Labels(_BoxTable):
    """The ground-truth vehicles of one image."""

    classes: Int[np.ndarray, " n"]
    front_known: Bool[np.ndarray, " n"]
    """False where only the axis is known, so that the angle may be off by 180 degrees."""
    ignore: Bool[np.ndarray, " n"]
    """True where the box counts as neither a positive nor background."""

    @classmethod
    def empty(cls) -> Self:
        """Returns an instance with no rows."""
        return cls(np.zeros((0, 5)), np.zeros(0, int), np.zeros(0, bool), np.zeros(0, bool))


@dataclasses.dataclass(frozen=True, eq=False)
class Detections(_BoxTable):
    """The detected vehicles of one image."""

    scores: Float[np.ndarray, " n"]
    classes: Int[np.ndarray, " n"]
    """Indices into the detector's `class_names`."""
    front_scores: Float[np.ndarray, " n"]
    """The probability, from 0.5 to 1, that the angle points at the front and not the back."""

    @classmethod
    def empty(cls) -> Self:
        """Returns an instance with no rows."""
        return cls(np.zeros((0, 5)), np.zeros(0), np.zeros(0, int), np.zeros(0))


@dataclasses.dataclass(frozen=True)
class ImageEntry:
    """An image file, with its metadata from an image list or label file."""

    name: str
    """The spelling of the command line or label file, which outputs repeat."""
    path: Path
    gsd: float | None = None
    """Metres per pixel."""
    scene: str = ""
    """Images of one scene stay on the same side of a split."""
    split: str = ""
    """The split that the labels put it in, if any: train, validation or test."""
    size: tuple[int, int] | None = None
    """Width and height in pixels, if the labels state them."""
    has_label_file: bool = True
    """False if no label file covers the image, so that its empty `Labels` do not mean that it has no vehicles."""


@dataclasses.dataclass(frozen=True)
class LabelSet:
    """Images and their labels, as parallel sequences. `Labels.classes` index `class_names`."""

    images: Sequence[ImageEntry]
    labels: Sequence[Labels]
    class_names: tuple[str, ...]
    scores: Sequence[Float[np.ndarray, " _"]] | None = None
    """One array per image, if the boxes are detections."""
    notes: tuple[str, ...] = ()
    """One-line warnings about what the reader skipped or assumed."""
    has_rotated_format: bool = False
    """True if the boxes were stored in a rotated-box format, such as DOTA's corners."""
    classless_boxes: tuple[str, ...] = ()
    """The image name of each box that has no class although others do. Those boxes are marked `ignore`."""
