import dataclasses
import math

import numpy as np
import pytest
import rasterio
from affine import Affine

from ossd_jax.formats.georeference import Georeference
from tests.formats.detections.webmap.map_page import get_pixel_boxes, make_map_results, read_properties, read_rows
from tests.raster_fixtures import assert_same_boxes, make_rectangle, to_lonlat, write_polygons

BOXES = [[60, 60, 22, 9, 0], [140, 200, 22, 9, 0], [196, 150, 22, 9, 0], [320, 100, 22, 9, 1]]
SCORES = np.array([0.9, 0.3, 0.5, 0.7])
ZONES = [(0, 0, 200, 300), (200, 0, 400, 300)], {"name": ["West", "East"]}


def read_zone_counts(map_page):
    return {name: int(count) for name, count, *_ in map_page.read_zone_table()}


def test_review_keyboard_edits_update_counts_and_download(desktop):
    page = desktop.open_results(make_map_results(BOXES, scores=SCORES, zones=ZONES))
    page.click("#review")
    assert page.inner_text("#review-status") == "Large vehicle, score 0.30"
    desktop.press_keys("Enter", "d")
    assert read_zone_counts(desktop) == {"West": 2, "East": 1}
    desktop.press_keys("Control+z")
    assert page.inner_text("#review-status") == "Small vehicle, score 0.50"
    desktop.press_keys("Shift+ArrowRight", "r", "c")
    assert read_zone_counts(desktop) == {"West": 2, "East": 2}
    desktop.press_keys("n", "d", "z", "y")
    assert desktop.read_count() == 3
    page.fill("#score", "0.95")
    assert desktop.read_count() == 2, "reviewed vehicles pass every threshold"

    path = desktop.download_file("geojson")
    assert path.name == "map-reviewed.geojson"
    confirmed, edited = read_properties(path)
    assert_same_boxes(get_pixel_boxes([confirmed, edited]), [BOXES[1], [200.5, 150, 22, 9, math.pi]], 0.2)
    fields = ("class", "zone", "score", "front_score", "reviewed", "front_known")
    assert [confirmed[name] for name in fields] == ["large_vehicle", "West", 1, 0.625, True, False]
    assert [edited[name] for name in fields] == ["large_vehicle", "East", 1, 1, True, True]


def test_review_edits_survive_reload_and_stay_with_their_map(desktop, tmp_path):
    results = make_map_results(BOXES, scores=SCORES)
    page = desktop.open_results(results)
    page.click("#review")
    desktop.press_keys("d", "d", "a")
    expected = read_rows(desktop.download_file("csv"))
    assert len(expected) == 3

    desktop.open_results(make_map_results(BOXES, scores=SCORES[::-1]))
    assert desktop.read_count() == 4, "another map in the same file has no edits"
    desktop.open_results(results)
    assert read_rows(desktop.download_file("csv")) == expected

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    other_tab.click("#review")
    other_tab.keyboard.press("z")
    page.wait_for_selector("#count:text-is('2')")


def test_review_warns_if_storage_is_full(desktop):
    desktop.page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('full') }")
    page = desktop.open_results(make_map_results(BOXES))
    page.click("#review")
    assert page.is_hidden("#storage-warning")
    desktop.press_keys("d")
    assert page.is_visible("#storage-warning") and desktop.read_count() == 3


def test_review_works_by_touch_on_a_phone(phone):
    page = phone.open_results(make_map_results(BOXES, scores=SCORES, zones=ZONES))
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#map").bounding_box()["height"] > 280
    page.tap("#review")
    page.tap("#delete")
    start = phone.locate_element(".handle.move")
    end = np.array(phone.locate_pixel(210, 170))
    session = page.context.new_cdp_session(page)
    for kind, point in zip(["touchStart", "touchMove", "touchMove"], np.linspace(start, end, 3).tolist(), strict=True):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": point[0], "y": point[1]}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_selector("#review-status:has-text('reviewed')")
    page.tap("#add")
    page.touchscreen.tap(*phone.locate_pixel(180, 120))
    page.wait_for_selector("#review-progress:text-is('2 of 4 reviewed')")

    records = read_properties(phone.download_file("geojson"))
    expected = [BOXES[0], [210, 170, 22, 9, 0], BOXES[3], [180, 120, 22, 9, 0]]
    np.testing.assert_allclose(get_pixel_boxes(records)[:, :4], np.array(expected)[:, :4], atol=0.6)
    np.testing.assert_allclose([records[-1]["lon"], records[-1]["lat"]], to_lonlat([[180, 120]])[0], 0, 2e-6)
    assert [record["zone"] for record in records] == ["West", "East", "East", "West"]


def test_review_handles_resize_box_and_reject_unsearched_ground(desktop):
    page = desktop.open_results(make_map_results([[20, 150, 22, 9, 0]]))
    page.click("#review")
    centre = desktop.locate_element(".handle.move")
    desktop.drag_mouse(centre, desktop.locate_pixel(-10, 150))
    assert "outside" in page.inner_text("#review-status")
    handle_offset = 16
    desktop.drag_mouse(
        desktop.locate_element(".handle.front"), np.add(desktop.locate_pixel(20, 170), (0, handle_offset))
    )
    desktop.drag_mouse(
        desktop.locate_element(".handle.side"), np.add(desktop.locate_pixel(13, 150), (-handle_offset, 0))
    )
    assert_same_boxes(get_pixel_boxes(read_rows(desktop.download_file("csv"))), [[20, 150, 40, 14, math.pi / 2]], 1)


@pytest.mark.parametrize(
    ("epsg", "transform"),
    [
        (4326, Affine(2.7e-6, 0, -115.2, 0, -2.7e-6, 36.3)),  # Pixels are not square on the ground.
        (32760, Affine(0.2, 0, 810_000, 0, -0.2, 8_150_000) @ Affine.rotation(20)),  # Across the antimeridian.
        (3031, Affine(0.2, 0, -6000, 0, -0.2, 6000)),  # Around the South Pole.
    ],
)
def test_review_converts_edited_box_like_georeference(desktop, epsg, transform):
    size = (60_000, 60_000)
    results = make_map_results([[58_000, 1500, 22, 9, 0]], size=size)
    georeference = Georeference(rasterio.CRS.from_epsg(epsg), transform, *size)
    image = dataclasses.replace(results.images[0], georeference=georeference, searched_area=None)
    page = desktop.open_results(dataclasses.replace(results, images=[image]))
    page.click("#review")
    desktop.press_keys("Shift+ArrowDown", "Shift+E", "Shift+E")

    (record,) = read_properties(desktop.download_file("geojson"))
    boxes = get_pixel_boxes([record])
    assert 3 < math.dist(boxes[0, :2], (58_000, 1500)) < 6 and 0.4 < boxes[0, 4] < 0.7
    np.testing.assert_allclose(
        georeference.to_pixels(np.array([record["lon"], record["lat"]]), "EPSG:4326"), boxes[0, :2], atol=0.05
    )
    actual = [record["bearing"], record["length_m"], record["width_m"]]
    np.testing.assert_allclose(actual, georeference.places(boxes)[0, 2:], atol=0.05)


def test_review_edits_layer_that_has_no_raster(desktop, ossd, tmp_path):
    layer = write_polygons(tmp_path / "foreign.geojson", [make_rectangle(0, 0, 22, 9), make_rectangle(50, 0, 72, 9)])
    assert ossd("count", layer, f"--output={tmp_path}/map.html").status == 0
    page = desktop.open_file(tmp_path / "map.html")
    page.click("#review")
    page.click("#fit")
    desktop.press_keys("a")
    download = desktop.download_file("geojson")
    assert [record["x"] for record in read_properties(download)] == [None] * 3
    assert ossd("count", download, f"--output={tmp_path}/counts.csv").status == 0
    added = read_rows(tmp_path / "counts.csv")[-1]
    assert float(added["length_m"]) == pytest.approx(4.4, abs=0.02)
