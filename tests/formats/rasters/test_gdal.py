import functools
import io

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageCms
from rasterio.enums import ColorInterp, Resampling

from ossd_jax.errors import InputError
from ossd_jax.formats.rasters.images import open_image, read_image
from ossd_jax.imaging.windows import Window
from tests.raster_fixtures import create_utm_transform, write_raster

RGB = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
FULL_WINDOW = Window(0, 0, 96, 64)
NODATA_BORDER = np.broadcast_to(np.arange(96) < 40, (64, 96))


@pytest.mark.parametrize(
    "dtype, maximum, offset", [("uint16", 5700, 0), ("uint16", 65535, 0), ("int16", 2047, -300), ("float32", 1, 0)]
)
def test_read_image_stretches_high_bit_depth_to_8_bits(tmp_path, dtype, maximum, offset):
    path = write_raster(tmp_path / "a.tif", (RGB / 255 * maximum + offset).astype(dtype))
    np.testing.assert_allclose(read_image(path), RGB.astype(int), atol=1)


def test_tone_curve_is_shared_by_windows_and_ignores_glints_and_nodata(tmp_path):
    expected = np.where(np.arange(64)[:, None, None] < 32, RGB // 8, RGB)
    values = np.where(NODATA_BORDER[..., None], 60_000, expected.astype(np.uint16) * 20).astype(np.uint16)
    values[-1, -1] = 50_000
    raster = open_image(write_raster(tmp_path / "a.tif", values, nodata=60_000), normalize=False)
    np.testing.assert_allclose(raster.read(Window(40, 0, 96, 32)).rgb, expected[:32, 40:].astype(int), atol=1)


@pytest.mark.parametrize("encoding", ["nodata", "nan", "alpha", "mask", "NODATA_VALUES"])
def test_read_masks_every_nodata_encoding(tmp_path, encoding):
    pixels = np.where(NODATA_BORDER[..., None], 0, RGB)
    pixels[0, -1] = 0, 0, 9  # One band at the nodata value is a colour.
    path = tmp_path / "a.tif"
    if encoding == "nan":
        write_raster(path, np.where(NODATA_BORDER[..., None], np.nan, pixels).astype(np.float32))
    elif encoding == "alpha":
        write_raster(path, np.dstack([pixels, ~NODATA_BORDER * np.uint8(255)]), photometric="RGB", alpha="YES")
    else:
        write_raster(path, pixels, create_utm_transform(), nodata=0 if encoding == "nodata" else None)
    if encoding == "mask":
        with rasterio.open(path, "r+") as dataset:
            dataset.write_mask(~NODATA_BORDER)
    if encoding == "NODATA_VALUES":
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(NODATA_VALUES="0 0 0")
    rgb, valid = open_image(path).read(FULL_WINDOW)
    np.testing.assert_array_equal(valid, ~NODATA_BORDER)
    np.testing.assert_allclose(rgb, pixels.astype(int), atol=1)
    np.testing.assert_array_equal(open_image(path).read(Window(0, 0, 24, 16), 4).valid, ~NODATA_BORDER[::4, ::4])


@pytest.mark.parametrize(
    "fourth_band", [RGB[..., 0] * ~NODATA_BORDER, np.zeros_like(RGB[..., 0])], ids=["infrared", "padding"]
)
def test_read_ignores_fourth_band_mistagged_as_alpha(tmp_path, fourth_band):
    path = write_raster(tmp_path / "a.tif", np.dstack([RGB, fourth_band]), photometric="RGB", alpha="YES")
    rgb, valid = open_image(path).read(FULL_WINDOW)
    assert valid is None
    np.testing.assert_array_equal(rgb, RGB)


@pytest.mark.parametrize(
    "attribute, value",
    [
        ("descriptions", ("Coastal", "Blue", "Green", "Red")),
        ("colorinterp", (ColorInterp.undefined, ColorInterp.blue, ColorInterp.green, ColorInterp.red)),
    ],
)
def test_read_image_selects_bands_by_name(tmp_path, attribute, value):
    path = write_raster(tmp_path / "a.tif", RGB[..., [1, 2, 1, 0]], create_utm_transform(), photometric="MINISBLACK")
    with rasterio.open(path, "r+") as dataset:
        setattr(dataset, attribute, value)
    np.testing.assert_array_equal(read_image(path), RGB)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_read_image_uses_requested_bands(tmp_path, name):
    path = write_raster(tmp_path / name, RGB)
    np.testing.assert_array_equal(read_image(path, (3, 2, 1)), RGB[..., ::-1])
    np.testing.assert_array_equal(read_image(path, (2,)), RGB[..., [1, 1, 1]])
    with pytest.raises(InputError, match="no band 5"):
        read_image(path, (5, 3, 2))


def test_read_uses_overviews(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.full_like(RGB, 200), create_utm_transform())
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2], Resampling.average)
    with rasterio.open(path, "r+") as dataset:
        dataset.write(np.zeros((3, 64, 96), np.uint8))
    raster = open_image(path)
    assert [raster.read(Window(0, 0, 8, 8), factor).rgb.mean() for factor in (1, 2, 4)] == [0, 200, 200]


def test_read_returns_window_of_raster_larger_than_memory(tmp_path):
    profile = {"width": 200_000, "height": 100_000, "count": 3, "dtype": "uint8", "tiled": True, "sparse_ok": True}
    with rasterio.open(tmp_path / "a.tif", "w", transform=create_utm_transform(), bigtiff="YES", **profile) as dataset:
        dataset.write(np.moveaxis(RGB, -1, 0), window=((9000, 9064), (150_000, 150_096)))
    np.testing.assert_array_equal(open_image(tmp_path / "a.tif").read(Window(150_000, 9000, 150_096, 9064)).rgb, RGB)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("photometric", ["CIELAB", "ICCLAB", "ITULAB"])
def test_lab_tiff_matches_its_rgb_source(tmp_path, photometric, dtype):
    rgb = RGB // 3 + RGB[..., :1] // 2
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    # LittleCMS is the oracle. Its array holds L from 0 to 255, and a and b in two's complement.
    lab = np.asarray(ImageCms.profileToProfile(Image.fromarray(rgb), *profiles, outputMode="LAB"))
    maximum = np.iinfo(dtype).max
    chroma = lab[..., 1:].view(np.int8).astype(float)
    encoded_chroma = {
        "CIELAB": chroma % 256 * (maximum + 1) / 256,
        "ICCLAB": (chroma + 128) * (maximum + 1) / 256,
        "ITULAB": np.add(chroma, (85, 75)) / (170, 200) * maximum,
    }[photometric]
    values = np.dstack([lab[..., 0] / 255 * maximum, encoded_chroma]).round().astype(dtype)
    path = write_raster(tmp_path / "a.tif", values, photometric="RGB")
    # GDAL cannot write raw Lab, so the PhotometricInterpretation entry is replaced.
    entry = b"\x06\x01\x03\x00\x01\x00\x00\x00"
    code = {"CIELAB": 8, "ICCLAB": 9, "ITULAB": 10}[photometric]
    path.write_bytes(path.read_bytes().replace(entry + b"\x02", entry + bytes([code])))
    assert np.abs(read_image(path, normalize=False) - rgb.astype(int)).mean() < 2


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_min_is_white_tiff_is_inverted(tmp_path, dtype):
    maximum = np.iinfo(dtype).max
    values = maximum - RGB[..., :1].astype(dtype) * (maximum // 255)
    path = write_raster(tmp_path / "a.tif", values, photometric="MINISWHITE")
    np.testing.assert_allclose(read_image(path), RGB[..., [0, 0, 0]].astype(int), atol=1)


def test_16_bit_cmyk_tiff_is_converted(tmp_path):
    values = np.asarray(Image.fromarray(RGB).convert("CMYK")).astype(np.uint16) * 257
    np.testing.assert_array_equal(read_image(write_raster(tmp_path / "a.tif", values, photometric="CMYK")), RGB)


def test_4_bit_tiff_is_scaled_to_8_bits(tmp_path):
    path = write_raster(tmp_path / "a.tif", RGB // 16, nbits=4)
    np.testing.assert_array_equal(read_image(path, normalize=False), RGB // 16 * 17)


def test_files_lists_the_sources_of_nested_vrts(tmp_path):
    paths = [write_raster(tmp_path / "a.tif", RGB, create_utm_transform())]
    for name in ("inner.vrt", "middle.vrt", "outer.vrt"):
        source = f'<SimpleSource><SourceFilename relativeToVRT="1">{paths[-1].name}</SourceFilename></SimpleSource>'
        band = f'<VRTRasterBand dataType="Byte" band="1">{source}</VRTRasterBand>'
        paths.append(tmp_path / name)
        paths[-1].write_text(f'<VRTDataset rasterXSize="96" rasterYSize="64">{band}</VRTDataset>')
    assert sorted(open_image(paths[-1]).files) == sorted(paths)


@pytest.mark.parametrize(("driver", "size"), [("COG", 3072), ("GTiff", 8192)])
def test_tone_curve_reads_a_small_fraction_of_a_large_raster(tmp_path, monkeypatch, driver, size):
    values = np.tile(RGB[:, :64, :1] // 8, (size // 64, size // 64, 1))
    options = (
        {"blocksize": 256, "overview_resampling": "nearest"}
        if driver == "COG"
        else {"blockxsize": 128, "blockysize": 128, "tiled": True}
    )
    path = write_raster(tmp_path / "a.tif", values, create_utm_transform(), driver=driver, compress="none", **options)
    byte_counts = []

    class CountingFile(io.FileIO):
        def read(self, size=-1):
            data = super().read(size)
            byte_counts.append(len(data))
            return data

    monkeypatch.setattr(rasterio, "open", functools.partial(rasterio.open, opener=CountingFile))
    assert open_image(path).read(FULL_WINDOW).rgb.max() > 200
    assert 0 < sum(byte_counts) < 0.05 * path.stat().st_size
