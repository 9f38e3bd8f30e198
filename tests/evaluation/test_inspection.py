import numpy as np
import pytest
from PIL import Image, ImageDraw

from ossd_jax.evaluation.inspection import inspect_labels
from ossd_jax.formats.rasters.images import open_image
from ossd_jax.records import ImageEntry, Labels, LabelSet
from ossd_jax.reports.contact_sheet import extract_aligned_crop
from ossd_jax.reports.inspection_page import count_heading_sectors
from ossd_jax.reports.inspection_tables import create_class_table, create_split_table


def make_labels(*boxes, known=True):
    count = len(boxes)
    return Labels(
        np.reshape(boxes, (-1, 5)).astype(float), np.zeros(count, int), np.full(count, known), np.zeros(count, bool)
    )


def test_inspection_counts_boxes_and_sizes_of_valid_dataset(tmp_path):
    images = [ImageEntry(name, tmp_path / name, 0.2, split="train") for name in ("a.png", "b.png")]
    for entry in images:
        Image.new("RGB", (100, 100)).save(entry.path)
    inspection = inspect_labels(
        LabelSet(images, [make_labels([50, 50, 20, 8, 1], [9, 9, 30, 12, 2]), make_labels()], ("car",))
    )
    assert inspection.problems == []
    assert create_split_table(inspection).rows == [["train", 2, 1, 2, "0.2 to 0.2", 0]]
    assert create_class_table(inspection).rows == [["car", 2, 2, 0, "25.0 x 10.0", "5.0 x 2.0"]]


def test_inspection_locates_each_problem(tmp_path):
    for name in ("a.png", "copy.png"):
        Image.new("RGB", (100, 100)).save(tmp_path / name)
    (tmp_path / "corrupt.png").write_text("not an image")
    images = [
        ImageEntry("a.png", tmp_path / "a.png", 20, "north", "train"),
        ImageEntry("copy.png", tmp_path / "copy.png", None, "north", "test", (50, 50)),
        *(ImageEntry(name, tmp_path / name) for name in ("corrupt.png", "missing.png")),
    ]
    boxes = make_labels([1, 1, 0, 0, 0], [200, 2, 20, 8, 0], [3, 3, 20, 8, 0], [3, 3, 20, 8, np.pi], [4, 4, 8, 20, 0])
    problems = dict(inspect_labels(LabelSet(images, [boxes, *[make_labels()] * 3], ("Big car", "big_car"))).problems)
    assert "corrupt.png" in problems.pop("images that cannot be read")[0]
    assert "50 x 50" in problems.pop("images of another size than their labels state")[0]
    assert problems == {
        "missing images": ["missing.png"],
        "images in two splits": ["a.png (train), copy.png (test)"],
        "scenes in two splits": ["north"],
        "empty boxes": ["a.png at (1, 1)"],
        "boxes outside their image": ["a.png at (200, 2)"],
        "duplicate boxes": ["a.png at (3, 3)"],
        "boxes whose front is a long side": ["a.png at (4, 4)"],
        "implausible box sizes, so the gsd may be wrong": ["the median length is 400 m"],
        "classes that differ only in case or punctuation": ["Big car, big_car"],
    }


def test_inspection_reports_missing_annotations(tmp_path):
    images = [ImageEntry(name, tmp_path / name, has_label_file=name == "a.png") for name in ("a.png", "b.png")]
    for entry in images:
        Image.new("RGB", (100, 100)).save(entry.path)
    boxes = make_labels([50, 50, 20, 8, 0], [20, 20, 20, 8, np.pi / 2], known=False)
    inspection = inspect_labels(LabelSet(images, [boxes, make_labels()], ("car",), classless_boxes=("a.png",)))
    assert dict(inspection.problems) == {
        "sources with axis-aligned boxes": ["all 2 boxes"],
        "images with no label file": ["b.png"],
        "boxes with no class": ["a.png"],
    }
    assert inspection.fatal_problems == []


@pytest.mark.parametrize(("valid_count", "expected"), [(40, []), (10, ["boxes whose front is a long side"])])
def test_box_defect_is_fatal_only_if_widespread(tmp_path, valid_count, expected):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    boxes = make_labels(*([x, 20, 8, 20, 1] for x in range(6)), *([x, 50, 20, 8, 1] for x in range(valid_count)))
    inspection = inspect_labels(LabelSet([ImageEntry("a.png", tmp_path / "a.png")], [boxes], ("car",)))
    assert len(inspection.problems) == 1
    assert [problem.description for problem in inspection.fatal_problems] == expected


@pytest.mark.parametrize("length", [60, 400])
@pytest.mark.parametrize("degrees", [0, 90, 215])
def test_aligned_crop_faces_right_and_is_not_flipped(tmp_path, degrees, length):
    unrotated = Image.new("RGB", (600, 600))
    ImageDraw.Draw(unrotated).rectangle(
        [300, 300 - length / 5, 300 + length / 2, 300], "red"
    )  # Its front left quarter.
    unrotated.rotate(-degrees).save(tmp_path / "a.png")
    cell, _ = extract_aligned_crop(
        open_image(tmp_path / "a.png"), np.array([300, 300, length, length * 0.4, np.radians(degrees)])
    )
    rows, columns = np.nonzero(cell[..., 0] > 128)
    assert [columns.min(), columns.max(), rows.min(), rows.max()] == pytest.approx([60, 102, 19, 36], abs=2)


def test_heading_sectors_split_an_axis_between_both_ends():
    down = [0, 0, 20, 8, np.pi / 2]
    known, unknown = count_heading_sectors(Labels.concatenate([make_labels(down), make_labels(down, known=False)]))
    assert (np.flatnonzero(known).tolist(), unknown[[6, 18]].tolist(), unknown.sum()) == ([6], [0.5, 0.5], 1)
