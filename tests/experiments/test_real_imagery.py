import csv

import numpy as np


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_detect_finds_cars_in_real_orthophotos(ossd, shared, tmp_path):
    result = ossd("detect", shared / "data/ortho", f"--output={tmp_path / 'a.csv'}")
    assert result.status == 1 and "swiss_50cm.tif: at 0.5 m per pixel" in result.err
    rows = read_rows(tmp_path / "a.csv")
    for name, min_count in (("drone_utm.tif", 8), ("vegas_wgs84.tif", 80)):
        cars = [row for row in rows if row["image"].endswith(name) and row["class"] == "small_vehicle"]
        assert len(cars) >= min_count and 3.8 < np.median([float(row["length_m"]) for row in cars]) < 6


def test_detect_normalizes_dark_satellite_scene_by_default(ossd, shared, tmp_path):
    path = shared / "data/ortho/vegas_wgs84.tif"
    zones = shared / "cases/vegas_zones.geojson"
    assert ossd("detect", path, f"--zones={zones}", f"--output={tmp_path / 'a.csv'}").status == 0
    assert ossd("detect", path, "--nonormalize", f"--output={tmp_path / 'b.csv'}").status == 0
    assert len(read_rows(tmp_path / "a.csv")) >= 390
    assert len(read_rows(tmp_path / "b.csv")) < 300
    (main_lot,) = [row for row in read_rows(tmp_path / "a.zones.csv") if "Main lot" in row.values()]
    assert int(main_lot["vehicles"]) >= 230
