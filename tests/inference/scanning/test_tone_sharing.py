import numpy as np
import pytest
import rasterio
from PIL import Image

from ossd_jax import Detector
from ossd_jax.formats.rasters.images import open_image, read_image
from ossd_jax.imaging.windows import Window
from ossd_jax.inference.scanning import detect_in_file
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.inference.scanning.tone_sharing import share_tone_curves
from ossd_jax.records import ImageEntry
from ossd_jax.scenes import draw_scene
from tests.raster_fixtures import create_utm_transform, write_raster

SIZE = 768
BORDER = 96
MASK_TYPES = ("untagged", "nodata", "NODATA_VALUES", "alpha", "mask", "masked array")


@pytest.fixture(scope="module")
def detector():
    return Detector.load()


@pytest.fixture(scope="module")
def scene():
    return draw_scene(3, size=(SIZE, SIZE))[0]


@pytest.fixture(scope="module")
def dark_scene(scene):
    """Darker on the left, so that a curve for each part would differ from that of the whole."""
    return (scene * np.linspace(0.1, 0.4, SIZE)[:, None]).astype(np.uint8)


def create_entry(path):
    return ImageEntry(path.name, path)


def encode_randomly(scene, rng):
    """Returns `scene` in a random dtype and range, with a border and bright outliers; and the border's fill value."""
    dtype, maximum, fill_values = [
        ("uint8", 255, (0, 255)),
        ("uint16", 4095, (0, 65535)),
        ("uint16", 65535, (0, 65535)),
        ("int16", 32767, (-32768, -9999)),
        ("float32", 1, (-9999, -3.4028234663852886e38)),
    ][rng.integers(5)]
    gain = rng.uniform(0.2, 0.5)
    values = (scene / 255 * gain + rng.uniform(0, 0.1)) * maximum
    values[rng.random(scene.shape[:2]) < 1e-4] = maximum
    values = np.pad(values, ((BORDER, 0), (BORDER, 0), (0, 0)), constant_values=(fill_value := rng.choice(fill_values)))
    # A cloud that hides no vehicle.
    values[BORDER - 58 : BORDER, BORDER : BORDER + 300] = rng.uniform(0.9, 0.99) * maximum
    return values.astype(dtype), fill_value.item()


def detect_with_mask_type(detector, path, values, fill_value, mask_type):
    valid = (values != fill_value).any(axis=2)
    if mask_type == "masked array":
        return detector(np.ma.masked_equal(values, fill_value), 0.2)
    if mask_type == "alpha":
        write_raster(
            path,
            np.dstack([values, valid.astype(values.dtype)]),
            create_utm_transform(),
            photometric="RGB",
            alpha="YES",
        )
    else:
        write_raster(path, values, create_utm_transform(), nodata=fill_value if mask_type == "nodata" else None)
    with rasterio.open(path, "r+") as dataset:
        if mask_type == "mask":
            dataset.write_mask(valid)
        if mask_type == "NODATA_VALUES":
            dataset.update_tags(NODATA_VALUES=" ".join([str(fill_value)] * 3))
    return detect_in_file(detector, create_entry(path))


@pytest.fixture(scope="module")
def reference_centres(detector, scene):
    return detector(np.pad(scene, ((BORDER, 0), (BORDER, 0), (0, 0))), 0.2).boxes[:, :2]


@pytest.mark.parametrize("seed", range(18))
def test_encoding_does_not_change_the_vehicles(detector, scene, reference_centres, tmp_path, seed):
    values, fill_value = encode_randomly(scene, np.random.default_rng(seed))
    detections = detect_with_mask_type(detector, tmp_path / "a.tif", values, fill_value, MASK_TYPES[seed % 6])
    distances = np.linalg.norm(reference_centres[:, None] - detections.boxes[:, :2], axis=-1)
    assert len(reference_centres) > 50
    assert (distances.min(axis=1) < 4).mean() >= 0.95
    assert (distances.min(axis=0) < 4).mean() >= 0.95


def test_detector_reports_nothing_under_a_mask(detector, scene):
    mask = np.zeros(scene.shape, bool)
    mask[:, :400] = True
    assert (detector(scene, 0.2).boxes[:, 0] < 390).sum() > 5
    assert detector(np.ma.array(scene, mask=mask), 0.2).boxes[:, 0].min() > 390


@pytest.mark.parametrize("normalize", [True, False])
def test_file_and_array_give_the_same_vehicles(detector, dark_scene, tmp_path, normalize):
    Image.fromarray(dark_scene).save(tmp_path / "a.png")
    actual = detect_in_file(detector, ImageEntry("a", tmp_path / "a.png", gsd=0.2), normalize=normalize)
    np.testing.assert_allclose(actual.boxes, detector(dark_scene, 0.2, normalize=normalize).boxes, atol=1e-4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_curve_does_not_depend_on_window_or_downsampling(dark_scene, tmp_path, name):
    Image.fromarray(dark_scene).save(tmp_path / name)
    expected = read_image(tmp_path / name)[:256, :256]
    assert expected.mean() > 2 * dark_scene[:256, :256].mean()
    np.testing.assert_array_equal(open_image(tmp_path / name).read(Window(0, 0, 256, 256)).rgb, expected)
    downsampled = open_image(tmp_path / name).read(Window(0, 0, 32, 32), 8).rgb
    assert abs(downsampled.mean() - expected.mean()) < 2


def write_rasters(directory, images):
    lefts = np.cumsum([0, *(image.shape[1] for image in images)])
    paths = [
        write_raster(directory / f"{i}.tif", image, create_utm_transform(left=lefts[i]))
        for i, image in enumerate(images)
    ]
    return [read_raster_info(create_entry(path)) for path in paths]


def test_adjoining_rasters_get_the_pixels_of_the_full_mosaic(dark_scene, tmp_path):
    rasters = write_rasters(tmp_path, np.split(dark_scene, [128, 384], axis=1))
    shared = share_tone_curves(rasters)
    expected = read_image(write_raster(tmp_path / "whole.tif", dark_scene)).astype(int)
    separate = np.hstack([read_image(raster.path) for raster in rasters])
    actual = np.hstack([read_image(raster.path, normalize=raster.normalize) for raster in shared])
    assert np.abs(actual - expected).mean() < 8 < 20 < np.abs(separate - expected).mean()
    assert shared[0].fingerprint != rasters[0].fingerprint
    assert share_tone_curves(rasters[::-1])[0].normalize == shared[0].normalize


def test_adjoining_rasters_with_different_exposures_keep_separate_curves(scene, tmp_path):
    rasters = share_tone_curves(write_rasters(tmp_path, [scene[:, :384] // 5, scene[:, 384:]]))
    for raster in rasters:
        np.testing.assert_array_equal(read_image(raster.path, normalize=raster.normalize), read_image(raster.path))


@pytest.mark.parametrize("flag", ["--normalize", "--nonormalize"])
def test_overlay_shows_the_pixels_that_the_detector_saw(ossd, dark_scene, tmp_path, flag):
    path = write_raster(tmp_path / "a.tif", dark_scene, create_utm_transform())
    options = [f"--output={tmp_path / 'a.csv'}", f"--overlay={tmp_path}", "--min_score=1", flag]
    assert ossd("detect", path, *options).status == 0
    expected = read_image(path, normalize=flag == "--normalize")
    assert np.abs(np.asarray(Image.open(tmp_path / "a.overlay.jpg"), int) - expected).mean() < 4
