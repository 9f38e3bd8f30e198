"""`ossd detect` counts over the ground that was searched, and never mixes two acquisitions."""

import collections
import csv
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
from affine import Affine

from tests.fakes import FakeDetector
from tests.raster_fixtures import create_utm_transform, draw_boxes_image, make_rectangle, write_polygons, write_raster

CARS = [[x, y, 24, 10, 0.3] for x in range(50, 600, 100) for y in range(50, 400, 100)]
SCENE = draw_boxes_image((600, 400), CARS)
LATER_CARS = [[x, y + 25, *rest] for x, y, *rest in CARS[::2]]
LATER_SCENE = draw_boxes_image((600, 400), LATER_CARS)


@pytest.fixture(autouse=True)
def _use_fake_detector(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ossd_jax.inference.detector.Detector.load", lambda *_: FakeDetector())


def read_rows(path="detections.csv"):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def read_zone_columns(*names):
    rows = read_rows("detections.zones.csv")
    return [[float(row[name]) if row[name] else None for row in rows] for name in names]


def write_zones(*rings):
    return f"--zones={write_polygons(Path('zones.geojson'), rings)}"


def write_chip(name, scene, left, top, right, bottom):
    return write_raster(name, scene[top:bottom, left:right], create_utm_transform(0.2, left, top))


@pytest.mark.parametrize("kind", ["nodata", "alpha", "nan", "black", "white", "magenta"])
def test_nodata_and_fill_are_not_searched(ossd, kind):
    pixels, profile = SCENE.copy(), {}
    if kind == "alpha":
        pixels = np.dstack([pixels, np.full((400, 600), 255, np.uint8)])
        pixels[:, 300:, 3] = 0
        profile = {"photometric": "RGB", "alpha": "YES"}
    elif kind == "nan":
        pixels = pixels.astype(np.float32)
        pixels[:, 300:] = np.nan
    else:
        pixels[:, 300:] = {"white": 255, "magenta": (255, 0, 255)}.get(kind, 0)
        profile = {"nodata": 0} if kind == "nodata" else {}
    write_raster("a.tif", pixels, create_utm_transform(), **profile)
    zones = write_zones(
        make_rectangle(0, 0, 200, 200), make_rectangle(200, 0, 400, 200), make_rectangle(300, 0, 500, 200)
    )
    assert ossd("detect", "a.tif", zones).status == 0
    counts, fractions, densities = read_zone_columns("vehicles", "searched_share", "vehicles_per_ha")
    assert counts == [4, 2, None]
    assert fractions == pytest.approx([1, 0.5, 0], abs=0.003)
    assert densities[:2] == pytest.approx([25, 25], rel=0.005)
    assert densities[2] is None


@pytest.mark.parametrize("gsd", [0.2, 0.05])
@pytest.mark.parametrize("profile", [{"nodata": 0}, {}])
def test_diagonal_border_is_measured_across_windows(ossd, gsd, profile):
    pixels = draw_boxes_image((7001, 803), [])
    pixels[::7] = 70
    pixels[np.arange(7001) / 7001 > np.arange(803)[:, None] / 803] = 0
    write_raster("a.tif", pixels, create_utm_transform(gsd), tiled=True, **profile)
    assert ossd("detect", "a.tif", write_zones(make_rectangle(0, 0, 7001 * gsd / 0.2, 803 * gsd / 0.2))).status == 0
    # The tips of the triangle are narrower than a vehicle, so they count as searched: 0.7% of the smaller raster.
    assert read_zone_columns("searched_share") == [[pytest.approx(0.5, abs=0.01)]]


def test_clipped_highlights_and_nodata_speckle_are_searched(ossd):
    pixels = SCENE.copy()
    pixels[70:130, 70:230] = 255
    pixels[170:180, 300:324] = 0
    pixels[205::9, ::7] = 0
    write_raster("a.tif", pixels, create_utm_transform(), nodata=0)
    assert ossd("detect", "a.tif", write_zones(make_rectangle(0, 0, 600, 400))).status == 0
    assert read_zone_columns("searched_share") == [[1]]


def test_uniform_ground_with_vehicles_is_searched(ossd):
    write_raster("a.tif", np.where(SCENE == 80, 90, SCENE).astype(np.uint8), create_utm_transform())
    assert ossd("detect", "a.tif", write_zones(make_rectangle(0, 0, 600, 400))).status == 0
    assert read_zone_columns("vehicles", "searched_share") == [[24], [1]]


def test_failed_raster_and_outside_of_area_are_not_searched(ossd):
    write_chip("west.tif", SCENE, 0, 0, 300, 400)
    east = Path(write_chip("east.tif", SCENE, 300, 0, 600, 400))
    east.write_bytes(east.read_bytes()[:5000])
    area = write_polygons(Path("area.geojson"), [make_rectangle(0, 0, 600, 200)])
    assert ossd("detect", "west.tif", east, f"--area={area}", write_zones(make_rectangle(0, 0, 600, 400))).status == 1
    assert read_zone_columns("vehicles", "searched_share") == [[6], [0.25]]


def create_lonlat_grid(centre_longitude):
    step_x, step_y = 0.2 / 106_486, 0.2 / 110_669  # Metres per degree at latitude 17.
    return Affine(step_x, 0, centre_longitude - 290 * step_x, 0, -step_y, -17)


def create_metric_grid(crs, longitude, latitude):
    (x,), (y,) = rasterio.warp.transform("EPSG:4326", crs, [longitude], [latitude])
    return Affine(0.2, 0, x - 58, 0, -0.2, y + 37)


POLAR_CRS = "+proj=stere +lat_0=-90 +datum=WGS84"
PLACEMENTS = {
    "utm_across_180": ("EPSG:32760", create_metric_grid("EPSG:32760", 180, -17)),
    "degrees_across_180": ("EPSG:4326", create_lonlat_grid(180)),
    "degrees_to_360": ("EPSG:4326", create_lonlat_grid(245)),
    "south_pole": (POLAR_CRS, create_metric_grid(POLAR_CRS, 0, -90)),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("raster_bounds", [[(0, 600)], [(0, 255), (245, 600)], [(0, 350), (350, 600)]])
def test_zones_and_area_work_anywhere_on_the_globe(ossd, placement, raster_bounds):
    crs, transform = PLACEMENTS[placement]
    paths = [
        write_raster(f"{left}.tif", SCENE[:, left:right], transform @ Affine.translation(left, 0), crs)
        for left, right in raster_bounds
    ]

    def write_layer(name, ring):
        points = np.array([transform @ point for point in [*ring, ring[0]]])
        longitudes, latitudes = np.array(rasterio.warp.transform(crs, "EPSG:4326", *points.T))
        coordinates = np.column_stack([(longitudes + 180) % 360 - 180, latitudes]).tolist()
        feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Polygon", "coordinates": [coordinates]}}
        Path(f"{name}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
        return f"--{name}={name}.geojson"

    zones = write_layer("zones", make_rectangle(100, 100, 500, 300))
    outputs = [f"--output=detections.{suffix}" for suffix in ("csv", "gpkg", "geojson")]
    assert ossd("detect", *paths, zones, *outputs).out.startswith("24 vehicles")
    expected = [[8], [pytest.approx(3200, rel=0.005)], [1]]
    assert read_zone_columns("vehicles", "area_m2", "searched_share") == expected
    assert ossd("detect", *paths, zones, write_layer("area", make_rectangle(0, 0, 400, 400))).out.startswith(
        "16 vehicles"
    )
    assert read_zone_columns("vehicles", "searched_share") == [[6], [pytest.approx(0.75, abs=0.002)]]


@pytest.mark.parametrize(
    "later_bounds",
    [[(0, 0, 600, 400)], [(30, 20, 600, 400)], [(200, 100, 400, 300)], [(0, 0, 300, 400), (300, 0, 600, 400)]],
)
def test_two_dates_are_rejected(ossd, later_bounds):
    later = [write_chip(f"later{index}.tif", LATER_SCENE, *bounds) for index, bounds in enumerate(later_bounds)]
    result = ossd("detect", write_chip("earlier.tif", SCENE, 0, 0, 600, 400), *later)
    assert result.status != 0
    assert all(text in result.err for text in ("earlier.tif", "later", "same ground", "--nomerge"))
    assert not Path("detections.csv").exists()


def test_two_dates_on_offset_raster_grids_are_rejected(ossd):
    later = [
        write_chip(f"{left}_{top}.tif", LATER_SCENE, left, top, left + 300, top + 200)
        for left in (0, 300)
        for top in (0, 200)
    ]
    assert "same ground" in ossd("detect", *later, write_chip("earlier.tif", SCENE, 150, 100, 450, 300)).err


def test_nomerge_counts_each_date_separately(ossd):
    paths = [write_chip(name, scene, 0, 0, 600, 400) for name, scene in [("a.tif", SCENE), ("b.tif", LATER_SCENE)]]
    zones = write_zones(make_rectangle(0, 0, 600, 400), make_rectangle(900, 0, 1000, 100))
    assert ossd("detect", *paths, "--nomerge", zones, "--output=detections.csv", "--output=a.gpkg").status == 0
    assert collections.Counter(row["image"] for row in read_rows()) == {"a.tif": 24, "b.tif": 12}
    actual = [(row["image"], row["vehicles"]) for row in read_rows("detections.zones.csv")]
    assert actual == [("a.tif", "24"), ("b.tif", "12"), ("", "")]


def test_overlapping_chips_of_one_image_are_merged(ossd):
    chips = [write_chip(f"{left}.tif", SCENE, left, 0, left + 300, 400) for left in (0, 91, 182, 273, 300)]
    assert ossd("detect", *chips).out.startswith("24 vehicles")


def test_shared_margin_is_counted_in_one_raster(ossd):
    paths = [write_chip("west.tif", SCENE, 0, 0, 400, 400), write_chip("east.tif", LATER_SCENE, 300, 0, 600, 400)]
    assert ossd("detect", *paths).status == 0
    assert collections.Counter(row["image"] for row in read_rows()) == {"west.tif": 16, "east.tif": 4}


@pytest.mark.parametrize("profile", [{"nodata": 0}, {}])
def test_complementary_rasters_of_one_extent_are_merged(ossd, profile):
    is_west = np.arange(600)[:, None] < 300
    for name, mask in [("west.tif", is_west), ("east.tif", ~is_west)]:
        write_raster(name, SCENE * mask, create_utm_transform(), **profile)
    assert ossd("detect", "west.tif", "east.tif", write_zones(make_rectangle(0, 0, 600, 400))).status == 0
    assert read_zone_columns("vehicles", "searched_share") == [[24], [1]]


def test_exact_copy_is_counted_once_and_brighter_copy_is_rejected(ossd):
    for name, pixels in [("a.tif", SCENE), ("copy.tif", SCENE), ("brighter.tif", np.maximum(SCENE, 2))]:
        write_raster(name, pixels, create_utm_transform())
    assert ossd("detect", "a.tif", "copy.tif").out.startswith("24 vehicles")
    assert "same ground" in ossd("detect", "a.tif", "brighter.tif").err
