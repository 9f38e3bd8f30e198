import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import parse_crs, read_georeference
from ossd_jax.formats.rasters.images import open_image, read_image, read_image_size
from ossd_jax.imaging.windows import Window

RGB = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8), (93, 61))


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape and actual.dtype == np.uint8
    return np.abs(actual.astype(float) - expected).mean()


def save_with_orientation(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(path, exif=exif, **({} if path.suffix == ".tif" else {"quality": 95}))
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    expected = save_with_orientation(path, orientation)
    assert read_image_size(path) == ((93, 61) if orientation < 5 else (61, 93))
    assert compute_mean_error(read_image(path), expected) < 0.5


@pytest.mark.parametrize("factor", [2, 4, 16])
@pytest.mark.parametrize("name, orientation", [("a.jpg", 1), ("a.jpg", 3), ("a.jpg", 6), ("a.png", 1), ("a.tif", 1)])
def test_downsampled_read_averages_blocks_from_top_left(tmp_path, name, orientation, factor):
    expected = save_with_orientation(tmp_path / name, orientation)
    height, width = expected.shape[0] // factor, expected.shape[1] // factor
    blocks = expected[: height * factor, : width * factor].reshape(height, factor, width, factor, 3).mean(axis=(1, 3))
    assert (
        compute_mean_error(open_image(tmp_path / name).read(Window(1, 1, width, height), factor).rgb, blocks[1:, 1:])
        < 3
    )


@pytest.mark.parametrize(
    "mode, name",
    [(mode, f"a.{extension}") for mode in ("L", "LA", "P", "RGBA", "1") for extension in ("png", "tif")]
    + [("L", "a.jpg"), ("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("RGB", "a.bmp"), ("P", "a.gif"), ("RGB", "a.jp2")],
)
def test_read_image_converts_every_mode_to_rgb(tmp_path, mode, name):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        assert compute_mean_error(read_image(tmp_path / name), np.asarray(image.convert("RGB"))) < 1.5


def test_read_image_stretches_16_bit_png(tmp_path):
    full_range = cv2.normalize(RGB, None, 0, 255, cv2.NORM_MINMAX)
    cv2.imwrite(str(tmp_path / "a.png"), full_range[..., ::-1].astype(np.uint16) * 22)
    assert compute_mean_error(read_image(tmp_path / "a.png"), full_range) < 5


def test_read_image_detects_format_from_content(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "really_png.jpg", "PNG")
    assert compute_mean_error(read_image(tmp_path / "really_png.jpg"), RGB) == 0


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp", ".jp2"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_read_image_rejects_truncated_file(tmp_path, capfd, suffix, fraction):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=f"^{path}: .*corrupt"):
        read_image(path)
    assert capfd.readouterr().err == ""


def test_read_image_rejects_jpeg_with_missing_bytes(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).save(path, quality=95)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + data[len(data) // 2 + 500 :])
    with pytest.raises(InputError, match="corrupt"):
        read_image(path)


def test_read_image_accepts_padding_in_jpeg_header(tmp_path):
    path = tmp_path / "a.jpg"
    expected = save_with_orientation(path, 1)
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    assert compute_mean_error(read_image(path), expected) < 0.5


def test_read_image_rejects_oversized_image_from_header(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert read_image_size(path) == (40_000, 40_000)
    with pytest.raises(InputError, match="limit of 500 megapixels"):
        read_image(path)


def test_read_image_rejects_missing_file_and_directory(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_image_size(tmp_path / "absent.jpg")
    with pytest.raises(InputError, match="not a file"):
        read_image(tmp_path)


def test_exif_orientation_applies_above_the_size_limit_of_pillow(tmp_path, monkeypatch):
    expected = save_with_orientation(tmp_path / "a.jpg", 6)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image_size(tmp_path / "a.jpg") == (61, 93)
    assert compute_mean_error(read_image(tmp_path / "a.jpg"), expected) < 1


def test_progressive_jpeg_above_the_default_memory_limit_of_gdal_is_read(tmp_path):
    # With no AC scans, a uniform image is one zero bit per block, so a valid file is cheap to build.
    width, height = 30_000, 9_600
    segments = {
        0xDB: bytes([0] + [1] * 64),
        0xC2: struct.pack(">BHHB", 8, height, width, 1) + bytes([1, 0x11, 0]),
        0xC4: bytes([0, 1] + [0] * 16),
        0xDA: bytes([1, 1, 0, 0, 0, 0]),
    }
    header = b"".join(struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data for marker, data in segments.items())
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8" + header + bytes(width * height // 64 // 8) + b"\xff\xd9")
    assert (open_image(tmp_path / "a.jpg", normalize=False).read(Window(0, 0, 8, 8)).rgb == 128).all()


@pytest.mark.parametrize(
    ("name", "sidecar"), [("a.jpg", "a.jpw"), ("a.jpeg", "a.jpw"), ("a.JPG", "a.Jgw"), ("a.png", "a.pngw")]
)
def test_world_file_spellings_of_gdal_are_read(tmp_path, name, sidecar):
    Image.fromarray(RGB).save(tmp_path / name)
    (tmp_path / sidecar).write_text("0.2\n0\n0\n-0.2\n691000\n5335000\n")
    assert read_georeference(tmp_path / name, parse_crs("EPSG:32632")).gsd == pytest.approx(0.2, rel=0.01)
