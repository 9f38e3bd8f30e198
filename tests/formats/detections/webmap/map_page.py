"""A page object for the HTML map, and results to show in it."""

import csv
import dataclasses
import io
import json

import numpy as np
import shapely
from PIL import Image

from ossd_jax.analysis.zone_assignment import add_zones
from ossd_jax.formats.detections.registry import write_result_file
from ossd_jax.formats.vector_layers import Polygons
from tests.raster_fixtures import compute_geodesic_offsets, make_rectangle, make_results, to_lonlat


def make_polygon(left, top, right, bottom):
    return shapely.Polygon(to_lonlat(make_rectangle(left, top, right, bottom)))


def make_map_results(boxes, *, path=None, size=(400, 300), zones=None, front_scores=None, **options):
    """Returns `make_results` with a searched area. `zones` is a pair of pixel rectangles and their attributes."""
    results = make_results(boxes, path=path, size=size, **options)
    (image,) = results.images
    detections = image.detections
    if front_scores is not None:
        detections = dataclasses.replace(detections, front_scores=np.array(front_scores))
    image = dataclasses.replace(
        image, detections=detections, searched_area=make_polygon(0, 0, *size), has_imagery=path is not None
    )
    results = dataclasses.replace(results, images=[image])
    if zones is None:
        return results
    rectangles, attributes = zones
    return add_zones(results, Polygons(np.array([make_polygon(*bounds) for bounds in rectangles]), attributes))


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_properties(path):
    return [feature["properties"] for feature in json.loads(path.read_text(encoding="utf-8"))["features"]]


def get_pixel_boxes(records):
    boxes = np.array([[record[name] for name in ("x", "y", "length", "width", "angle")] for record in records], float)
    return np.column_stack([boxes[:, :4], np.radians(boxes[:, 4])])


class MapPage:
    def __init__(self, page, directory):
        self.page = page
        self.directory = directory

    def open_file(self, path):
        self.page.goto(path.as_uri())
        self.page.wait_for_selector("body.ready")
        return self.page

    def open_results(self, results):
        write_result_file(self.directory / "map.html", results)
        return self.open_file(self.directory / "map.html")

    def read_count(self, selector="#count"):
        return int(self.page.text_content(selector).replace(",", ""))

    def read_zone_table(self):
        return self.page.eval_on_selector_all(
            "#zone-rows tr",
            "rows => rows.map((row) => [...row.querySelectorAll('button, td')].map((c) => c.textContent))",
        )

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def download_file(self, kind):
        self.page.click("#downloads summary")
        with self.page.expect_download() as download:
            self.page.click(f"#download-{kind}")
        path = self.directory / "downloads" / download.value.suggested_filename
        download.value.save_as(path)
        return path

    def locate_pixel(self, x, y, *, size=(400, 300)):
        """Returns the screen position of a pixel of a `make_map_results` image, whose centre is the map's origin."""
        origin, point = to_lonlat([np.array(size) / 2, (x, y)])
        east, north = compute_geodesic_offsets(origin.round(6), [point])[0]
        script = """async (point) => {
            const { map } = await import("map_view");
            const { left, top } = map.getContainer().getBoundingClientRect();
            const { x, y } = map.latLngToContainerPoint(point);
            return [left + x, top + y];
        }"""
        return self.page.evaluate(script, [-north, east])

    def locate_element(self, selector):
        bounds = self.page.locator(selector).bounding_box()
        return np.array([bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2])

    def drag_mouse(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()

    def take_screenshot(self):
        """Returns the screen as RGB, with the side panel blacked out."""
        self.page.wait_for_function("() => !document.querySelector('.leaflet-tile:not(.leaflet-tile-loaded)')")
        self.page.evaluate("() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
        pixels = np.asarray(Image.open(io.BytesIO(self.page.screenshot())).convert("RGB")).astype(int)
        pixels[:, : int(self.page.locator("#map").bounding_box()["x"])] = 0
        return pixels


def find_colour(pixels, colour, tolerance=40):
    """Returns the (x, y) of the `pixels` that have `colour`."""
    return np.argwhere(np.abs(pixels - colour).max(axis=-1) < tolerance)[:, ::-1]
