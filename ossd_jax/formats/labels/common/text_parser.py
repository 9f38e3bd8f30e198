"""Text files with one box on each line, read many files at a time into one table."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.labels.common.label_set_builder import format_warning
from ossd_jax.formats.text.csv_tables import CsvTable
from ossd_jax.formats.text.text_files import read_text

if TYPE_CHECKING:
    from jaxtyping import Float, Int


CORNER_COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")

_BATCH_CELL_COUNT = 8000
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_HEADER = re.compile(r"\s*([#@]|(imagesource|gsd|acquisition dates?)\s*:)", re.IGNORECASE)


def is_number(field: str) -> bool:
    """Returns whether `field` is a decimal number, with a point or a comma."""
    return bool(_NUMBER.fullmatch(field))


def is_header(line: str) -> bool:
    """Returns whether `line` is a comment, or a header line of DOTA or DLR."""
    return bool(_HEADER.match(line))


def split_fields(line: str) -> list[str]:
    """Splits `line` at semicolons if it has any, and otherwise at commas or white space."""
    fields = line.split()
    if ";" in line:
        fields = line.split(";")
    elif "," in line and (len(fields) < 4 or ", " in line):
        fields = line.split(",")
    else:
        return fields
    return [field for field in map(str.strip, fields) if field]


def is_box_line(fields: Sequence[str]) -> bool:
    """Returns whether at least four of the first ten `fields` are numbers."""
    return sum(map(is_number, fields[:10])) >= 4


@dataclasses.dataclass(frozen=True)
class TextTable(CsvTable):
    """The rows of several text files. `columns` has the text fields, and `parsed` the numeric ones."""

    files: Sequence[Path]
    file_indices: Int[np.ndarray, " rows"]
    """For each row, its file's index."""
    parsed: dict[str, Float[np.ndarray, " rows"]] = dataclasses.field(default_factory=dict)
    headers: list[list[tuple[int, str]]] = dataclasses.field(default_factory=list)
    """For each file, the numbers and text of its comment and header lines."""
    warnings: list[str] = dataclasses.field(default_factory=list)

    def format_location(self, row: int) -> str:
        """Returns the file and line of `row`."""
        return f"{self.files[self.file_indices[row]]}, line {self.lines[row]}"

    def parse_numbers(self, name: str, default: float | None = None) -> Float[np.ndarray, " rows"]:
        """Returns the column `name`, with `default` for empty cells."""
        return self.parsed[name] if name in self.parsed else super().parse_numbers(name, default)

    def parse_points(self) -> Float[np.ndarray, "rows 4 2"]:
        """Returns the corners in `CORNER_COLUMNS`."""
        return np.column_stack([self.parse_numbers(name) for name in CORNER_COLUMNS]).reshape(-1, 4, 2)


class _BatchParser:
    """Converts fields to numbers one batch at a time, since millions of small strings are slow to keep in memory."""

    def __init__(self, files: Sequence[Path], names: Sequence[str], text_columns: Sequence[str]) -> None:
        self._files = files
        self._names = names
        self._texts: dict[str, list[str]] = {name: [] for name in text_columns}
        self._numbers: dict[str, list[Float[np.ndarray, " _"]]] = {
            name: [] for name in names if name not in text_columns
        }
        self.cells: list[str] = []
        self.lines: list[int] = []
        self.file_indices: list[int] = []

    def parse_batch(self) -> None:
        """Parses and clears `cells`."""
        column_count = len(self._names)
        rows = slice(len(self.lines) - len(self.cells) // column_count, None)
        columns: dict[str, Sequence[str]] = {
            name: self.cells[index::column_count] for index, name in enumerate(self._names)
        }
        batch = TextTable(Path(), columns, self.lines[rows], self._files, np.array(self.file_indices[rows], int))
        for name, batches in self._numbers.items():
            batches.append(batch.parse_numbers(name))
        for name, texts in self._texts.items():
            texts += map(sys.intern, columns[name])
        self.cells.clear()

    def build_table(self, headers: list[list[tuple[int, str]]], warnings: list[str]) -> TextTable:
        """Parses the last batch and returns all rows, with `headers` and `warnings`."""
        self.parse_batch()
        return TextTable(
            path=Path(),
            columns=dict(self._texts),
            lines=self.lines,
            files=self._files,
            file_indices=np.array(self.file_indices, int),
            parsed={name: np.concatenate(batches) for name, batches in self._numbers.items()},
            headers=headers,
            warnings=warnings,
        )


def read_text_table(
    files: Sequence[Path],
    names: Sequence[str],
    *,
    text_columns: Sequence[str] = (),
    repair_fields: Callable[[list[str]], list[str]] = lambda fields: fields,
    ragged: bool = False,
) -> TextTable:
    """Reads the lines of `files` into one table.

    Args:
        files: The text files.
        names: The name of each field of a line.
        text_columns: The `names` that are text. The others are numbers.
        repair_fields: Is applied to a line with another number of fields, before that is an error.
        ragged: Whether a line may have any number of fields. Each then becomes a row of the one column `value`.
    """
    parser = _BatchParser(files, ["value"] if ragged else names, text_columns)
    headers = []
    title_locations = []
    for file_index, file in enumerate(files):
        first_row = len(parser.lines)
        title_line = 0
        header = []
        text = read_text(file)
        split_line = split_fields if ";" in text or "," in text else str.split
        for line_number, line in enumerate(text.split("\n"), start=1):
            fields = split_line(line)
            if not fields:
                continue
            is_before_boxes = len(parser.lines) == first_row
            if is_before_boxes or line[0] in "#@":
                if is_header(line) and ("image" not in names or not is_box_line(fields)):
                    header.append((line_number, line.strip()))
                    continue
                if is_before_boxes and not is_number(fields[0]) and not is_box_line(fields):
                    title_line = title_line or line_number
                    continue
            if not ragged and len(fields) != len(names):
                fields = repair_fields(fields)
                if len(fields) != len(names):
                    raise InputError(f"{file}, line {line_number}: {len(fields)} fields; expected {' '.join(names)}")
            row_count = len(fields) if ragged else 1
            parser.cells += fields
            parser.lines += [line_number] * row_count
            parser.file_indices += [file_index] * row_count
            if len(parser.cells) > _BATCH_CELL_COUNT:
                parser.parse_batch()
        if title_line:
            if len(parser.lines) == first_row:
                raise InputError(f"{file}, line {title_line}: not a box; expected {' '.join(names)}")
            title_locations.append(f"{file}, line {title_line}")
        headers.append(header)
    return parser.build_table(headers, format_warning("skipped title lines", title_locations))
