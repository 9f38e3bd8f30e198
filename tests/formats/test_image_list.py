import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import find_images, list_images, read_image_list


def test_find_images_lists_each_image_once_with_its_gsd(tmp_path):
    for name in ("b.JPG", "in/a.tif", ".hidden/c.png", "._b.JPG", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link.jpg").symlink_to(tmp_path / "b.JPG")
    (tmp_path / "in/loop").symlink_to(tmp_path)
    (tmp_path / "images.csv").write_text("image,gsd\nin\\a.tif,0.3\n")
    assert list_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "in/a.tif"]
    assert [entry.gsd for entry in find_images(tmp_path)] == [None, 0.3]


@pytest.mark.parametrize(
    ("row", "problem"), [("b,0,", "gsd is 0"), ("a,2,val", "a is listed twice"), ("b,1,x", "split")]
)
def test_read_image_list_rejects_invalid_rows(tmp_path, row, problem):
    (tmp_path / "list.csv").write_text(f"image,gsd,split\na,1,val\n{row}\n")
    with pytest.raises(InputError, match=f"line 3: {problem}"):
        read_image_list(tmp_path / "list.csv")
