from pathlib import Path

import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels.common import directory_writer
from ossd_jax.formats.labels.common.directory_writer import create_unique_stems, write_directory
from ossd_jax.records import ImageEntry


def read_directory(path):
    return {file.name: file.read_text() for file in path.rglob("[!.]*") if file.is_file()}


def test_write_directory_replaces_only_files_that_it_wrote(write_file, tmp_path):
    write_directory(tmp_path, {"in/a.txt": "1", "stale.txt": "1", "edited.txt": "1"})
    write_file("mine.txt", "mine")
    write_file("edited.txt", "corrected")
    write_directory(tmp_path, {"in/a.txt": "2"})
    assert read_directory(tmp_path) == {"a.txt": "2", "mine.txt": "mine", "edited.txt": "corrected"}


@pytest.mark.parametrize("name", ["b.txt", "c.txt"])
def test_write_directory_aborts_on_edited_or_unknown_file(write_file, tmp_path, name):
    write_directory(tmp_path, {"a.txt": "1", "b.txt": "1"})
    write_file(name, "mine")
    before = read_directory(tmp_path)
    with pytest.raises(InputError, match=f"{name}: .*pass --overwrite"):
        write_directory(tmp_path, {"a.txt": "2", name: "2"})
    assert read_directory(tmp_path) == before


def test_write_directory_changes_nothing_on_failure(tmp_path, monkeypatch):
    write_directory(tmp_path, {"a.txt": "1", "b.txt": "1"})
    stage_file = directory_writer._stage_file

    def stage_file_until_disk_full(content, staged_path, target_path):
        stage_file(content, staged_path, target_path)
        if target_path.name == "b.txt":
            raise OSError("No space left on device")

    monkeypatch.setattr(directory_writer, "_stage_file", stage_file_until_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_directory(tmp_path, {"a.txt": "2", "b.txt": "2"})
    assert read_directory(tmp_path) == {"a.txt": "1", "b.txt": "1"}
    assert not list(tmp_path.glob(".partial*"))


def test_write_directory_preserves_existing_image(write_file, tmp_path):
    image = write_file("images/a.png", "pixels")
    write_directory(tmp_path, {"images/a.png": image})
    write_directory(tmp_path, {})
    assert (image.is_symlink(), image.read_text()) == (False, "pixels")


def test_create_unique_stems_separates_duplicate_names():
    images = [ImageEntry(name, Path(name)) for name in ("x/a.png", "y/A.png", "y/a.jpg", "b.png")]
    assert create_unique_stems(images) == ["x_a", "y_A", "y_a_2", "b"]
