import contextlib
import sqlite3

import numpy as np
import pyogrio
import pytest
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.registry import write_result_file
from ossd_jax.formats.vector_layers import Polygons
from tests.raster_fixtures import EAST, NORTH, make_rectangle, make_results, to_lonlat

CAR = [100, 50, 24, 10, 0]


def write_user_layer(path, layer):
    geometry, fields = shapely.to_wkb([shapely.Point(1, 2)]), [np.array(["mine"], object)]
    pyogrio.raw.write(path, geometry, fields, ["name"], layer=layer, geometry_type="Point", crs="EPSG:4326")


def run_query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


def test_geopackage_uses_raster_crs(tmp_path):
    write_result_file(tmp_path / "a.gpkg", make_results([CAR]))
    metadata, _, geometry, _ = pyogrio.raw.read(tmp_path / "a.gpkg", layer="vehicles")
    assert metadata["crs"] == "EPSG:32632"
    expected = shapely.box(EAST + 17.6, NORTH - 11, EAST + 22.4, NORTH - 9)
    assert shapely.hausdorff_distance(shapely.from_wkb(geometry[0]), expected) < 1e-3
    rows = run_query(tmp_path / "a.gpkg", "SELECT image, class, score, length_m FROM vehicles")
    assert rows == [("a.tif", "small_vehicle", 0.75, 4.8)]


def test_geopackage_rerun_replaces_only_vehicle_layer(tmp_path):
    path = tmp_path / "a.gpkg"
    write_user_layer(path, "trees")
    for count in (3, 0, 2):
        write_result_file(path, make_results([CAR] * count))
        assert pyogrio.read_info(path, layer="vehicles")["features"] == count
    assert pyogrio.raw.read(path, layer="trees")[3][0].tolist() == ["mine"]
    assert run_query(path, "SELECT f_table_name, useAsDefault FROM layer_styles") == [("vehicles", 1)]


@pytest.mark.parametrize("case, message", [("layer", "no record"), ("open", "open in"), ("text", "no record")])
def test_geopackage_is_unchanged_on_conflict(tmp_path, case, message):
    path = tmp_path / "a.gpkg"
    write_user_layer(path, "Vehicles" if case == "layer" else "trees")
    if case == "text":
        path.write_text("notes")
    with contextlib.closing(sqlite3.connect(path)) as other_program:
        if case == "open":
            other_program.executescript("PRAGMA journal_mode = WAL; CREATE TABLE edits (x)")
        before = path.read_bytes()
        with pytest.raises(InputError, match=message):
            write_result_file(path, make_results([CAR]))
        assert path.read_bytes() == before


def test_geopackage_keeps_types_of_zone_fields_with_reserved_names(tmp_path):
    shapes = np.array([shapely.Polygon(to_lonlat(make_rectangle(0, 0, 9, 9)))] * 2)
    zones = Polygons(shapes, {"fid": [7, 7], "geom": ["a", None], "vehicles": [None, 3], "share": [1, 0.5]})
    write_result_file(tmp_path / "a.gpkg", make_results([CAR], zones=zones))
    rows = run_query(tmp_path / "a.gpkg", "SELECT fid, geom, vehicles, share FROM vehicle_counts")
    assert repr(rows) == "[(7, 'a', None, 1.0), (7, None, 3, 0.5)]"
