import csv

import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.text.csv_tables import escape_csv_formula, read_table, write_table


@pytest.fixture
def parse_table(tmp_path):
    def parse_text(text):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "t.csv", ["name", "front_score"])

    return parse_text


@pytest.mark.parametrize(
    "text",
    [
        "name,front_score\na b,-1.5\n",
        "Survey\n\nNAME;Front Score;\n;;\na b;-1,5;\n",
        'frontScore\tName\n"\N{MINUS SIGN}1.5"\t a b \n',
    ],
)
def test_read_table_accepts_spreadsheet_variants(parse_table, text):
    assert (parse_table(text).get_strings("name"), parse_table(text).parse_numbers("front_score").tolist()) == (
        ["a b"],
        [-1.5],
    )


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("b", "1 cells"),
        ("b,1,2", "3 cells"),
        ("b,nan", "front_score is 'nan'"),
        ("b,", "front_score is ''"),
        ("b,1e300", "front_score is '1e300'"),
        ('b,"1,234"', ".*thousands separator"),
        ('"b,1', "unexpected end"),
    ],
)
def test_read_table_errors_name_the_line(parse_table, row, problem):
    with pytest.raises(InputError, match=f"t.csv, line 5: {problem}"):
        parse_table(f"Title\nname,front_score\na,2.5\n\n{row}\n").parse_numbers("front_score")


@pytest.mark.parametrize(
    ("header", "problem"), [("name,x", "no column named front_score"), ("name,front_score,Name", "two")]
)
def test_read_table_rejects_invalid_header(parse_table, header, problem):
    with pytest.raises(InputError, match=problem):
        parse_table(header)


def test_escape_csv_formula_round_trips(tmp_path):
    names = ["=1+1", "'=x", "-a", "@b", "+c", "'plain", 'a,"b"\nc']
    write_table(tmp_path / "t.csv", ["name"], [[escape_csv_formula(name)] for name in names])
    with (tmp_path / "t.csv").open(newline="") as file:
        assert not any(cell[0] in "=+-@" for (cell,) in csv.reader(file))
    assert read_table(tmp_path / "t.csv", ["name"]).get_strings("name") == names
