import contextlib
import csv
import dataclasses
import json
import shutil
import sqlite3

import numpy as np
import pytest
import shapely
import shapely.affinity

import ossd_jax
from ossd_jax.formats.detections.registry import write_result_file
from ossd_jax.formats.geopackage_tables import compute_layer_checksum
from ossd_jax.formats.labels import read_labels
from ossd_jax.formats.vector_layers import reproject_shapes
from tests import raster_fixtures
from tests.layer_fixtures import read_layer, write_layer
from tests.raster_fixtures import EAST, NORTH, make_rectangle, to_lonlat

BOXES = [(50, 50, 22, 9, 0.3), (100, 60, 50, 12, 2.0), (150, 200, 22, 9, -2.5), (250, 100, 22, 9, 3.0)]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def get_numbers(rows, *names):
    return np.array([[float(row[name] or "nan") for name in names] for row in rows])


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A raster whose left 300 pixels were searched, and the zones West, East (half searched) and Outside."""
    monkeypatch.chdir(tmp_path)
    pixels = raster_fixtures.draw_boxes_image((400, 300), BOXES)
    raster = raster_fixtures.write_raster(tmp_path / "a.tif", pixels, raster_fixtures.create_utm_transform())
    rings = [make_rectangle(left, 0, left + 200, 300) for left in (0, 200, 600)]
    raster_fixtures.write_polygons(
        tmp_path / "zones.geojson", rings, [{"name": n} for n in ("West", "East", "Outside")]
    )
    results = raster_fixtures.make_results(BOXES, path=raster)
    searched_area = shapely.Polygon(to_lonlat(make_rectangle(0, 0, 300, 300)))
    image = dataclasses.replace(results.images[0], searched_area=searched_area)
    return dataclasses.replace(results, images=[image], min_score=0.5)


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".csv", ".shp", ".kml", ".parquet"])
def test_count_reads_every_output_without_its_raster(ossd, site, tmp_path, suffix):
    write_result_file(tmp_path / f"in{suffix}", site)
    write_result_file(tmp_path / "expected.csv", site)
    (tmp_path / "a.tif").unlink()
    result = ossd("count", f"in{suffix}", "--zones=zones.geojson", "--output=out.csv", "--output=out.html")
    assert (result.status, result.err) == (0, "") and result.out.startswith("4 vehicles, 3 zones")
    zones = read_rows(tmp_path / "out.zones.csv")
    assert [(row["vehicles"], row["searched_share"]) for row in zones] == [("3", "1.0"), ("1", "0.5"), ("", "0.0")]
    actual, expected = read_rows(tmp_path / "out.csv"), read_rows(tmp_path / "expected.csv")
    assert [row.pop("zone") for row in actual] == ["West", "West", "West", "East"]
    assert list(actual[0]) == list(expected[0])
    names = [name for name in expected[0] if name not in ("image", "class")]
    np.testing.assert_allclose(get_numbers(actual, *names), get_numbers(expected, *names), atol=0.05)


def write_edited_layer(path, crs, **options):
    """Moves vehicle 0, rotates 1 and 2, reverses the bearing of 3, and adds four vehicles with null fields."""
    shapes, columns, source_crs = read_layer("in.gpkg", "vehicles")
    shapes[0] = shapely.affinity.translate(shapes[0], 40, -2)
    shapes[1] = shapely.affinity.rotate(shapes[1], -120, "centroid")
    shapes[2] = shapely.affinity.rotate(shapes[2], 180, "centroid")
    columns["bearing"][3] = (columns["bearing"][3] + 180) % 360
    columns["note"] = ["=moved"]
    cars = [shapely.box(EAST + x, NORTH - 52, EAST + x + 4.5, NORTH - 50) for x in (2, 10, 20)]
    shapes += [cars[0], shapely.MultiPolygon(cars[1:]), None, shapely.Point(EAST + 45, NORTH - 50)]
    return write_layer(path, reproject_shapes(np.array(shapes), source_crs, crs), columns, crs, **options)


@pytest.mark.parametrize("name, crs", [("edited.gpkg", "EPSG:3857"), ("edited.geojson", "EPSG:4326")])
def test_count_takes_edited_geometry_over_stale_fields(ossd, site, tmp_path, name, crs):
    write_result_file(tmp_path / "in.gpkg", site)
    write_edited_layer(tmp_path / name, crs)
    result = ossd("count", name, "--zones=zones.geojson", "--output=out.csv")
    assert result.status == 0 and "starting with feature 7" in result.err and "full extent" in result.err
    counts = get_numbers(read_rows(tmp_path / "out.zones.csv")[:2], "vehicles", "unclassified")
    assert counts.tolist() == [[5, 3], [3, 1]]
    rows = read_rows(tmp_path / "out.csv")
    boxes = get_numbers(rows, "x", "y", "length", "width", "angle") * [1, 1, 1, 1, np.pi / 180]
    expected = np.array(BOXES)
    expected[0, :2] += [200, 10]
    expected[1:, 4] += np.radians([120, 180, 180])
    raster_fixtures.assert_same_boxes(boxes[:4], expected, tolerance_pixels=0.05)
    np.testing.assert_allclose(boxes[4:, :2], [[21.25, 255], [61.25, 255], [111.25, 255], [225, 250]], atol=0.05)
    assert [row["note"] for row in rows] == ["'=moved"] + [""] * 7


def test_edited_layer_and_its_recount_give_the_same_labels(ossd, site, tmp_path):
    write_result_file(tmp_path / "in.gpkg", site)
    write_edited_layer(tmp_path / "edited.gpkg", "EPSG:3857")
    assert ossd("count", "edited.gpkg", "--zones=zones.geojson", "--output=out.gpkg").status == 0
    for name in ("edited.gpkg", "out.gpkg"):
        (labels,) = read_labels(tmp_path / name).labels
        assert labels.front_known.tolist() == [False, False, True, True] + [False] * 4
        assert labels.ignore.tolist() == [False] * 4 + [True] * 4
        np.testing.assert_allclose(labels.boxes[0], [250, 60, 22, 9, 0.3], atol=0.02)


def test_labels_find_the_stored_raster_and_ignore_unsearched_imagery(site, tmp_path):
    (tmp_path / "downloads").mkdir()
    write_result_file(tmp_path / "downloads/reviewed.geojson", site)
    (labels,) = read_labels(tmp_path / "downloads/reviewed.geojson").labels
    raster_fixtures.assert_same_boxes(labels.boxes[~labels.ignore], BOXES, tolerance_pixels=0.05)
    np.testing.assert_allclose(labels.boxes[labels.ignore], [[350, 150, 100, 300, 0]], atol=8)


@pytest.mark.parametrize("is_copy", [False, True])
def test_count_into_its_geopackage_replaces_only_the_zone_counts(ossd, site, tmp_path, is_copy):
    write_result_file(tmp_path / "in.gpkg", site)
    assert ossd("count", "in.gpkg", "--zones=zones.geojson", "--output=in.gpkg").status == 0
    path = shutil.copy(tmp_path / "in.gpkg", tmp_path / "copy.gpkg") if is_copy else tmp_path / "in.gpkg"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM vehicles WHERE fid = 1")
    checksum = compute_layer_checksum(path, "vehicles")
    assert ossd("count", path, "--zones=zones.geojson", f"--output={path}").status == 0
    assert compute_layer_checksum(path, "vehicles") == checksum
    np.testing.assert_equal(read_layer(path, "vehicle_counts")[1]["vehicles"], [2, 1, np.nan])


def test_count_keeps_edited_zone_counts(ossd, site, tmp_path):
    write_result_file(tmp_path / "in.gpkg", site)
    arguments = ("count", "in.gpkg", "--zones=zones.geojson", "--output=in.gpkg")
    assert ossd(*arguments).status == 0
    with contextlib.closing(sqlite3.connect("in.gpkg")) as database, database:
        database.execute("DELETE FROM vehicle_counts WHERE fid = 3")
    assert "was modified" in ossd(*arguments).err
    assert ossd(*arguments, "--overwrite").status == 0


def test_count_without_metadata_or_raster_counts_all_zones(ossd, site, tmp_path):
    """Release 0.1.0 stored no metadata."""
    write_result_file(tmp_path / "in.geojson", site)
    features = json.loads((tmp_path / "in.geojson").read_text())["features"]
    (tmp_path / "old.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    (tmp_path / "a.tif").unlink()
    outputs = [f"--output=out{suffix}" for suffix in (".gpkg", ".html", ".shp", ".geojson", ".csv")]
    result = ossd("count", "old.geojson", "--zones=zones.geojson", *outputs)
    assert result.status == 0 and "all ground counts as searched" in result.err
    assert read_layer("out.gpkg", "vehicle_counts")[1]["vehicles"] == [3, 1, 0]
    assert read_layer("out.gpkg", "vehicles")[1]["x"] == [box[0] for box in BOXES]
    assert len(ossd_jax.count_vehicles("out.csv")) == 4


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".csv", ".shp", ".kml", ".parquet"])
def test_count_vehicles_reads_a_layer_with_no_vehicle(site, tmp_path, suffix):
    image = dataclasses.replace(site.images[0], detections=site.images[0].detections[:0])
    write_result_file(tmp_path / f"in{suffix}", dataclasses.replace(site, images=[image]))
    results = ossd_jax.count_vehicles(f"in{suffix}", zones="zones.geojson")
    assert results.detection_results.zones.attributes["vehicles"] == [0, 0, None]


def test_count_vehicles_applies_area_and_min_score(site, tmp_path):
    site.images[0].detections.scores[0] = 0.55
    write_result_file(tmp_path / "in.gpkg", site)
    area = raster_fixtures.write_polygons(tmp_path / "area.geojson", [make_rectangle(0, 0, 200, 150)])
    table = ossd_jax.count_vehicles("in.gpkg", zones="zones.geojson", area=area, min_score=0.6).to_zone_table()
    assert (table["vehicles"][0], table["searched_share"].tolist()) == (1, [0.5, 0, 0])


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["in.geojson"], "--output is required"),
        (["missing.gpkg", "--output=o.csv"], "missing.gpkg: no such file"),
        (["zones.geojson", "--output=o.csv"], "are not vehicles"),
        (["a.tif", "--output=o.csv"], "a.tif: not a vector layer"),
        (["in.geojson", "--output=o.csv", "--output=in.geojson", "--overwrite"], "is an input"),
        (["in.geojson", "--output=o.csv", "--min_score=2"], "min_score must be from 0 to 1"),
        (["lines.gpkg", "--output=o.csv"], "feature 1 is a line"),
        (["null.gpkg", "--output=o.csv"], "no feature has a readable geometry"),
    ],
)
def test_count_rejects_invalid_arguments(ossd, site, tmp_path, arguments, message):
    write_result_file(tmp_path / "in.geojson", site)
    write_layer("lines.gpkg", [shapely.LineString([(11, 48), (11, 48.0001)])], {}, "EPSG:4326")
    write_layer("null.gpkg", [None], {}, "EPSG:4326")
    result = ossd("count", *arguments)
    assert result.status == 1 and message in result.err and not (tmp_path / "o.csv").exists()
