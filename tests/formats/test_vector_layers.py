import json

import numpy as np
import pyogrio
import pytest
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.vector_layers import read_polygons
from tests.raster_fixtures import EAST, NORTH, UTM, make_rectangle, write_polygons

SQUARE = shapely.box(EAST, NORTH - 20, EAST + 20, NORTH)


def write_layer(path, layer=None, name="Süd"):
    geometry, fields = shapely.to_wkb([SQUARE]), [np.array([name], object)]
    pyogrio.raw.write(path, geometry, fields, ["name"], layer=layer, geometry_type="Polygon", crs="EPSG:32632")
    return path


def test_read_polygons_reprojects_geojson_and_keeps_attributes(tmp_path):
    properties = [{"name": "007", "bays": 12, "paid": True}, {"name": None, "bays": None, "paid": None}]
    polygons = read_polygons(
        write_polygons(tmp_path / "a.geojson", [make_rectangle(0, 0, 100, 100)] * 2, properties), UTM
    )
    assert shapely.hausdorff_distance(polygons.shapes[0], SQUARE) < 1e-3
    assert json.dumps(polygons.attributes) == '{"name": ["007", null], "bays": [12, null], "paid": [true, null]}'


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp"])
def test_read_polygons_reads_geopackage_and_shapefile(tmp_path, name):
    polygons = read_polygons(write_layer(tmp_path / name), UTM)
    assert polygons.shapes[0].equals(SQUARE) and polygons.attributes == {"name": ["Süd"]}


def test_read_polygons_requires_layer_name_if_ambiguous(tmp_path):
    for layer in ("parks", "blocks"):
        write_layer(tmp_path / "a.gpkg", layer, layer)
    with pytest.raises(InputError, match="several layers"):
        read_polygons(tmp_path / "a.gpkg", UTM)
    assert read_polygons(tmp_path / "a.gpkg:blocks", UTM).attributes == {"name": ["blocks"]}
    with pytest.raises(InputError, match="roads"):
        read_polygons(tmp_path / "a.gpkg:roads", UTM)


def test_read_polygons_rejects_shapefile_without_prj(tmp_path):
    write_layer(tmp_path / "a.shp").with_suffix(".prj").unlink()
    with pytest.raises(InputError, match="no coordinate system"):
        read_polygons(tmp_path / "a.shp", UTM)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "not a vector layer"),
        ('{"type": "FeatureCollection", "features": [', "not a vector layer"),
        ('{"type": "Point", "coordinates": [11, 48]}', "feature 1 is a Point"),
        ('{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [[["1", "2"]]]}}', "feature 1 has no"),
        ('{"type": "Polygon", "coordinates": [[[Infinity, 1], [2, 2], [1, 3], [Infinity, 1]]]}', "feature 1 has no"),
        (shapely.to_geojson(SQUARE), "latitude is beyond 90"),
    ],
)
def test_read_polygons_rejects_invalid_layers(tmp_path, text, message):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match=f"a.geojson: .*{message}"):
        read_polygons(tmp_path / "a.geojson", UTM)
