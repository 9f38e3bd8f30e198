import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ossd_jax.errors import InputError
from ossd_jax.files import write_atomically
from ossd_jax.formats.labels import write_labels
from ossd_jax.formats.labels.common.directory_writer import write_directory
from ossd_jax.formats.manifest import MANIFEST_NAME
from ossd_jax.formats.overwrite import OutputPolicy, read_output_metadata
from ossd_jax.records import ImageEntry, Labels, LabelSet


def replace_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def write_output(path, text, **options):
    with OutputPolicy("test").protect([path], **options):
        replace_text(path, text)


def test_version_1_manifest_is_migrated(tmp_path):
    names = ("kept.txt", "stale.txt", "edited.txt")
    for name in names:
        (tmp_path / name).write_text("corrected" if name == "edited.txt" else "old")
    (tmp_path / MANIFEST_NAME).write_text(json.dumps(dict.fromkeys(names, hashlib.sha256(b"old").hexdigest())))
    for text in ("new", "newer"):
        write_directory(tmp_path, {"kept.txt": text})
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {
        "kept.txt": "newer",
        "edited.txt": "corrected",
    }
    with pytest.raises(InputError, match="was modified"):
        write_directory(tmp_path, {"edited.txt": "new"})


def test_corrupt_manifest_protects_outputs_and_accepts_new_records(tmp_path):
    write_output(tmp_path / "a.txt", "1")
    manifest_path = tmp_path / MANIFEST_NAME
    manifest_path.write_bytes(b'[1]\n\0\xff\n{"version": 3}' + manifest_path.read_bytes()[:-20])
    with pytest.raises(InputError, match="no record"):
        write_output(tmp_path / "a.txt", "2")
    for text in "12":
        write_output(tmp_path / "b.txt", text)
    assert (tmp_path / "b.txt").read_text() == "2"


def test_parallel_jobs_share_a_directory(tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(40)]
    with ThreadPoolExecutor(8) as executor:
        for text in "12":
            list(executor.map(write_output, paths, text * len(paths)))
    assert {path.read_text() for path in paths} == {"2"}


def test_manifest_is_compacted(tmp_path):
    write_output(tmp_path / "first.txt", "1")
    for index in range(250):
        write_output(tmp_path / "a.txt", str(index))
    assert len((tmp_path / MANIFEST_NAME).read_text().splitlines()) < 110
    write_output(tmp_path / "first.txt", "2")


def test_interrupted_write_does_not_block_the_next_run(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for path in paths:
        write_output(path, "old")
    with pytest.raises(KeyboardInterrupt), OutputPolicy("test").protect(paths):
        replace_text(paths[0], "new")
        raise KeyboardInterrupt
    for path in paths:
        write_output(path, "newer")
        assert path.read_text() == "newer"


def test_renamed_directory_keeps_its_records(tmp_path):
    write_output(tmp_path / "before/a.txt", "1", metadata={"min_score": 0.5})
    path = (tmp_path / "before").rename(tmp_path / "after") / "a.txt"
    assert read_output_metadata(path) == {"min_score": 0.5}
    path.write_text("edited")
    assert read_output_metadata(path) == {}


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_link_to_an_input_is_an_input(tmp_path, create_link):
    (tmp_path / "input.txt").write_text("1")
    create_link(tmp_path / "link.txt", tmp_path / "input.txt")
    with pytest.raises(InputError, match="is an input"):
        OutputPolicy("test", inputs=[tmp_path / "input.txt"], overwrite=True).check([tmp_path / "link.txt"])


@pytest.mark.parametrize("overwrite", [False, True])
def test_write_labels_keeps_a_backup_unless_overwrite_is_set(tmp_path, overwrite):
    (tmp_path / "coco.json").write_text("mine")
    labels = Labels(np.array([[9.0, 9, 8, 4, 0]]), np.zeros(1, int), np.ones(1, bool), np.zeros(1, bool))
    dataset = LabelSet([ImageEntry("a.png", tmp_path / "a.png")], [labels], ("car",))
    for _ in range(2):
        write_labels(dataset, tmp_path / "coco.json", overwrite=overwrite)
    assert len(json.loads((tmp_path / "coco.json").read_text())["annotations"]) == 1
    assert [path.read_text() for path in tmp_path.glob("*.bak")] == ([] if overwrite else ["mine"])
