import math

import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels.native_csv import read_label_csv, write_label_csv

HEADER = "image,x,y,length,width,angle"


def test_csv_reads_defaults_degrees_and_background(tmp_path):
    (tmp_path / "labels.csv").write_text(f"{HEADER}\nin/a.png,1,2,30,10,270\nin\\a.png,3,4,30,10,0\n")
    (tmp_path / "images.csv").write_text("image,gsd\nb.png,0.1\nin/a.png,0.2\n")
    dataset = read_label_csv(tmp_path / "labels.csv")
    assert [(entry.name, entry.gsd) for entry in dataset.images] == [("b.png", 0.1), ("in/a.png", 0.2)]
    assert [len(labels) for labels in dataset.labels] == [0, 2]
    assert dataset.labels[1].boxes[0] == pytest.approx([1, 2, 30, 10, -math.pi / 2])
    assert (dataset.class_names, dataset.labels[1].front_known.tolist()) == (("vehicle",), [True, True])


def test_csv_fronts_are_unknown_for_detections(tmp_path):
    (tmp_path / "a.csv").write_text(f"{HEADER},score\na.png,1,2,30,10,0,0.5\n")
    assert read_label_csv(tmp_path / "a.csv").labels[0].front_known.tolist() == [False]


def test_csv_rejects_negative_size(tmp_path):
    (tmp_path / "a.csv").write_text(f"{HEADER}\na.png,1,2,30,-10,0\n")
    with pytest.raises(InputError, match="line 2: a length or width is negative"):
        read_label_csv(tmp_path / "a.csv")


def test_csv_writer_ignores_unrelated_image_list(tmp_path):
    (tmp_path / "a.csv").write_text(f"{HEADER}\na.png,1,2,30,10,0\n")
    dataset = read_label_csv(tmp_path / "a.csv")
    (tmp_path / "images.csv").write_text("image\nother.png\n")
    write_label_csv(dataset, tmp_path / "labels.csv")
    assert (tmp_path / "images.csv").read_text() == "image\nother.png\n"
    assert [entry.name for entry in read_label_csv(tmp_path / "labels.csv").images] == ["a.png"]


def test_csv_total_row_is_not_a_box(tmp_path):
    (tmp_path / "a.csv").write_text(f"{HEADER}\ntotal.png,1,2,9,4,5\nTotal,1,2,9,4,5\n")
    assert [entry.name for entry in read_label_csv(tmp_path / "a.csv").images] == ["total.png"]


@pytest.mark.parametrize(
    ("angles", "expected"),
    [
        (range(0, 180, 15), False),
        (range(-90, 91, 15), False),
        (range(0, 360, 30), True),
        ([0, 180] * 6, True),
        ([10, 20, 30], True),
    ],
)
def test_csv_fronts_are_unknown_if_angles_lie_in_a_half_circle(tmp_path, angles, expected):
    path = tmp_path / "a.csv"
    path.write_text("image,x,y,length,width,angle\n" + "".join(f"a.png,1,2,9,4,{angle}\n" for angle in angles))
    assert read_label_csv(path).labels[0].front_known.tolist() == [expected] * len(angles)
    path.write_text(
        "image,x,y,length,width,angle,front_known\n" + "".join(f"a,1,2,9,4,{angle},1\n" for angle in angles)
    )
    assert read_label_csv(path).labels[0].front_known.all()
