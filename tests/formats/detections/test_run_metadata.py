import dataclasses
import json
import shutil
import sqlite3

import geopandas
import numpy as np
import pyogrio
import pytest
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.registry import FORMATS, write_result_file
from ossd_jax.formats.detections.run_metadata import read_run_metadata
from ossd_jax.formats.photo_georeference import GroundProjection, PhotoGeoreference
from ossd_jax.imaging.radiometry import ToneCurve
from tests.raster_fixtures import make_results

SUFFIXES = [suffix for suffix in FORMATS if suffix != ".html"]
SEARCHED_AREA = shapely.box(9.123456789012, 48.1, 9.2, 48.2).difference(shapely.box(9.15, 48.15, 9.16, 48.16))


def make_run(directory, boxes=((100, 100, 22, 9, 0.5),)):
    image_path = directory / "rasters" / "a.tif"
    image_path.parent.mkdir(parents=True)
    image_path.touch()
    results = make_results(boxes, path=image_path)
    image = dataclasses.replace(
        results.images[0], searched_area=SEARCHED_AREA, bands=(3, 2, 1), normalize=ToneCurve(2, 900, 0.5, (-1.0,))
    )
    return dataclasses.replace(results, images=[image], min_score=0.25, score_threshold=0.5, is_mosaic=False)


@pytest.mark.parametrize("boxes", [[], [(100, 100, 22, 9, 0.5)]])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_run_metadata_round_trips_after_directory_is_moved(tmp_path, suffix, boxes):
    expected = make_run(tmp_path / "project", boxes)
    write_result_file(tmp_path / "project" / f"a{suffix}", expected)
    shutil.move(tmp_path / "project", tmp_path / "moved")
    actual = read_run_metadata(tmp_path / "moved" / f"a{suffix}")
    for name in ("class_names", "min_score", "score_threshold", "is_mosaic"):
        assert getattr(actual, name) == getattr(expected, name)
    for name in ("georeference", "bands", "normalize", "searched_window"):
        assert getattr(actual.images[0], name) == getattr(expected.images[0], name)
    assert actual.images[0].searched_area.equals_exact(SEARCHED_AREA, 1e-13)
    assert actual.images[0].entry.path == tmp_path / "moved" / "rasters" / "a.tif"
    assert actual.images[0].has_imagery


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson"])
def test_run_metadata_survives_edit_by_gdal(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_result_file(path, make_run(tmp_path))
    metadata, _, geometry, columns = pyogrio.raw.read(path, layer=0)
    layer = pyogrio.list_layers(path)[0, 0]
    options = {"crs": metadata["crs"], "geometry_type": "Polygon", "layer": layer, "append": True}
    pyogrio.raw.write(path, geometry, columns, metadata["fields"], **options)
    assert pyogrio.read_info(path, layer=layer)["features"] == 2
    assert read_run_metadata(path).images[0].searched_area.equals(SEARCHED_AREA)


def test_run_metadata_of_geoparquet_survives_copy_and_rewrite(tmp_path):
    write_result_file(tmp_path / "a.parquet", make_run(tmp_path))
    shutil.copy(tmp_path / "a.parquet", tmp_path / "copy.parquet")
    geopandas.read_parquet(tmp_path / "a.parquet").to_parquet(tmp_path / "a.parquet")
    assert [read_run_metadata(tmp_path / name).min_score for name in ("a.parquet", "copy.parquet")] == [0.25, 0.25]


def test_run_metadata_keeps_projection_of_drone_photo(tmp_path):
    homography = np.array([[50, 3, 0], [2, -50, 1], [0.05, 0.02, 1]])
    projection = GroundProjection(np.array([200.0, 150.0]), 300.0, -0.05, homography, np.array([9.1, 48.1]))
    expected = PhotoGeoreference.from_projection(projection, 400, 300)
    results = make_run(tmp_path)
    image = dataclasses.replace(results.images[0], georeference=expected)
    write_result_file(tmp_path / "a.geojson", dataclasses.replace(results, images=[image]))
    actual = read_run_metadata(tmp_path / "a.geojson").images[0].georeference
    np.testing.assert_array_equal(actual.compute_outline("EPSG:4326"), expected.compute_outline("EPSG:4326"))


def test_run_metadata_of_geopackage_is_replaced_with_its_layer(tmp_path):
    results = make_run(tmp_path)
    write_result_file(tmp_path / "a.gpkg", results)
    write_result_file(tmp_path / "a.gpkg", dataclasses.replace(results, min_score=0.75))
    assert read_run_metadata(tmp_path / "a.gpkg:vehicles").min_score == 0.75
    database = sqlite3.connect(tmp_path / "a.gpkg")
    assert database.execute("SELECT count(*) FROM gpkg_metadata").fetchone() == (1,)
    database.close()


def test_run_metadata_marks_missing_image(tmp_path):
    write_result_file(tmp_path / "a.geojson", make_run(tmp_path))
    (tmp_path / "rasters" / "a.tif").unlink()
    assert not read_run_metadata(tmp_path / "a.geojson").images[0].has_imagery


@pytest.mark.parametrize(
    ("member", "message"), [({"version": 2}, "version 2; upgrade"), ({"version": 1}, "corrupt"), ([], "corrupt")]
)
def test_read_run_metadata_rejects_unreadable_document(tmp_path, member, message):
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [], "ossd_run": member}))
    with pytest.raises(InputError, match=message):
        read_run_metadata(path)


def test_read_run_metadata_returns_none_for_foreign_layer(tmp_path):
    (tmp_path / "a.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    assert read_run_metadata(tmp_path / "a.geojson") is None
