"""Parsing of the scene and the grid position from the file names of tiles and video frames."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool


_CHIP_SUFFIX = re.compile(r"#\d+,\d+(@\d+)?$")
_ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]{3,4})?\.rf\.[0-9a-z]+$", re.IGNORECASE)
_INDEX = r"(?:[-_ .,]+(?:(?:x|y|r|c|row|col|tile|chip|patch|crop|frame)[-_]?)?\d+(?:(?:x|y|c|col)\d+)?)"
# DOTA's `__RATE__X___Y`, a window's four edges, a column and a row, or a counter.
_TILE_SUFFIX = re.compile(rf"(__[\d.]+__\d+___\d+|{_INDEX}{{4}}|{_INDEX}{{1,2}})$", re.IGNORECASE)
_MAX_GRID_DIMENSIONS = 5


def get_base_name(name: str) -> str:
    """Returns the file name of the image `name` without its extension or the hash that Roboflow appends."""
    file_name = _CHIP_SUFFIX.sub("", name)
    chip_suffix = name[len(file_name) :]
    return _ROBOFLOW_SUFFIX.sub("", PurePosixPath(file_name.replace("\\", "/")).stem) + chip_suffix


def get_directory(name: str) -> str:
    """Returns the directory part of the image `name`, or "." if it has none."""
    return str(PurePosixPath(name.replace("\\", "/")).parent)


def get_tile_stem(name: str) -> str:
    """Returns the part of the image `name` that the tiles or frames of one scene share.

    `P0001__1__0___824.png` gives `P0001`, and `clip_0042.jpg` gives `clip`. A name with no letter gives its directory.
    """
    if _CHIP_SUFFIX.search(name):
        return _CHIP_SUFFIX.sub("", name)
    stem = _TILE_SUFFIX.sub("", get_base_name(name))
    if not stem or (not any(map(str.isalpha, stem)) and len(re.findall(r"\d+", get_base_name(name))) <= 2):
        return get_directory(name)
    return stem


def get_natural_sort_key(name: str) -> list[str | int]:
    """Returns a key for `name` that compares digit sequences as numbers, so that `a2` precedes `a10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,30})", name))]


def parse_grid_positions(names: Sequence[str]) -> list[tuple[int, ...]] | None:
    """Returns the grid indices of each tile in `names`, or None unless at least two numbers vary among the names."""
    numbers = [get_natural_sort_key(get_base_name(name))[1::2] for name in names]
    if len({len(row) for row in numbers}) != 1:
        return None
    ranks = [np.unique(column, return_inverse=True)[1].tolist() for column in zip(*numbers, strict=True)]
    varying = [column for column in ranks if max(column) > 0]
    return list(zip(*varying, strict=True)) if 2 <= len(varying) <= _MAX_GRID_DIMENSIONS else None


def find_adjacent_tiles(
    positions: Sequence[tuple[int, ...]], is_selected: Bool[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
    """Returns a mask of the grid `positions` that are at most one step, in every dimension, from a selected one."""
    neighbours: set[tuple[int, ...]] = set()
    for position in itertools.compress(positions, is_selected):
        neighbours.update(itertools.product(*(range(index - 1, index + 2) for index in position)))
    return np.array([position in neighbours for position in positions])
