"""GeoParquet, Shapefile and KML, each read by a library other than the one that wrote it."""

import dataclasses
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet
import pyogrio
import pyproj
import pytest
import shapefile
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.registry import write_result_file
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.formats.vector_layers import Polygons
from ossd_jax.geometry.boxes import box_corners
from tests.raster_fixtures import UTM, create_utm_transform, make_rectangle, make_results, to_lonlat

BOXES = np.array([[50, 40, 24, 10, 0.5], [150, 60, 30, 12, -2]])
TEXT = 'Süd <b>&"北"'
ZONE_RINGS = [make_rectangle(0, 0, 100, 100), make_rectangle(100, 0, 200, 100)]
ZONE_ATTRIBUTES = {"description": [TEXT, None], "vehicles": [3, None], "vehicles_per_ha": [75.25, None]}
KML = {"": "http://www.opengis.net/kml/2.2"}


def read_parquet(path):
    table = pyarrow.parquet.read_table(path)
    metadata = json.loads(table.schema.metadata[b"geo"])
    column = metadata["primary_column"]
    assert not table.schema.field(column).metadata  # With it, GDAL 3.12 ignores the CRS.
    crs = pyproj.CRS.from_json_dict(metadata["columns"][column]["crs"])
    return table.drop_columns(column).to_pylist(), shapely.from_wkb(table[column].to_pylist()), crs


def read_shapefile(path):
    with shapefile.Reader(path, encoding=path.with_suffix(".cpg").read_text()) as reader:
        rows = [record.as_dict() for record in reader.records()]
        shapes = [shapely.Polygon(shape.points) for shape in reader.shapes()]
    return rows, shapes, pyproj.CRS(path.with_suffix(".prj").read_text())


def read_kml(path):
    # Google's libkml parses it. A description would be rendered as HTML.
    document = ElementTree.parse(path)
    assert document.find(".//Placemark/description", KML) is None
    style_urls = {f"#{style.get('id')}" for style in document.iterfind(".//Style", KML)}
    assert {url.text for url in document.iterfind(".//styleUrl", KML)} <= style_urls
    metadata, _, geometry, columns = pyogrio.raw.read(path.read_bytes(), force_2d=True)
    rows = [dict(zip(metadata["fields"], values, strict=True)) for values in zip(*columns, strict=True)]
    rows = [{name: value for name, value in row.items() if value == value} for row in rows]
    return rows, shapely.from_wkb(geometry), pyproj.CRS(metadata["crs"])


READERS = {".parquet": read_parquet, ".shp": read_shapefile, ".kml": read_kml}


def make_zoned_results(boxes=BOXES, attributes=ZONE_ATTRIBUTES):
    zones = Polygons(shapely.polygons([to_lonlat(ring) for ring in ZONE_RINGS]), attributes)
    results = make_results(boxes, zones=zones)
    image = results.images[0].replace_attributes({"zone": [TEXT, None][: len(boxes)]})
    return dataclasses.replace(results, images=[image])


def convert_to_pixels(shape, crs):
    eastings, northings = pyproj.Transformer.from_crs(crs, UTM.to_wkt(), always_xy=True).transform(
        *shapely.get_coordinates(shape).T
    )
    return np.column_stack(~create_utm_transform() @ (eastings, northings))


@pytest.mark.parametrize("suffix", READERS)
def test_vector_output_holds_vehicles_and_zones(tmp_path, suffix):
    write_result_file(tmp_path / f"a{suffix}", make_zoned_results())
    rows, shapes, crs = READERS[suffix](tmp_path / f"a{suffix}")
    assert [(row["x"], row["class"], row["score"], row.get("zone") or None) for row in rows] == [
        (50, "small_vehicle", 0.75, TEXT),
        (150, "large_vehicle", 0.75, None),
    ]
    assert rows[0]["front_scor" if suffix == ".shp" else "front_score"] == 0.625
    for shape, expected in zip(shapes, box_corners(BOXES), strict=True):
        corners = convert_to_pixels(shape, crs)
        assert shapely.Polygon(corners).hausdorff_distance(shapely.Polygon(expected)) < 0.05
        np.testing.assert_allclose(corners[:2].mean(axis=0), expected[:2].mean(axis=0), atol=0.05)

    rows, shapes, crs = READERS[suffix](tmp_path / f"a.zones{suffix}")
    assert [row.get("vehicles") for row in rows] == [3, None]
    assert {TEXT, 75.25} <= set(rows[0].values())
    assert shapely.Polygon(convert_to_pixels(shapes[1], crs)).hausdorff_distance(shapely.Polygon(ZONE_RINGS[1])) < 0.05


@pytest.mark.parametrize("suffix", READERS)
def test_vector_output_without_vehicles_is_an_empty_layer(tmp_path, suffix):
    write_result_file(tmp_path / f"a;!{suffix}", make_zoned_results(boxes=[]))
    assert READERS[suffix](tmp_path / f"a;!{suffix}")[0] == []


@pytest.mark.parametrize(
    "name",
    ["a.shp", "a.dbf", "a.shx", "a.prj", "a.cpg", "a.zones.dbf", "a.shp.ossd.json", "a.zones.kml", "a.zones.parquet"],
)
def test_overwrite_policy_covers_side_files(tmp_path, name):
    path = tmp_path / next((f"a{suffix}" for suffix in (".kml", ".parquet") if name.endswith(suffix)), "a.shp")
    write_result_file(path, make_zoned_results())
    write_result_file(path, make_zoned_results())
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}: was modified"):
        write_result_file(path, make_zoned_results())
    assert (tmp_path / name).read_text() == "mine"
    write_result_file(path, make_zoned_results(), OutputPolicy("detect", overwrite=True))
    assert (tmp_path / name).read_bytes() != b"mine"


def test_shapefile_rerun_deletes_stale_zones_and_spatial_index(tmp_path):
    write_result_file(tmp_path / "a.shp", make_zoned_results())
    (tmp_path / "a.qix").touch()
    write_result_file(tmp_path / "a.shp", make_results(BOXES))
    assert list(tmp_path.glob("a.zones.*")) == [tmp_path / "a.zones.qml"] and not (tmp_path / "a.qix").exists()


def test_shapefile_keeps_fields_with_long_names_apart(tmp_path, caplog):
    attributes = {
        "vehicles_per_ha": [1, 1],
        "vehicles_p": [2, 2],
        "vehicles_per_m2": [3, 3],
        "駐車場の名前": ["é" * 200, "b"],
    }
    write_result_file(tmp_path / "a.shp", make_zoned_results(attributes=attributes))
    rows, _, _ = read_shapefile(tmp_path / "a.zones.shp")
    assert rows[0] == {"vehicles_2": 1, "vehicles_p": 2, "vehicles_3": 3, "駐車場": "é" * 127}
    assert "truncated" in caplog.text


def test_kml_replaces_characters_that_xml_forbids(tmp_path):
    write_result_file(tmp_path / "a.kml", make_zoned_results(attributes={"name": ["a\x01]]>", "<![CDATA[<b>]]>"]}))
    assert [row["Name"] for row in read_kml(tmp_path / "a.zones.kml")[0]] == ["a\ufffd]]>", "<![CDATA[<b>]]>"]


@pytest.mark.parametrize("suffix", [".geojson", ".parquet", ".shp"])
def test_styles_are_written_for_vehicles_and_zones(tmp_path, suffix):
    write_result_file(tmp_path / f"a{suffix}", make_zoned_results())
    assert ">= 0.7," in Path(tmp_path, "a.qml").read_text()
    style = ElementTree.parse(tmp_path / "a.zones.qml")
    symbol_names = [symbol.get("name") for symbol in style.iter("symbol")]
    assert len(symbol_names) == 7 and [rule.get("symbol") for rule in style.iter("rule")] == symbol_names
