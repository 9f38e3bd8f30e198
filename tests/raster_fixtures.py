"""Synthetic rasters, polygons and results, so that tests of scanning and output formats need no trained weights."""

import json
import warnings
from pathlib import Path

import cv2
import numpy as np
import rasterio
import rasterio.warp
from affine import Affine

from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.georeference import Georeference
from ossd_jax.imaging.windows import Window
from ossd_jax.records import Detections, ImageEntry

UTM = rasterio.CRS.from_epsg(32632)
EAST, NORTH = 691_000, 5_335_000  # Munich, where grid north is about 1.9 degrees east of true north.
CLASSES = ("small_vehicle", "large_vehicle")


def create_utm_transform(gsd=0.2, left=0, top=0):
    """Returns a north-up geotransform with `gsd`, offset by `left` and `top` pixels from (EAST, NORTH)."""
    return Affine(gsd, 0, EAST + left * gsd, 0, -gsd, NORTH - top * gsd)


def to_lonlat(pixels, gsd=0.2):
    """Converts `pixels` of `create_utm_transform(gsd)` to longitude and latitude."""
    x, y = np.asarray(pixels, float).T
    return np.array(rasterio.warp.transform(UTM, "EPSG:4326", EAST + x * gsd, NORTH - y * gsd)).T


def compute_geodesic_offsets(origin, points, crs="EPSG:4326"):
    """Returns the metres east and north from `origin` to `points`, using PROJ's geodesics."""
    local = f"+proj=aeqd +lon_0={origin[0]} +lat_0={origin[1]} +datum=WGS84"
    return np.array(rasterio.warp.transform(crs, local, *np.asarray(points, float).T)).T


def write_raster(path, pixels, transform=None, crs=UTM, **profile):
    """Writes `pixels` [height, width, bands] to `path`, georeferenced if `transform` is given."""
    height, width, count = pixels.shape
    georeference = {"transform": transform, "crs": crs} if transform else {}
    shape = {"width": width, "height": height, "count": count, "dtype": pixels.dtype}
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", **shape, **georeference, **profile) as dataset,
    ):
        dataset.write(np.moveaxis(pixels, -1, 0))
    return path


def write_polygons(path, rings, properties=None):
    """Writes `rings`, in pixels of `create_utm_transform()`, and their `properties` to the GeoJSON file `path`."""
    features = [
        {
            "type": "Feature",
            "properties": properties[index] if properties else {},
            "geometry": {"type": "Polygon", "coordinates": [to_lonlat([*ring, ring[0]]).tolist()]},
        }
        for index, ring in enumerate(rings)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path


def make_rectangle(left, top, right, bottom):
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def draw_boxes_image(size, boxes):
    """Returns a grey image of `size` with `boxes` in red and their front halves in yellow."""
    image = np.full((size[1], size[0], 3), 90, np.uint8)
    image[::16] = 80
    for x, y, length, width, angle in boxes:
        forward = np.array([np.cos(angle), np.sin(angle)])
        right = np.array([-np.sin(angle), np.cos(angle)])
        for back, colour in ((-0.5, (255, 0, 0)), (0, (255, 255, 0))):
            offsets = [(0.5, -0.5), (0.5, 0.5), (back, 0.5), (back, -0.5)]
            corners = [
                (x - 0.5, y - 0.5) + along * (length - 1) * forward + across * (width - 1) * right
                for along, across in offsets
            ]
            cv2.fillConvexPoly(image, np.round(np.array(corners) * 16).astype(np.int32), colour, shift=4)
    return image


def assert_same_boxes(actual, expected, tolerance_pixels=1.5):
    """Asserts that `actual` and `expected` match one to one in position, size and heading."""
    actual = np.asarray(actual)
    expected = np.asarray(expected, float)
    assert len(actual) == len(expected)
    nearest = np.linalg.norm(expected[:, None, :2] - actual[:, :2], axis=-1).argmin(axis=1)
    assert len(set(nearest)) == len(expected)
    np.testing.assert_allclose(actual[nearest, :4], expected[:, :4], atol=tolerance_pixels)
    assert np.cos(actual[nearest, 4] - expected[:, 4]).min() > np.cos(np.radians(5))


def make_results(boxes, *, path=None, name="a.tif", size=(400, 300), scores=None, classes=CLASSES, zones=None):
    """Returns results with `boxes` in one image, georeferenced by `create_utm_transform()`."""
    count = len(boxes)
    scores = np.full(count, 0.75) if scores is None else scores
    detections = Detections(
        np.reshape(boxes, (-1, 5)).astype(float), scores, np.arange(count) % 2, np.full(count, 0.625)
    )
    image = ImageResult(
        ImageEntry(name, path or Path(name)),
        detections,
        Window(0, 0, *size),
        Georeference(UTM, create_utm_transform(), *size),
    )
    return DetectionResults([image], classes, zones=zones)
