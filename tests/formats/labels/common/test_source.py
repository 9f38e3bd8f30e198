import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels

LINE = "10 30 10 20 50 20 50 30 car 0\n"


@pytest.mark.parametrize(
    ("labels", "image"),
    [
        ("é b.TXT", "É B.PNG"),
        ("labelTxt/a.b.txt", "images/a.b.jpg"),
        ("labels/train/a.txt", "Images/train/a.tif"),
        ("labels/a.txt", "a.png"),
        ("a.txt", "images/a.png"),
    ],
)
def test_source_finds_image_from_directory_file_or_relative_path(write_file, tmp_path, monkeypatch, labels, image):
    file = write_file(labels, LINE)
    image = write_file(image, (8, 8))
    monkeypatch.chdir(file.parent)
    for path in (tmp_path, file, file.relative_to(file.parent)):
        assert [entry.path.resolve() for entry in read_labels(path).images] == [image]


def test_source_does_not_use_image_of_another_split(write_file, tmp_path):
    write_file("train/labelTxt/a.txt", LINE)
    write_file("val/images/a.png", (8, 8))
    assert not read_labels(tmp_path).images[0].path.exists()


def test_source_searches_the_images_directory(write_file, tmp_path):
    image = write_file("far/away/a.png", (8, 8))
    assert read_labels(write_file("set/a.txt", LINE), images=image.parent).images[0].path == image


def test_source_rejects_ambiguous_image(write_file):
    write_file("a.png", (8, 8))
    write_file("a.jpg", (8, 8))
    with pytest.raises(InputError, match=r"could be a\.jpg or a\.png"):
        read_labels(write_file("a.txt", LINE))


def test_source_lists_images_with_empty_or_missing_label_file(write_file, tmp_path):
    for name in "abc":
        write_file(f"{name}.png", (8, 8))
    write_file("a.txt", LINE)
    write_file("b.txt", "")
    dataset = read_labels(tmp_path)
    assert [len(labels) for labels in dataset.labels] == [1, 0, 0]
    assert [entry.has_label_file for entry in dataset.images] == [True, True, False]
    assert "no label file: 1 (c.png)" in dataset.notes[-1]
