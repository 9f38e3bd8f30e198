"""Class name matching across label formats, which differ in letter case and word separators."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int


DEFAULT_CLASS_NAME = "vehicle"
"""The class of every box in a source that names no classes."""


def normalize_class_name(name: str) -> str:
    """Returns the comparison key of `name`: small-vehicle, Small Vehicle and smallVehicle all give small_vehicle."""
    name = unicodedata.normalize("NFKC", name).strip()
    words = re.split(r"[\s_\-\N{HYPHEN}\N{EN DASH}]+|(?<=[a-z])(?=[A-Z][a-z])", name)
    return "_".join(filter(None, words)).casefold() or name


def index_class_names(
    names: Sequence[str], *, declared: Iterable[str] = ()
) -> tuple[Int[np.ndarray, " n"], tuple[str, ...]]:
    """Assigns a class index to each of `names`. Names with the same `normalize_class_name` key share an index.

    Args:
        names: The class name of each box. An empty name gets index 0 and adds no class, unless there is no other.
        declared: The classes that come first, in this order. The others follow in sorted order.

    Returns:
        The class index of each box, and the name of each class in its first spelling.
    """
    distinct_names = sorted(set(names))
    spellings: dict[str, str] = {}
    for name in filter(None, [*declared, *distinct_names]):
        spellings.setdefault(normalize_class_name(name), name)
    key_indices = {key: index for index, key in enumerate(spellings)}
    name_indices = {name: key_indices.get(normalize_class_name(name), 0) for name in distinct_names}
    class_names = tuple(spellings.values())
    if distinct_names and not class_names:
        class_names = (DEFAULT_CLASS_NAME,)
    return np.array([name_indices[name] for name in names], int), class_names


def find_classless_boxes(names: Sequence[str]) -> Int[np.ndarray, " _"]:
    """Returns the indices of the empty `names`. There are none if all are empty: that source has a single class."""
    is_empty = np.array([not name for name in names], bool)
    return np.flatnonzero(is_empty & ~is_empty.all())
