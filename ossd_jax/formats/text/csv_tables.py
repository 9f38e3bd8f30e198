"""CSV tables as spreadsheets save them."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.text.text_files import read_text

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int


MAX_NUMBER = 1e9

_MAX_HEADER_LINE = 20
_BOOLEAN_VALUES = {
    "1": True,
    "1.0": True,
    "true": True,
    "yes": True,
    "0": False,
    "0.0": False,
    "false": False,
    "no": False,
}
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL_LABEL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def parse_float(text: str) -> float:
    """Parses `text` as a float that may have a decimal comma or a typographic minus."""
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def escape_csv_formula(text: str) -> str:
    """Escapes `text` so that a spreadsheet does not evaluate it. `CsvTable.get_strings` reverses this."""
    return f"'{text}" if text.lstrip("'").startswith(_FORMULA_PREFIXES) else text


def _unescape_csv_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.lstrip("'").startswith(_FORMULA_PREFIXES) else cell


@dataclasses.dataclass(frozen=True)
class CsvTable:
    """Columns by lower-case name, with each row's line number. A `default` replaces a missing column or cell."""

    path: Path
    columns: dict[str, Sequence[str]]
    lines: list[int]

    def format_location(self, row: int) -> str:
        """Returns the file and line of `row`."""
        return f"{self.path}, line {self.lines[row]}"

    def format_locations(self, rows: Bool[np.ndarray, " rows"]) -> list[str]:
        """Returns the file and line of each row where `rows` is true."""
        return [self.format_location(row) for row in np.flatnonzero(rows).tolist()]

    def create_error(self, row: int, problem: str) -> InputError:
        """Returns an error that reports `problem` at the location of `row`."""
        return InputError(f"{self.format_location(row)}: {problem}")

    def raise_on_rows(self, rows: Bool[np.ndarray, " rows"], problem: str) -> None:
        """Raises InputError with `problem` for the first row where `rows` is true, if any."""
        if rows.any():
            raise self.create_error(int(rows.argmax()), problem)

    def get_strings(self, name: str, default: str | None = None) -> list[str]:
        """Returns the column `name`, stripped and unescaped. An empty cell is an error if `default` is None."""
        cells = self.columns.get(name, [""] * len(self.lines))
        parsed_values = {cell: _unescape_csv_formula(cell.strip()) or default or "" for cell in set(cells)}
        texts = [parsed_values[cell] for cell in cells]
        if default is None and "" in parsed_values.values():
            raise self.create_error(texts.index(""), f"{name} is empty")
        return texts

    def parse_numbers(self, name: str, default: float | None = None) -> Float[np.ndarray, " rows"]:
        """Returns the column `name` as numbers. An empty cell is an error if `default` is None."""
        cells = self.columns.get(name, [""] * len(self.lines))
        try:
            values = np.array(cells, float)
            if (np.abs(values) <= MAX_NUMBER).all():
                return values
        except ValueError:
            pass
        self._check_thousands_separators(name, cells)
        return np.array([self._parse_number(row, name, cell.strip(), default) for row, cell in enumerate(cells)], float)

    def _check_thousands_separators(self, name: str, cells: Sequence[str]) -> None:
        """Rejects `cells` with both separators if one may group thousands, as in 1,234 beside 2.5."""
        separator_rows = [[row for row, cell in enumerate(cells) if separator in cell] for separator in ",."]
        if not all(separator_rows):
            return
        for rows in separator_rows:
            if all(_THOUSANDS.fullmatch(cells[row].strip()) for row in rows):
                raise self.create_error(
                    rows[0], f"{name} is {cells[rows[0]]!r}; write numbers with no thousands separator"
                )

    def _parse_number(self, row: int, name: str, cell: str, default: float | None) -> float:
        if not cell and default is not None:
            return default
        try:
            value = parse_float(cell)
            if abs(value) <= MAX_NUMBER:
                return value
        except ValueError:
            pass
        raise self.create_error(row, f"{name} is {cell[:40]!r}, not a number between -1e9 and 1e9")

    def parse_integers(self, name: str) -> Int[np.ndarray, " rows"]:
        """Returns the column `name` as integers."""
        values = self.parse_numbers(name)
        self.raise_on_rows(values != np.round(values), f"{name} is not an integer")
        return values.astype(int)

    def parse_sizes(self, *names: str) -> Float[np.ndarray, "rows columns"]:
        """Returns the columns `names`, which must not be negative."""
        values = np.column_stack([self.parse_numbers(name) for name in names])
        self.raise_on_rows(values.min(axis=1) < 0, f"{' or '.join(names)} is negative")
        return values

    def parse_booleans(self, name: str, *, default: bool) -> Bool[np.ndarray, " rows"]:
        """Returns the column `name` as booleans, with `default` for empty cells."""
        texts = self.get_strings(name, str(default))
        parsed_values = {text: _BOOLEAN_VALUES.get(text.lower().replace(",", ".")) for text in set(texts)}
        flags = [parsed_values[text] for text in texts]
        if None in parsed_values.values():
            row = flags.index(None)
            raise self.create_error(row, f"{name} is {texts[row][:40]!r}, not 0 or 1")
        return np.array(flags, bool)


def _normalize_column_name(cell: str) -> str:
    """Returns `cell` in snake case: Front Known, front-known and frontKnown all give front_known."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", cell.strip()).lower()


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the line number, separator and column names of the first line with the `required` columns."""
    fewest_missing = list(required)
    for line_number, line in enumerate(text[: 2**16].split("\n")[:_MAX_HEADER_LINE], start=1):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = list(map(_normalize_column_name, cells))
            missing = [name for name in required if name not in names]
            if not missing:
                return line_number, separator, names
            fewest_missing = min(fewest_missing, missing, key=len)
    raise InputError(f"{path}: the header has no column named {', '.join(fewest_missing)}")


def read_table(path: Path, required: Sequence[str]) -> CsvTable:
    """Reads the table `path`, which must have the `required` columns.

    It accepts commas, semicolons, tabs or vertical bars as separators, decimal commas, any letter case, empty rows,
    title lines and a total row.
    """
    text = read_text(path)
    header_line, separator, names = _find_header(path, text, required)
    duplicate_names = sorted({name for name in names if name and names.count(name) > 1})
    if duplicate_names:
        raise InputError(f"{path}, line {header_line}: two columns are named {duplicate_names[0]}")
    stream = io.StringIO(text)
    for _ in range(header_line):
        stream.readline()
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    column_count = max(index for index, name in enumerate(names) if name) + 1
    cells: list[str] = []  # One flat list, since a million small ones slow down garbage collection.
    lines = []
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            line = header_line + reader.line_num
            if len(row) < column_count or "".join(row[column_count:]).strip():
                raise InputError(f"{path}, line {line}: {len(row)} cells, but the header has {column_count}")
            cells += row[:column_count]
            lines.append(line)
    except csv.Error as error:
        raise InputError(f"{path}, line {header_line + reader.line_num}: {error}") from None
    if lines and _TOTAL_LABEL.fullmatch(cells[-column_count]):
        del cells[-column_count:], lines[-1]
    return CsvTable(path, {name: cells[index::column_count] for index, name in enumerate(names[:column_count])}, lines)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes `header` and `rows` to `path` atomically. Pass user text through `escape_csv_formula` first."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
