"""A table of results, rendered as aligned text, Markdown or HTML."""

import dataclasses
from collections.abc import Sequence

from markupsafe import Markup


def replace_unprintable(text: str) -> str:
    """Returns `text` with `?` for each control character, so that a name cannot break a line or drive a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def format_cell(value: object) -> str:
    """Returns `value` as text: a float with three decimals, an integer with thousands separators, None as a dash."""
    if isinstance(value, float):
        return f"{value:,.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else replace_unprintable(str(value))


def _pad_cells(lines: Sequence[Sequence[str]], *, left_column_count: int) -> list[list[str]]:
    """Pads each column to one width. The first `left_column_count` columns align left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    alignments = ["<" if index < left_column_count else ">" for index in range(len(widths))]
    return [[f"{cell:{alignments[index]}{widths[index]}}" for index, cell in enumerate(line)] for line in lines]


@dataclasses.dataclass(frozen=True)
class ReportTable:
    """Each of `rows` has one value per column of `header`. `format_cell` turns the values into text."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""

    def _format_lines(self) -> list[list[str]]:
        return [[format_cell(value) for value in row] for row in (self.header, *self.rows)]

    def to_text(self) -> str:
        """Returns the title, if any, and aligned columns, with no final newline."""
        lines = ["  ".join(cells) for cells in _pad_cells(self._format_lines(), left_column_count=1)]
        return "\n".join([replace_unprintable(self.title), *lines] if self.title else lines)

    def to_markdown(self) -> str:
        """Returns a pipe table without the title, with no final newline."""
        escaped = [[cell.replace("|", r"\|") for cell in cells] for cells in self._format_lines()]
        header, *rows = _pad_cells(escaped, left_column_count=len(self.header))
        rule = ["-" * len(cell) for cell in header]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))

    def to_html(self) -> Markup:
        """Returns a `<table>` without the title. Every cell is escaped."""
        lines = []
        for index, cells in enumerate(self._format_lines()):
            template = Markup("<td>{}</td>" if index else "<th>{}</th>")
            lines.append(Markup("<tr>{}</tr>\n").format(Markup().join(map(template.format, cells))))
        return Markup('<div class="scroll"><table>\n{}</table></div>').format(Markup().join(lines))
