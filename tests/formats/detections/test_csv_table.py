import csv

import numpy as np
import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.csv_table import read_detections, write_detections
from ossd_jax.records import Detections

DETECTION = Detections(np.array([[1.5, 2, 30, 12, 1.5 * np.pi]]), np.array([0.75]), np.array([1]), np.array([0.5]))


def test_write_detections_formats_rows(tmp_path):
    write_detections(tmp_path / "a.csv", {"a.jpg": DETECTION, "b.jpg": Detections.empty()}, ["car", "bus"])
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "image,x,y,length,width,angle,score,class,front_score",
        "a.jpg,1.5,2.0,30.0,12.0,-90.0,0.75,bus,0.5",
    ]


def test_table_escapes_formulas_and_round_trips_names(tmp_path):
    names = ["=1+1.jpg", 'a,"b".jpg', "Straße.jpg"]
    write_detections(tmp_path / "a.csv", dict.fromkeys(names, DETECTION), ["car", "@bus"])
    first_row = next(csv.DictReader((tmp_path / "a.csv").read_text(encoding="utf-8").splitlines()))
    assert (first_row["image"], first_row["class"]) == ("'=1+1.jpg", "'@bus")
    table = read_detections(tmp_path / "a.csv")
    assert (list(table.images), table.class_names) == (names, ("@bus",))
    np.testing.assert_allclose(table.images[names[0]].boxes, [[1.5, 2, 30, 12, -np.pi / 2]])


def test_write_detections_leaves_ground_columns_empty_without_georeference(tmp_path):
    ground_boxes = {"a.tif": np.array([[11.5, 48.25, 359.999, 4, 2]])}
    write_detections(tmp_path / "a.csv", {"a.tif": DETECTION, "b.jpg": DETECTION}, ["car", "bus"], ground_boxes)
    assert [line.split(",", 9)[9] for line in (tmp_path / "a.csv").read_text().splitlines()] == [
        "lon,lat,bearing,length_m,width_m",
        "11.5,48.25,0.0,4.0,2.0",
        ",,,,",
    ]


def test_read_detections_requires_only_boxes_and_scores(tmp_path):
    (tmp_path / "a.csv").write_text("image,x,y,length,width,angle,score\na.jpg,1,2,3,4,5,0.25\n")
    assert read_detections(tmp_path / "a.csv").images["a.jpg"].scores.tolist() == [0.25]
    (tmp_path / "a.csv").write_text("image,x,y,length,width,angle\n")
    with pytest.raises(InputError, match="no column named score"):
        read_detections(tmp_path / "a.csv")
