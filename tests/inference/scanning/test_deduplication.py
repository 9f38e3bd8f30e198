import numpy as np
import pytest
import rasterio
from rasterio.vrt import WarpedVRT

from ossd_jax.inference.scanning.deduplication import deduplicate_detections
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.inference.scanning.scanner import RasterScanner
from ossd_jax.inference.scanning.tasks import DetectionOptions
from ossd_jax.records import ImageEntry
from tests.fakes import FakeDetector
from tests.raster_fixtures import UTM, assert_same_boxes, create_utm_transform, draw_boxes_image, write_raster

# Across x = 300 and y = 300 at every offset, and one on the corner that four rasters share.
CARS = [[286 + 2 * step, 15 + 17 * step, 24, 10, 0] for step in range(15)]
CARS += [[15 + 17 * step, 286 + 2 * step, 24, 10, np.pi / 2] for step in range(15)]
CARS += [[300, 300, 24, 10, 0.7], [500, 500, 24, 10, 2]]
SCENE = draw_boxes_image((600, 600), CARS)


def write_chip(directory, left, top, right, bottom):
    return write_raster(
        directory / f"{left}_{top}.tif", SCENE[top:bottom, left:right], create_utm_transform(0.2, left, top)
    )


def detect_deduplicated(paths):
    """Returns the boxes in the pixels of `SCENE`, with each raster's angles, and the failures."""
    scan = RasterScanner(DetectionOptions(FakeDetector()))(
        [read_raster_info(ImageEntry(path.name, path)) for path in paths]
    )
    boxes = []
    for raster, detections in deduplicate_detections(scan.detections, scan.searched_areas, iou_threshold=0.15).items():
        metres = raster.georeference.to_crs(detections.boxes[:, :2], UTM) - (
            create_utm_transform().c,
            create_utm_transform().f,
        )
        boxes.append(np.column_stack([metres / (0.2, -0.2), detections.boxes[:, 2:4] * raster.georeference.gsd / 0.2]))
        boxes[-1] = np.column_stack([boxes[-1], detections.boxes[:, 4]])
    return np.concatenate(boxes), scan.failures


@pytest.mark.parametrize("overlap", [0, 3, 60])
def test_deduplication_keeps_each_vehicle_once_and_untruncated(tmp_path, overlap):
    halves = [(0, 300 + overlap), (300 - overlap, 600)]
    paths = [write_chip(tmp_path, left, top, right, bottom) for left, right in halves for top, bottom in halves]
    assert_same_boxes(detect_deduplicated(paths)[0], CARS)


def test_deduplication_joins_rasters_along_nodata_borders(tmp_path):
    west = np.arange(600)[:, None] < 300
    paths = [
        write_raster(tmp_path / f"{name}.tif", SCENE * valid, create_utm_transform(), nodata=0)
        for name, valid in (("west", west), ("east", ~west))
    ]
    assert_same_boxes(detect_deduplicated(paths)[0], CARS)


def test_deduplication_joins_rasters_with_different_crs(tmp_path):
    with (
        rasterio.open(write_chip(tmp_path, 297, 0, 600, 600)) as source,
        WarpedVRT(source, crs=3857, nodata=0) as warped,
    ):
        east = write_raster(tmp_path / "e.tif", np.moveaxis(warped.read(), 0, -1), warped.transform, 3857, nodata=0)
    assert_same_boxes(detect_deduplicated([write_chip(tmp_path, 0, 0, 300, 600), east])[0], CARS, tolerance_pixels=2)


def test_corrupt_raster_does_not_affect_its_neighbour(tmp_path):
    intact, corrupt = write_chip(tmp_path, 0, 0, 400, 600), write_chip(tmp_path, 400, 0, 600, 600)
    corrupt.write_bytes(corrupt.read_bytes()[:5000])
    boxes, failures = detect_deduplicated([intact, corrupt])
    assert_same_boxes(boxes, CARS[:-1])
    assert [raster.path for raster in failures] == [corrupt]
