import cv2
import numpy as np
import pytest

from ossd_jax.imaging.radiometry import ToneCurve, convert_to_rgb
from ossd_jax.scenes import draw_scene


@pytest.fixture(scope="module")
def scene():
    """Well exposed, with the full 8-bit range."""
    image = draw_scene(3, size=(640, 480))[0].astype(float)
    low, high = np.percentile(image, (0.3, 99.7))
    return np.round(255 * np.clip((image - low) / (high - low), 0, 1) ** 0.8).astype(np.uint8)


def compute_error(actual, expected):
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64"])
def test_convert_to_rgb_keeps_well_exposed_8_bit_values(scene, dtype):
    rgb, valid = convert_to_rgb(scene.astype(dtype))
    np.testing.assert_array_equal(rgb, scene)
    assert valid is None


@pytest.mark.parametrize(("gain", "offset"), [(0.25, 0), (15.99 / 255, 0), (0.27, 60)], ids=["dark", "4-bit", "haze"])
def test_convert_to_rgb_stretches_low_range_unless_disabled(scene, gain, offset):
    image = (scene * gain + offset).astype(np.uint8)
    quantization_step = 1 / gain
    assert compute_error(convert_to_rgb(image)[0], scene) < max(quantization_step, 8)
    np.testing.assert_array_equal(convert_to_rgb(image, normalize=False)[0], image)


@pytest.mark.parametrize(("dtype", "maximum"), [("uint8", 255), ("uint16", 4095), ("float32", 0.3)])
def test_convert_to_rgb_brightens_linear_light(scene, dtype, maximum):
    image = ((scene / 255) ** 2.2 * maximum).astype(dtype)
    assert np.median(convert_to_rgb(image, normalize=False)[0]) < 60
    assert 80 < np.median(convert_to_rgb(image)[0]) < 110


def test_convert_to_rgb_removes_haze_from_dark_scene(scene):
    dark = 255 * (scene / 255) ** 3.5
    expected = convert_to_rgb(dark.astype(np.uint8))[0]
    assert compute_error(convert_to_rgb((dark / 2 + 70).astype(np.uint8))[0], expected) < 6


def test_convert_to_rgb_is_continuous_in_exposure(scene):
    images = [(scene[::3, ::3] * gain).astype(np.uint8) for gain in np.arange(0.2, 1, 0.01)]
    medians = [np.median(convert_to_rgb(image)[0]) for image in images]
    # Switching the correction on at a threshold would jump by about 60 levels.
    assert np.abs(np.diff(medians)).max() < 20


@pytest.mark.parametrize("outlier_type", ["patch", "noisy patch", "hot pixels", "cloud"])
def test_convert_to_rgb_ignores_bright_outliers(scene, outlier_type):
    rng = np.random.default_rng(0)
    image = scene * 8.0 + 100
    expected = convert_to_rgb(image.astype(np.uint16))[0]
    added = np.zeros(scene.shape[:2])
    if outlier_type == "hot pixels":
        added[rng.random(added.shape) < 0.01] = 1
        added *= rng.uniform(4000, 60_000, added.shape)
    else:
        added[100:300, 100:400] = rng.uniform(10_000, 30_000, (200, 300)) if outlier_type == "noisy patch" else 10_000
    if outlier_type == "cloud":
        added = cv2.GaussianBlur(added, (0, 0), 12)
    rgb = convert_to_rgb((image + added[..., None]).astype(np.uint16))[0]
    assert compute_error(rgb[added < 1], expected[added < 1]) < 5


def test_convert_to_rgb_does_not_classify_land_beside_water_as_cloud(scene):
    image = scene * 8.0 + 100
    image[:, 128:] = np.random.default_rng(0).normal(150, 8, image[:, 128:].shape)
    land = convert_to_rgb(image.astype(np.uint16), normalize=False)[0][:, :128]
    assert compute_error(land, scene[:, :128]) < 12


@pytest.mark.parametrize(
    ("dtype", "fill_value"), [("float32", -9999), ("float32", -3.4028235e38), ("int16", -32768), ("uint16", 65535)]
)
def test_convert_to_rgb_masks_untagged_fill_value(scene, dtype, fill_value):
    image = (scene * 8.0 + 100).astype(dtype)
    image[:, :416] = fill_value
    is_fill = image == np.dtype(dtype).type(fill_value)
    rgb, valid = convert_to_rgb(image)
    np.testing.assert_array_equal(valid, ~is_fill[..., 0])
    assert compute_error(rgb[valid], convert_to_rgb(np.ma.array(image, mask=is_fill))[0][valid]) < 1


def test_convert_to_rgb_ignores_masked_pixels(scene):
    dark = scene // 4
    mask = np.zeros(scene.shape, bool)
    mask[:300] = True
    rgb, valid = convert_to_rgb(np.ma.array(np.where(mask, scene, dark), mask=mask))
    np.testing.assert_array_equal(valid, ~mask[..., 0])
    assert compute_error(rgb[300:], convert_to_rgb(dark[300:])[0]) < 3


def test_convert_to_rgb_limits_noise_gain_of_uniform_image():
    field = np.random.default_rng(0).normal(120, 2, (200, 200, 3)).astype(np.uint8)
    # A stretch between the percentiles would give about 41.
    assert convert_to_rgb(field)[0].std() < 15


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "uint64", "float16", "float64", ">u2"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (40, 40), (0, 5)])
def test_convert_to_rgb_accepts_degenerate_arrays(dtype, shape):
    noise = np.random.default_rng(0).integers(0, 100, (*shape, 3)).astype(dtype)
    for image in (noise, np.zeros_like(noise), np.ma.array(noise, mask=True), noise * np.nan):
        rgb = convert_to_rgb(image)[0]
        assert rgb.shape == noise.shape and rgb.dtype == np.uint8


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "float32"])
def test_tone_curve_follows_its_formula(dtype):
    values = np.arange(256).reshape(16, 16, 1)
    expected = 255 * np.clip((values - 10) / 190, 0, 1) ** 0.5
    actual = ToneCurve(10, 200, 0.5).apply(values.astype(dtype))
    np.testing.assert_allclose(actual, expected.repeat(3, axis=2), atol=0.6)


@pytest.mark.parametrize("shape", [(3, 5, 3), (101, 99, 3), (101, 99, 1), (128, 64, 3)])
def test_8_bit_curve_matches_its_formula_in_any_memory_layout(shape):
    curve = ToneCurve(10, 200, 0.6)
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = np.broadcast_to(np.round(255 * np.clip((values - 10.0) / 190, 0, 1) ** 0.6), (*shape[:2], 3))
    planar = np.moveaxis(np.moveaxis(values, -1, 0).copy(), 0, -1)
    for array in (values, planar, np.repeat(values, 2, axis=1)[:, ::2]):
        np.testing.assert_array_equal(curve.apply(array), expected)
        np.testing.assert_array_equal(curve.apply(array, out=np.empty(expected.shape, np.uint8)), expected)
        np.testing.assert_array_equal(array, np.random.default_rng(0).integers(0, 256, shape, np.uint8))
