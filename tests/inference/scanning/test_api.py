import csv
import inspect
import subprocess
import sys
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from PIL import Image
from rasterio.vrt import WarpedVRT

from experiments import detect
from ossd_jax import InputError, detect_vehicles
from ossd_jax.formats.labels import read_labels
from tests.fakes import FakeDetector
from tests.raster_fixtures import (
    UTM,
    assert_same_boxes,
    create_utm_transform,
    draw_boxes_image,
    make_rectangle,
    to_lonlat,
    write_polygons,
    write_raster,
)

CARS = np.array([[50, 40, 24, 10, 0.5], [150, 60, 24, 10, -2]])
PIXELS = draw_boxes_image((200, 100), CARS)


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ossd_jax.inference.detector.Detector.load", lambda *_: FakeDetector())
    write_raster("raster.tif", PIXELS, create_utm_transform())
    Image.fromarray(PIXELS).save("photo.png")


def assert_finds_cars(results):
    frame = results.to_geodataframe().sort_values("lon")
    centres = shapely.get_coordinates(frame.to_crs(UTM).centroid)
    expected = np.column_stack(create_utm_transform() @ (CARS[:, 0], CARS[:, 1]))
    np.testing.assert_allclose(centres, expected, atol=0.3)


def assert_is_aligned_car(crop):
    """The fixtures draw a red car with a yellow front. With the default margin it is 24 x 10 pixels in 29 x 15."""
    np.testing.assert_allclose(crop.shape, (15, 29, 3), atol=2)
    is_car = (crop[..., 0] > 172) & (crop[..., 2] < 70)
    assert is_car[4:-4, 4:-4].all() and not is_car[[0, -1]].any() and not is_car[:, [0, -1]].any()
    assert crop[7, -5, 1] > 127 > crop[7, 5, 1]


def test_detect_vehicles_has_a_keyword_for_every_flag():
    assert set(detect.FLAGS) <= set(inspect.signature(detect_vehicles).parameters)


def test_detect_vehicles_gives_the_table_of_the_command_and_writes_nothing(ossd):
    frame = detect_vehicles("raster.tif").to_geodataframe()
    assert sorted(path.name for path in Path().iterdir()) == ["photo.png", "raster.tif"]
    assert ossd("detect", "raster.tif").status == 0
    rows = list(csv.DictReader(Path("detections.csv").read_text().splitlines()))
    assert frame.drop(columns="geometry").astype(str).to_dict("records") == rows
    assert frame.crs.to_epsg() == UTM.to_epsg()


@pytest.mark.parametrize("source", [Path("raster.tif"), ["raster.tif", "./raster.tif"], iter(["raster.tif"]), "."])
def test_detect_vehicles_accepts_paths(source):
    Path("photo.png").unlink()
    assert_finds_cars(detect_vehicles(source))


def test_detect_vehicles_accepts_open_datasets():
    with rasterio.MemoryFile(Path("raster.tif").read_bytes()) as file, file.open() as dataset:
        assert_finds_cars(detect_vehicles(dataset))
        with WarpedVRT(dataset, crs="EPSG:4326") as warped:
            results = detect_vehicles(warped)
            assert_finds_cars(results)
            for crop in results.extract_crops():
                assert crop.shape[1] / crop.shape[0] == pytest.approx(29 / 15, rel=0.15)
        assert not dataset.closed


@pytest.mark.parametrize("array", [PIXELS, PIXELS.transpose(2, 0, 1), Image.fromarray(PIXELS)])
def test_detect_vehicles_accepts_arrays(array):
    assert_finds_cars(detect_vehicles(array, transform=create_utm_transform(), crs=UTM.to_epsg()))


def test_geodataframe_without_georeference_is_in_pixels():
    results = detect_vehicles([PIXELS, PIXELS.copy()], gsd=0.2, weights=FakeDetector())
    frame = results.to_geodataframe()
    assert frame.crs is None and frame["image"].nunique() == 2 and len(results) == 4
    np.testing.assert_allclose(shapely.get_coordinates(frame.centroid), frame[["x", "y"]], atol=0.01)
    with pytest.raises(InputError, match="no georeference"):
        results.to_file("a.gpkg")


def test_geodataframe_of_mixed_images_has_no_geometry_without_georeference():
    frame = detect_vehicles(["photo.png", "raster.tif"], gsd=0.2).to_geodataframe()
    assert frame.geometry.isna().tolist() == (frame["image"] == "photo.png").tolist() == frame["lon"].isna().tolist()


def test_results_without_vehicles_keep_their_columns():
    write_raster("empty.tif", draw_boxes_image((200, 100), []), create_utm_transform())
    results = detect_vehicles("empty.tif")
    assert results.to_geodataframe().dtypes.equals(detect_vehicles("raster.tif").to_geodataframe().dtypes)
    assert (len(results), results.extract_crops(), results.plot_overlay().size) == (0, [], (200, 100))


def test_detect_vehicles_raises_instead_of_skipping_an_image():
    Path("broken.tif").write_text("not an image")
    with pytest.raises(InputError, match=r"broken\.tif"):
        detect_vehicles(["raster.tif", "broken.tif"], output="a.csv")
    assert not Path("a.csv").exists()
    results = detect_vehicles(["raster.tif", "broken.tif"], skip_errors=True)
    assert len(results) == 2 and "broken.tif" in results.errors[0]
    with pytest.raises(InputError, match=r"every input failed.*broken\.tif"):
        detect_vehicles("broken.tif", skip_errors=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": []}, "at least one image"),
        ({"source": 3}, "got int"),
        ({"transform": Affine.identity(), "crs": UTM}, "single array"),
        ({"source": PIXELS, "transform": Affine.identity()}, "requires crs"),
        ({"bands": (1, 2)}, "one or three band numbers"),
        ({"zones": shapely.box(0, 0, 1, 1)}, "got Polygon"),
        ({"zones": geopandas.GeoSeries([shapely.box(0, 0, 1, 1)])}, "zones has no coordinate system"),
        ({"area": geopandas.GeoSeries([shapely.Point(0, 0)], crs=4326)}, "index 0 is not a polygon"),
        ({"area": geopandas.GeoSeries([shapely.box(0, 0, 1, 1)], crs=4326)}, "^area: covers no part"),
    ],
)
def test_detect_vehicles_rejects_invalid_arguments(options, message):
    with pytest.raises(InputError, match=message):
        detect_vehicles(**{"source": "raster.tif", **options})


@pytest.mark.parametrize("source", ["flight/a.MP4", "flight"])
def test_detect_on_a_video_names_ossd_track(ossd, source):
    Path("flight").mkdir()
    Path("flight/a.MP4").write_bytes(b"\0\0\0\x18ftypmp42")
    result = ossd("detect", source)
    assert result.status == 1 and "ossd track" in result.err and len(result.err.splitlines()) == 1


def test_zones_from_a_geodataframe_name_each_vehicle():
    extents = [(0, 0, 100, 100), (0, 0, 70, 70), (900, 0, 999, 99)]
    shapes = [shapely.Polygon(to_lonlat(make_rectangle(*extent))) for extent in extents]
    zones = geopandas.GeoDataFrame({"Name": ["west", "corner", None]}, geometry=shapes, crs=4326).to_crs(3857)
    results = detect_vehicles("raster.tif", zones=zones)
    assert results.to_geodataframe().sort_values("x")["zone"].fillna("").tolist() == ["west; corner", ""]
    table = results.to_zone_table()
    assert table["vehicles"].fillna(-1).tolist() == [1, 1, -1] and table["vehicles"].dtype == "Int64"
    assert table["vehicles_per_ha"][0] == pytest.approx(10_000 / 20**2, rel=0.01)
    assert table.area[0] == pytest.approx(20**2, rel=0.01)


def test_to_file_follows_the_overwrite_policy():
    write_polygons(Path("zones.geojson"), [make_rectangle(0, 0, 100, 100)])
    results = detect_vehicles("raster.tif", zones="zones.geojson")
    assert results.to_file("a.csv") == results.to_file("a.csv") == [Path("a.csv"), Path("a.zones.csv")]
    Path("a.csv").write_text("mine")
    with pytest.raises(InputError, match="was modified"):
        results.to_file("a.csv")
    results.to_file("a.csv", overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        results.to_file("zones.geojson", overwrite=True)
    results.to_file("labels.json", format="coco")
    assert_same_boxes(read_labels(Path("labels.json")).labels[0].boxes, CARS)


@pytest.mark.parametrize(("front_score", "has_arrowhead"), [(0.69, False), (0.7, True)])
def test_plot_overlay_draws_no_arrowhead_on_a_guess(front_score, has_arrowhead):
    pixels = draw_boxes_image((400, 200), [[200, 100, 120, 50, 0]])
    results = detect_vehicles(pixels, gsd=0.04)
    results.detection_results.images[0].detections.front_scores[:] = front_score
    results.unmerged_results.images[0].detections.front_scores[:] = front_score
    overlay = results.plot_overlay("array")
    is_changed = (np.asarray(overlay) != pixels).any(axis=-1)
    assert is_changed[75, 200] and is_changed[100, 245] == has_arrowhead
    assert overlay._repr_png_().startswith(b"\x89PNG")
    assert results.plot_overlay(max_size=150).size == (100, 50)


@pytest.mark.parametrize("source", ["raster.tif", "photo.png"])
def test_extract_crops_aligns_each_vehicle(source):
    crops = detect_vehicles(source, gsd=0.2).extract_crops()
    assert len(crops) == 2
    for crop in crops:
        assert_is_aligned_car(crop)


def test_extract_crops_follows_the_row_order_and_crosses_seams():
    pixels = draw_boxes_image((2400, 100), [[1200, 50, 24, 10, 0.4], [100, 50, 40, 12, 2], [2300, 50, 32, 10, -1]])
    write_raster("west.tif", pixels[:, :1200], create_utm_transform())
    write_raster("east.tif", pixels[:, 1200:], create_utm_transform(left=1200))
    results = detect_vehicles(["west.tif", "east.tif"])
    lengths = results.to_geodataframe()["length"]
    np.testing.assert_allclose([crop.shape[1] for crop in results.extract_crops(margin=0)], lengths, atol=0.6)
    assert_is_aligned_car(results.extract_crops()[lengths.argmin()])


def test_crops_flag_writes_one_file_per_row_under_the_overwrite_policy(ossd):
    Path("photo.png").unlink()
    for _ in range(2):  # The second run must not take the crops for inputs.
        assert ossd("detect", ".", "--crops=crops").status == 0
    names = [row["crop"] for row in csv.DictReader(Path("detections.csv").read_text().splitlines())]
    assert names == ["raster/00000.crop.png", "raster/00001.crop.png"]
    for name in names:
        assert_is_aligned_car(np.asarray(Image.open(f"crops/{name}")))
    write_raster("raster.tif", PIXELS[:, :100], create_utm_transform())
    assert ossd("detect", ".", "--crops=crops").status == 0
    assert list(Path("crops").rglob("*.png")) == [Path("crops", names[0])]
    Path("crops", names[0]).write_text("mine")
    assert "was modified" in ossd("detect", ".", "--crops=crops").err
    assert Path("crops", names[0]).read_text() == "mine"


def test_importing_detect_vehicles_imports_no_slow_library():
    code = "from ossd_jax import detect_vehicles; import sys; print(*sys.modules)"
    root = Path(detect.__file__).parents[1]
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=root).stdout
    assert not {"geopandas", "pandas", "pyarrow", "jax", "rasterio"} & set(modules.split())
