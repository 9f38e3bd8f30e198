import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.text.text_files import read_text


def test_read_text_normalizes_byte_order_mark_and_line_ends(tmp_path):
    (tmp_path / "a").write_bytes("\ufeffé\r\nb\rc\n".encode())
    assert read_text(tmp_path / "a") == "é\nb\nc\n"


@pytest.mark.parametrize(
    ("content", "problem"),
    [("é".encode("cp1252"), "not UTF-8"), (b"a\nb\0", "line 2: contains a NUL"), (b"x" * 11, "larger than")],
)
def test_read_text_rejects_invalid_or_oversized_file(tmp_path, content, problem):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=f"a.*{problem}"):
        read_text(tmp_path / "a", limit=10)
