import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels

HEADER = "@CATEGORY:GENERAL\n@IMAGE:a.JPG\n# format: id type center.x center.y size.width size.height angle\n"


def test_dlr_reads_half_sizes_and_counter_clockwise_angles(write_file, get_rows):
    dataset = read_labels(write_file("a_pkw.samp", HEADER + "0 10 100 200 20 8 90\n1 16 5 6 22 9 -30\n"))
    assert get_rows(dataset) == [(100, 200, 40, 16, 270, "car", True, False), (5, 6, 44, 18, 30, "van", True, False)]


def test_dlr_joins_files_and_warns_about_skipped_boxes(write_file, tmp_path):
    write_file("a_pkw.samp", HEADER + "0 10 1 2 20 8 0\n1 10 1 2 0 0 0\n")
    write_file("a_bus.samp", HEADER + "0 30 1 2 40 9 0\n")
    write_file("a_dashed_line.samp", HEADER + "0 110 1 2 9 1 0\n")
    dataset = read_labels(tmp_path)
    assert [len(labels) for labels in dataset.labels] == [2]
    assert "a_dashed_line.samp, line 4" in dataset.notes[0]
    assert "a_pkw.samp, line 5" in dataset.notes[1]


def test_dlr_requires_image_header(write_file):
    with pytest.raises(InputError, match="no @IMAGE"):
        read_labels(write_file("a.samp", "0 10 1 2 20 8 0\n"))


def test_dlr_real_labels_match_published_counts(shared):
    dataset = read_labels(shared / "data/dlr")
    counts = {"train": 0, "test": 0}
    for entry, labels in zip(dataset.images, dataset.labels, strict=True):
        counts[entry.split] += len(labels)
    assert counts == {"train": 3504, "test": 5928}
    assert {entry.gsd for entry in dataset.images} == {0.13}
