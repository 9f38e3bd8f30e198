import numpy as np
import pytest
import shapely
from PIL import Image

from ossd_jax.errors import InputError
from ossd_jax.inference.scanning import detect_in_file, tasks
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.inference.scanning.scanner import RasterScanner
from ossd_jax.inference.scanning.tasks import DetectionOptions
from ossd_jax.models.config import ModelConfig
from ossd_jax.records import ImageEntry
from tests.fakes import FakeDetector
from tests.raster_fixtures import assert_same_boxes, create_utm_transform, draw_boxes_image, to_lonlat, write_raster


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(tasks, "_WINDOW_SIZES", dict.fromkeys(tasks._WINDOW_SIZES, 512))


def detect_boxes(path, gsd=None, detector=None):
    return detect_in_file(detector or FakeDetector(), ImageEntry(path.name, path, gsd)).boxes


@pytest.mark.parametrize("name, profile", [("a.tif", {"tiled": True}), ("a.tif", {}), ("a.png", {})])
def test_scanner_is_complete_across_window_boundaries(tmp_path, name, profile):
    # Each row is shifted a little, so that every window boundary cuts some bus near every point of its length.
    buses = [[60 + 100 * column + 2 * row, 20 + 22 * row, 88, 13, 0] for row in range(50) for column in range(10)]
    detector = FakeDetector()
    assert_same_boxes(
        detect_boxes(write_raster(tmp_path / name, draw_boxes_image((1130, 1130), buses), **profile), 0.2, detector),
        buses,
    )
    assert len(detector.calls) >= 3


def test_scanner_splits_a_raster_into_even_windows(tmp_path):
    detector = FakeDetector()
    detect_boxes(write_raster(tmp_path / "a.tif", draw_boxes_image((515, 515), []), tiled=True), 0.2, detector)
    assert len(detector.calls) == 4 and min(min(shape) for shape, _ in detector.calls) > 256


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_scanner_downsamples_fine_imagery_and_reports_original_pixels(tmp_path, name):
    cars = [[301, 203, 96, 40, 0.5], [700, 450, 96, 40, -2]]
    detector = FakeDetector()
    Image.fromarray(draw_boxes_image((1001, 603), cars)).save(tmp_path / name)
    assert_same_boxes(detect_boxes(tmp_path / name, 0.05, detector), cars, tolerance_pixels=3)
    assert detector.calls == [((150, 250), (0.2, 0.2))]


def test_scanner_applies_exif_orientation(tmp_path):
    cars = [[50, 120, 24, 10, 1]]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(draw_boxes_image((100, 200), cars))).save(
        tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0
    )
    assert_same_boxes(detect_boxes(tmp_path / "a.jpg", 0.2), cars)


@pytest.mark.parametrize("tagged", [True, False])
def test_scanner_skips_nodata_borders(tmp_path, tagged):
    cars = [[1900, 100, 24, 10, 0]]
    detector = FakeDetector()
    pixels = draw_boxes_image((2000, 200), cars)
    pixels[:, :1800] = 0
    path = write_raster(tmp_path / "a.tif", pixels, create_utm_transform(), tiled=True, nodata=0 if tagged else None)
    assert_same_boxes(detect_boxes(path, detector=detector), cars)
    ((shape, _),) = detector.calls
    assert shape == (200, 200) or not tagged


def test_scanner_drops_masked_vehicles_but_ignores_vehicle_sized_holes(tmp_path):
    cars = [[100, 100, 24, 10, 0], [250, 100, 24, 10, 0], [350, 50, 24, 10, 0]]
    alpha = np.full((200, 400), 255, np.uint8)
    alpha[60:140, 50:150] = alpha[95:105, 238:262] = 0
    path = write_raster(
        tmp_path / "a.tif", np.dstack([draw_boxes_image((400, 200), cars), alpha]), create_utm_transform(), alpha="YES"
    )
    assert_same_boxes(detect_boxes(path), cars[1:])


def test_area_limits_detections_and_processed_pixels(tmp_path):
    cars = [[x, y, 24, 10, 0] for x in range(50, 1500, 100) for y in (50, 150, 850)]
    detector = FakeDetector()
    path = write_raster(tmp_path / "a.tif", draw_boxes_image((1500, 900), cars), create_utm_transform(), tiled=True)
    area = shapely.Polygon(to_lonlat([(1000, 0), (1260, 0), (1000, 260)]))
    (detections,) = RasterScanner(DetectionOptions(detector), area=area)(
        [read_raster_info(ImageEntry("a", path))]
    ).detections.values()
    assert_same_boxes(detections.boxes, [[x, y, 24, 10, 0] for x, y in [(1050, 50), (1150, 50), (1050, 150)]])
    assert sum(np.prod(shape) for shape, _ in detector.calls) < 400**2


def test_scanner_rejects_coarse_imagery(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: at 0\.5 m per pixel a car is only"):
        detect_boxes(write_raster(tmp_path / "a.tif", draw_boxes_image((50, 50), []), create_utm_transform(0.5)))


def test_fixed_size_model_receives_the_full_image(tmp_path):
    detector = FakeDetector(ModelConfig(gsd=None, input_size=512))
    detect_boxes(write_raster(tmp_path / "a.tif", draw_boxes_image((900, 700), [])), detector=detector)
    assert detector.calls == [((700, 900), None)]
