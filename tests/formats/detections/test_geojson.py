import json
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import shapely

from ossd_jax.formats.detections.registry import write_result_file
from tests.raster_fixtures import make_rectangle, make_results, to_lonlat


def test_geojson_round_trips_through_gdal(tmp_path):
    path = tmp_path / "a.geojson"
    write_result_file(path, make_results([[100, 50, 24, 10, 0]], name='"ü".tif'))
    metadata, _, geometry, columns = pyogrio.raw.read(path)
    row = {name: column[0] for name, column in zip(metadata["fields"], columns, strict=True)}
    shape = shapely.from_wkb(geometry[0])
    assert metadata["crs"] == "EPSG:4326" and "crs" not in json.loads(path.read_bytes())
    assert shape.exterior.is_ccw
    np.testing.assert_allclose(
        shape.exterior.coords[:4], to_lonlat(make_rectangle(112, 55, 88, 45))[[0, 3, 2, 1]], 0, 2e-8
    )
    assert (row["image"], row["class"], row["score"], row["front_score"]) == ('"ü".tif', "small_vehicle", 0.75, 0.625)
    # The meridian convergence, to first order.
    assert row["bearing"] == pytest.approx(90 + (row["lon"] - 9) * np.sin(np.radians(row["lat"])), abs=0.02)
    assert (row["length_m"], row["width_m"]) == pytest.approx((4.8, 2), abs=0.002)


def test_geojson_without_detections_is_an_empty_layer(tmp_path):
    write_result_file(tmp_path / "a.geojson", make_results([]))
    assert pyogrio.read_info(tmp_path / "a.geojson")["features"] == 0


def test_geojson_writes_style_sidecar_unless_it_exists(tmp_path):
    write_result_file(tmp_path / "a.geojson", make_results([]))
    assert ElementTree.parse(tmp_path / "a.qml").find("renderer-v2") is not None
    (tmp_path / "a.qml").write_text("mine")
    write_result_file(tmp_path / "a.geojson", make_results([]))
    assert (tmp_path / "a.qml").read_text() == "mine"
