import dataclasses
import json

import numpy as np
import pytest
import shapely

from ossd_jax.analysis.zone_assignment import add_zones
from ossd_jax.formats.detections.registry import write_result_file
from ossd_jax.formats.detections.webmap.plane import compute_display_areas
from ossd_jax.formats.photo_georeference import GroundProjection, PhotoGeoreference
from ossd_jax.formats.vector_layers import Polygons
from tests.formats.detections.webmap.map_page import (
    find_colour,
    make_map_results,
    make_polygon,
    read_properties,
    read_rows,
)
from tests.raster_fixtures import create_utm_transform, write_raster

MARKUP = "</script><img src=x onerror=document.title='run'>$data"
FORMULA = '=HYPERLINK("x");+1'
YELLOW = (255, 214, 0)
RED = (200, 0, 0)


def write_plain_raster(path, colour):
    return write_raster(path, np.full((300, 400, 3), colour, np.uint8), create_utm_transform())


@pytest.mark.parametrize("layout", ["georeferenced", "pixels", "mixed"])
def test_map_aligns_boxes_with_imagery(desktop, tmp_path, layout):
    pixels = np.full((300, 1300, 3), 70, np.uint8)
    pixels[120:180, 940:1100] = RED
    path = write_raster(tmp_path / "a.tif", pixels, create_utm_transform())
    results = make_map_results([[1020, 150, 180, 80, 0]], path=path, size=(1300, 300), front_scores=[0.9])
    photo = dataclasses.replace(results.images[0], georeference=None, searched_area=None)
    images = {"georeferenced": results.images, "pixels": [photo], "mixed": [*make_map_results([]).images, photo]}
    page = desktop.open_results(dataclasses.replace(results, images=images[layout]))

    screenshot = desktop.take_screenshot()
    vehicle = find_colour(screenshot, RED)
    box = find_colour(screenshot, YELLOW)
    centre = (vehicle.min(axis=0) + vehicle.max(axis=0)) / 2
    np.testing.assert_allclose((box.min(axis=0) + box.max(axis=0)) / 2, centre, atol=2)
    assert box[:, 0].mean() > centre[0] + 2, "the arrowhead is at the right-hand end"
    assert page.evaluate("document.getElementById('download-geojson').hidden") == (layout != "georeferenced")


def test_map_omits_arrowhead_of_guessed_front_and_brightens_only_imagery(desktop, tmp_path):
    path = write_plain_raster(tmp_path / "a.tif", 70)
    page = desktop.open_results(make_map_results([[200, 150, 180, 80, 0]], path=path, front_scores=[0.6]))
    page.fill("#brightness", "1")
    screenshot = desktop.take_screenshot()
    x, y = map(round, desktop.locate_pixel(275, 150))
    np.testing.assert_allclose(screenshot[y, x], 140, atol=3)
    assert len(find_colour(screenshot, YELLOW)) > 300


def test_map_keeps_user_text_as_text(desktop):
    zones = [(0, 0, 400, 150), (0, 150, 400, 300)], {"name": [MARKUP, FORMULA], f"@{MARKUP}": [FORMULA, -3]}
    results = make_map_results([[100, 75, 40, 20, 0]], name=FORMULA, classes=(MARKUP, "-b"), zones=zones)
    page = desktop.open_results(dataclasses.replace(results, title=MARKUP))
    assert page.title() == page.inner_text("h1") == MARKUP
    assert [row[0] for row in desktop.read_zone_table()] == [MARKUP, FORMULA]
    page.mouse.click(*desktop.locate_pixel(350, 40))
    assert page.inner_text(".leaflet-popup-content").count(MARKUP) == 2

    zone_rows = read_rows(desktop.download_file("zones"))
    assert [row["name"] for row in zone_rows] == [MARKUP, f"'{FORMULA}"]
    assert [row[f"'@{MARKUP}"] for row in zone_rows] == [f"'{FORMULA}", "-3"]
    assert zone_rows[0]["'-b"] == "0"
    assert read_rows(desktop.download_file("csv"))[0]["image"] == f"'{FORMULA}"
    page.mouse.click(*desktop.locate_pixel(100, 75))
    assert FORMULA in page.inner_text(".leaflet-popup-content")
    assert page.locator("img").count() == 0


def test_map_zone_table_and_downloads_follow_score_slider(desktop, tmp_path):
    rng = np.random.default_rng(0)
    boxes = np.column_stack([rng.uniform(0, (400, 300), (200, 2)), np.tile([22, 9], (200, 1)), rng.random(200)])
    scores = rng.integers(0, 100, 200) / 100
    rectangles = [(0, 0, 100, 300), (50, 0, 400, 300), (300, 0, 500, 300), (600, 0, 700, 300)]
    zones = rectangles, {"name": ["Lot 10", "Lot 9", "Half", "Outside"], "Capacity": [50, None, "100", 5]}
    page = desktop.open_results(make_map_results(boxes, scores=scores, zones=zones))
    page.fill("#score", "0.5")

    is_kept = scores >= 0.5
    counts = [np.sum(is_kept & (boxes[:, 0] > left) & (boxes[:, 0] < right)) for left, _, right, _ in rectangles]
    page.click("#zone-header button:text('Zone')")
    names, vehicle_counts, densities, occupancies = zip(*desktop.read_zone_table(), strict=True)
    assert names == ("Half", "Lot 9", "Lot 10", "Outside")
    assert vehicle_counts == (str(counts[2]), str(counts[1]), str(counts[0]), "\N{EN DASH}")
    assert float(densities[0]) == pytest.approx(counts[2] / 0.12, rel=0.002)
    assert occupancies[:3] == (f"≥{counts[2]}%", "\N{EN DASH}", f"{2 * counts[0]}%")
    page.click("#zone-header button:text('Occupancy')")
    assert [row[0] for row in desktop.read_zone_table()] == ["Lot 10", "Half", "Lot 9", "Outside"]

    expected = make_map_results(boxes, scores=scores)
    (image,) = expected.images
    image = dataclasses.replace(image, detections=image.detections[is_kept])
    polygons = Polygons(np.array([make_polygon(*bounds) for bounds in rectangles]), zones[1])
    expected = add_zones(dataclasses.replace(expected, images=[image], min_score=0.5), polygons)
    write_result_file(tmp_path / "expected.geojson", expected)
    expected_layer = json.loads((tmp_path / "expected.geojson").read_text())
    actual_layer = json.loads(desktop.download_file("geojson").read_text())
    assert actual_layer["ossd_run"] == expected_layer["ossd_run"]
    for actual, feature in zip(actual_layer["features"], expected_layer["features"], strict=True):
        assert actual["properties"] == feature["properties"] | {"reviewed": False, "front_known": False}
        np.testing.assert_allclose(actual["geometry"]["coordinates"], feature["geometry"]["coordinates"], 0, 3e-8)
    zone_rows = read_rows(desktop.download_file("zones"))
    for row, properties in zip(zone_rows, read_properties(tmp_path / "expected.zones.geojson"), strict=True):
        for name in ("vehicles", "small_vehicle", "large_vehicle", "vehicles_per_ha", "searched_share"):
            assert (float(row[name]) if row[name] else None) == properties[name]
    assert float(zone_rows[0]["occupancy"]) == counts[0] / 50


def test_map_filters_and_edits_100_000_vehicles_with_bounded_dom(desktop):
    rng = np.random.default_rng(0)
    count = 100_000
    boxes = np.column_stack([rng.uniform(0, 20_000, (count, 2)), np.tile([22, 9], (count, 1)), rng.random(count)])
    scores = rng.integers(0, 1000, count) / 1000
    rectangles = [(left, top, left + 1000, top + 1000) for left, top in 1000 * np.array(list(np.ndindex(20, 20)))]
    page = desktop.open_results(make_map_results(boxes, size=(20_000, 20_000), scores=scores, zones=(rectangles, {})))

    assert desktop.read_count() == desktop.read_count("#in-view") == count
    page.fill("#score", "0.9")
    page.get_by_label("Large vehicle").uncheck()
    expected_count = (scores[::2] >= 0.9).sum()
    assert desktop.read_count() == expected_count
    assert page.locator("*").count() < 1500
    page.click("#review")
    desktop.press_keys("d")
    assert desktop.read_count() == expected_count - 1
    assert desktop.read_count("#in-view") < 10


def test_map_comparison_switches_imagery_and_shows_counts_by_date(desktop, tmp_path):
    def make_image(date, colour, boxes, changes):
        path = write_plain_raster(tmp_path / f"{date}.tif", colour)
        (image,) = make_map_results(boxes, path=path, name=path.name).images
        return dataclasses.replace(image, date=date, attributes={"change": changes})

    before = make_image("before", RED, [[80, 80, 60, 30, 0], [80, 220, 60, 30, 0]], ["departed", "stayed"])
    after = make_image("after", (0, 0, 200), [[320, 80, 60, 30, 0], [320, 220, 60, 30, 0]], ["arrived"] * 2)
    counts = {"before": [2, None], "after": [3, None], "arrived": [2, None], "departed": [1, None], "stayed": [1, None]}
    shapes = np.array([make_polygon(0, 0, 400, 300), make_polygon(500, 0, 600, 300)])
    zones = Polygons(shapes, {"name": ["Lot", "Outside"], **counts})
    page = desktop.open_results(dataclasses.replace(make_map_results([]), images=[before, after], zones=zones))

    assert desktop.read_zone_table() == [["Lot", "2", "3", "2", "1", "1"], ["Outside", *"\N{EN DASH}" * 5]]
    assert (desktop.read_count("#before-count"), desktop.read_count("#after-count")) == (2, 3)
    assert page.is_hidden("#review") and page.is_hidden("#score")
    x, y = map(round, desktop.locate_pixel(200, 250))
    screenshot = desktop.take_screenshot()
    assert screenshot[y, x].argmax() == 2
    assert find_colour(screenshot, (255, 109, 0))[:, 0].max() < x < find_colour(screenshot, (0, 229, 255))[:, 0].min()
    desktop.press_keys("s")
    assert desktop.take_screenshot()[y, x].argmax() == 0
    changes = [properties["change"] for properties in read_properties(desktop.download_file("geojson"))]
    assert changes == ["departed", "stayed", "arrived", "arrived"]


def test_compute_display_areas_prefers_nearest_centre_and_leaves_no_gap():
    areas = np.array([shapely.box(0, 0, 100, 100), shapely.box(40, 30, 140, 130), shapely.box(500, 0, 600, 100)])
    first, second, separate = compute_display_areas(areas)
    assert separate is None
    assert first.contains(shapely.Point(55, 50)) and not second.contains(shapely.Point(55, 50))
    assert second.contains(shapely.Point(90, 80)) and not first.contains(shapely.Point(90, 80))
    drawn_area = shapely.union_all(shapely.intersection([first, second], areas[:2]))
    assert drawn_area.area == pytest.approx(shapely.union_all(areas[:2]).area)


def test_map_draws_perspective_photo_under_its_selected_vehicle(desktop, tmp_path):
    def make_photo(name, pixels, boxes, east):
        homography = np.array([[80, 0, east], [0, -80, 0], [0.1, 0.15, 1]])
        projection = GroundProjection(np.array([200, 150]), 400, 0, homography, np.array([11.5, 48.1]))
        georeference = PhotoGeoreference.from_projection(projection, 400, 300)
        (image,) = make_map_results(boxes, path=write_raster(tmp_path / name, pixels), name=name).images
        searched_area = shapely.Polygon(georeference.compute_outline("EPSG:4326"))
        return dataclasses.replace(image, georeference=georeference, searched_area=searched_area)

    pixels = np.full((300, 400, 3), 70, np.uint8)
    pixels[244:256, 340:360] = RED
    photos = [make_photo("a.tif", pixels, [[350, 250, 30, 20, 0]], 0), make_photo("b.tif", pixels * 0, [], 20)]
    page = desktop.open_results(dataclasses.replace(make_map_results([]), images=photos))
    screenshot = desktop.take_screenshot()
    assert len(find_colour(screenshot, RED)) == 0, "the other photo's centre is nearer"
    assert len(find_colour(screenshot, (70, 70, 70), tolerance=4)) > 10_000

    page.click("#review")
    page.add_style_tag(content="#toolbar { visibility: hidden }")
    vehicle = find_colour(desktop.take_screenshot(), RED)
    np.testing.assert_allclose(vehicle.mean(axis=0), desktop.locate_element(".handle.move"), atol=4)
