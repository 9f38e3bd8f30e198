import pickle
from pathlib import Path

import numpy as np
import pytest
import rasterio
from rasterio.vrt import WarpedVRT

from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import read_georeference
from ossd_jax.formats.rasters.images import open_image, read_image
from ossd_jax.formats.sources.credentials import redact_message
from ossd_jax.formats.sources.paths import get_mirror_path, make_labels_unique, parse_source
from ossd_jax.imaging.windows import Window
from tests.raster_fixtures import UTM, create_utm_transform, write_raster

PIXELS = np.random.default_rng(0).integers(1, 256, (30, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("https://SECRET:SECRET@host:8080/a/b.tif?sig=SECRET/SECRET#SECRET", "https://host:8080/a/b.tif"),
        ("HTTP://SECRET@host/b@2x.tif", "HTTP://host/b@2x.tif"),
        ("http://host:81/b@2x.tif?mail=a@SECRET", "http://host:81/b@2x.tif"),
        ("https://SECRET:SECRET/SECRET#SECRET@SECRET@host/b.tif", "https://host/b.tif"),
        ("/vsizip/{/vsicurl/https://host/a.zip?SECRET}/b.tif", "/vsizip/{/vsicurl/https://host/a.zip}/b.tif"),
        ("/vsicurl?cookie=SECRET&url=https%3A%2F%2Fu:SECRET%40host%2Fb.tif%3FSECRET", "/vsicurl/https://host/b.tif"),
    ],
)
def test_string_form_has_no_credentials(location, expected):
    for path in (parse_source(location), pickle.loads(pickle.dumps(parse_source(location)))):
        assert str(path) == expected
        assert path.location == location
        assert "SECRET" not in repr([path, path.parent, path.absolute(), get_mirror_path(path)])
    assert "SECRET" not in redact_message(f"cannot open '{location}': HTTP 403")


def test_unsupported_scheme_is_reported_without_credentials():
    with pytest.raises(InputError, match=r"^ftp://host/a\.tif: the URL scheme"):
        parse_source("ftp://user:SECRET@host/a.tif")


def test_mirror_path_stays_inside_the_output_directory():
    assert get_mirror_path(parse_source("http://host:81/../a/b.tif")) == Path("host_81/a/b.tif")


def test_labels_are_unique_for_distinct_sources():
    sources = ["http://host/a.tif?1", "http://host/a.tif?2", "http://host/a.tif?1", PIXELS, PIXELS]
    paths = make_labels_unique([parse_source(source) for source in sources])
    assert len(set(paths)) == 4
    assert paths[0] == paths[2]
    assert paths[1].location == sources[1]


def test_array_reads_like_a_file_in_either_axis_order(tmp_path):
    deep_pixels = PIXELS.astype(">u2") * 16
    expected = read_image(write_raster(tmp_path / "a.tif", deep_pixels.astype(np.uint16), create_utm_transform()))
    for array in (deep_pixels, deep_pixels.transpose(2, 0, 1)):
        path = parse_source(array, transform=create_utm_transform(), crs=UTM)
        np.testing.assert_array_equal(read_image(path), expected)
        assert read_georeference(path) == read_georeference(tmp_path / "a.tif")


def test_array_mask_and_alpha_are_nodata():
    valid = np.arange(40) >= np.arange(30)[:, None]
    masked = np.ma.array(PIXELS, mask=np.dstack([~valid] * 3))
    for array in (masked, np.dstack([PIXELS, valid * np.uint8(255)])):
        np.testing.assert_array_equal(open_image(parse_source(array)).read(Window(0, 0, 40, 30)).valid, valid)


@pytest.mark.parametrize("source", [np.zeros(5), np.zeros((0, 4, 3)), np.zeros((4, 4), complex), 3])
def test_invalid_source_is_rejected(source):
    with pytest.raises(InputError, match="got"):
        parse_source(source)


def test_dataset_stays_open_and_a_closed_file_is_reopened(tmp_path):
    with rasterio.open(write_raster(tmp_path / "a.tif", PIXELS, create_utm_transform())) as dataset:
        with WarpedVRT(dataset, crs="EPSG:3857") as warped:
            warped_path = parse_source(warped)
            np.testing.assert_array_equal(read_image(warped_path), warped.read().transpose(1, 2, 0))
            assert read_georeference(warped_path).crs == warped.crs
        path = parse_source(dataset)
    np.testing.assert_array_equal(read_image(path), PIXELS)
    with pytest.raises(InputError, match="the dataset is closed"):
        read_image(warped_path)
