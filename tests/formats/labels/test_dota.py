import numpy as np
import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels, write_labels

HEADER = "imagesource:GoogleEarth\ngsd:0.25\n"
FACING_LEFT = "10 30 10 20 50 20 50 30"
LONG_EDGE_FIRST = "10 20 50 20 50 30 10 30"


def test_dota_first_edge_is_front_with_imagesource_header(write_file, get_rows):
    dataset = read_labels(write_file("a.txt", f"{HEADER}{FACING_LEFT} small-vehicle 1\n"))
    assert get_rows(dataset) == [(30, 25, 40, 10, 180, "small-vehicle", True, True)]
    assert dataset.images[0].gsd == 0.25


@pytest.mark.parametrize(
    "text", [f"{FACING_LEFT} car 0", f"{HEADER}{LONG_EDGE_FIRST} car 0", f"{HEADER}{FACING_LEFT} tennis-court 0"]
)
def test_dota_front_is_unknown_without_evidence(write_file, get_rows, text):
    (row,) = get_rows(read_labels(write_file("a.txt", text)))
    assert (row[:5], row[6]) == ((30, 25, 40, 10, 0), False)


def test_dota_accepts_spaces_in_class_and_missing_difficult(write_file, get_rows):
    dataset = read_labels(write_file("a.txt", f"gsd:null\n{FACING_LEFT} small vehicle 1\n{FACING_LEFT} bus\n"))
    assert [(row[5], row[7]) for row in get_rows(dataset)] == [("small vehicle", True), ("bus", False)]


@pytest.mark.parametrize(
    "line", ["1 2 3 4 5 6 7 car 0", f"{FACING_LEFT} 9 car 0", f"{FACING_LEFT}", "1 2 3 4 5 6 7 nan car 0", "oops"]
)
def test_dota_reports_file_and_line_of_malformed_line(write_file, tmp_path, line):
    write_file("a.txt", f"{FACING_LEFT} car 0\n")
    write_file("b.txt", f"{HEADER}{FACING_LEFT} car 0\n\n{line}\n")
    with pytest.raises(InputError, match=r"b\.txt, line 5: "):
        read_labels(tmp_path)


def test_dota_writers_produce_expected_text(write_file, tmp_path):
    table = write_file(
        "in.csv", "image,x,y,length,width,angle,score,class,front_known\na.png,30,25,40,10,180,0.5,big car,1\n"
    )
    for format in ("dota", "dota_task1"):
        write_labels(read_labels(table), tmp_path / format, format=format)
    corners = " ".join(f"{value}.000" for value in FACING_LEFT.split())
    assert (tmp_path / "dota/labelTxt/a.txt").read_text().splitlines()[2:] == [f"{corners} big-car 0"]
    assert (tmp_path / "dota_task1/Task1_big-car.txt").read_text() == f"a 0.500000 {corners}\n"


def test_dota_batches_preserve_order_and_line_numbers(write_file, tmp_path):
    lines = [f"{x} 0 {x} 2 {x + 8} 2 {x + 8} 0 car 0\n" for x in range(3000)]
    write_file("a.txt", "".join(lines[:1500]))
    write_file("b.txt", "".join(lines[1500:]))
    assert [x for labels in read_labels(tmp_path).labels for x in labels.boxes[:, 0]] == list(range(4, 3004))
    write_file("b.txt", "".join(lines[1500:]).replace("2600 0 2600", "2600 O 2600"))
    with pytest.raises(InputError, match=r"b\.txt, line 1101: y1 is 'O'"):
        read_labels(tmp_path)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_dota_fronts_are_unknown_if_corners_are_sorted_by_position(write_file, compute_corners, is_sorted):
    lines = []
    for degrees in range(5, 360, 30):
        corners = compute_corners(100, 100, 40, 16, degrees)
        start = corners.sum(axis=1).argmin() if is_sorted else 0
        lines.append(" ".join(map(str, np.roll(corners, -start, axis=0).ravel())) + " small-vehicle 0\n")
    dataset = read_labels(write_file("a.txt", HEADER + "".join(lines)))
    assert dataset.labels[0].front_known.tolist() == [not is_sorted] * 12
    assert any("half circle" in note for note in dataset.notes) == is_sorted


def test_dota_writer_keeps_one_way_fronts_and_uses_dota_class_names(write_file, tmp_path):
    lines = "".join(f"a.png,30,25,40,10,{degrees},small_vehicle,1\n" for degrees in range(12))
    dataset = read_labels(write_file("in.csv", "image,x,y,length,width,angle,class,front_known\n" + lines))
    write_labels(dataset, tmp_path / "dota", format="dota")
    actual = read_labels(tmp_path / "dota")
    assert actual.class_names == ("small-vehicle",) and actual.labels[0].front_known.all()
    write_labels(dataset, tmp_path / "results", format="dota_task1")
    assert (tmp_path / "results/Task1_small-vehicle.txt").is_file()
