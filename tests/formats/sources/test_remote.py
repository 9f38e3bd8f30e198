"""URLs and `/vsi` paths as inputs. The oracle is the result for the same file on disk."""

import logging
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import rasterio
from PIL import Image

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.georeference import read_georeference
from ossd_jax.formats.rasters.images import open_image, read_image
from ossd_jax.formats.sources import http_client, http_file
from ossd_jax.formats.sources.paths import parse_source
from ossd_jax.imaging.windows import Window
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.records import ImageEntry
from tests.fakes import FakeDetector
from tests.http_server import DEFAULT_STATE, FileServer
from tests.raster_fixtures import (
    UTM,
    create_utm_transform,
    draw_boxes_image,
    make_rectangle,
    write_polygons,
    write_raster,
)

PIXELS = np.random.default_rng(0).integers(1, 256, (300, 400, 3), np.uint8)
QUERY = "sig=SECRET1/SECRET2&expires=SECRET3"
HEADER_BYTES = 2**14
TILED = {"tiled": True, "blockxsize": 128, "blockysize": 128}


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    server = FileServer(tmp_path_factory.mktemp("served"))
    write_raster(server.root / "a.tif", PIXELS, create_utm_transform(), **TILED)
    yield server
    server.close()


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setattr(http_client, "RETRY_DELAYS_SECONDS", (0.001,) * 3)
    running_server.configure(**DEFAULT_STATE)
    return running_server


@pytest.fixture
def detector(monkeypatch):
    detector = FakeDetector()
    monkeypatch.setattr("ossd_jax.inference.detector.Detector.load", lambda *_: detector)
    return detector


def read_fingerprint(location):
    return read_raster_info(ImageEntry("a", parse_source(location))).fingerprint


def write_strip(path, left=0, width=8000):
    """Writes a raster of three windows with a vehicle every 70 pixels."""
    cars = [[x, 50, 24, 10, x] for x in range(30, width - 20, 70)]
    return write_raster(path, draw_boxes_image((width, 128), cars), create_utm_transform(left=left), **TILED)


@pytest.mark.parametrize(
    "state", [{}, {"has_ranges": False}, {"has_etag": False}, {"allows_head": False}], ids=lambda state: str([*state])
)
def test_url_reads_like_the_file(server, state):
    server.configure(**state)
    path = parse_source(f"{server.url}/redirect/a.tif")
    np.testing.assert_array_equal(read_image(path), PIXELS)
    assert read_georeference(path) == read_georeference(server.root / "a.tif")
    np.testing.assert_array_equal(read_image(pickle.loads(pickle.dumps(path))), PIXELS)


@pytest.mark.parametrize(
    ("name", "profile"),
    [("rows.tif", {}), ("a.jp2", {}), ("masked.png", {"nodata": 9}), ("lab.tif", {"photometric": "CIELAB"})],
)
def test_url_of_another_format_reads_like_the_file(server, name, profile):
    path = write_raster(server.root / name, PIXELS, create_utm_transform(), **profile)
    np.testing.assert_array_equal(read_image(parse_source(f"{server.url}/{name}")), read_image(path))
    assert read_georeference(parse_source(f"{server.url}/{name}")) == read_georeference(path)


def test_url_photo_is_oriented_like_the_file(server):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PIXELS).save(server.root / "ph oto.jpg", exif=exif)
    image = read_image(parse_source(f"{server.url}/ph%20oto.jpg"))
    assert image.shape == (400, 300, 3)
    np.testing.assert_array_equal(image, read_image(server.root / "ph oto.jpg"))


def test_url_sidecars_get_the_same_query(server):
    Image.fromarray(PIXELS).save(server.root / "world.png")
    (server.root / "world.PGW").write_text("0.25\r\n0\r\n0\r\n-0.25\r\n691000.125\r\n5335000.125\r\n")
    (server.root / "world.prj").write_text(UTM.to_wkt())
    server.configure(query=QUERY)
    georeference = read_georeference(parse_source(f"{server.url}/world.png?{QUERY}"))
    assert georeference == read_georeference(server.root / "world.png") is not None


def test_vsi_paths_read_like_the_file(server):
    with zipfile.ZipFile(server.root / "a.zip", "w") as archive:
        archive.write(server.root / "a.tif", "in/a.tif")
    with rasterio.MemoryFile((server.root / "a.tif").read_bytes()) as memory_file:
        for location in (
            memory_file.name,
            f"/vsizip/{server.root}/a.zip/in/a.tif",
            f"/vsicurl/{server.url}/a.tif?{QUERY}",
            f"/vsizip/{{/vsicurl/{server.url}/a.zip?{QUERY}}}/in/a.tif",
        ):
            np.testing.assert_array_equal(read_image(parse_source(location)), PIXELS)
            is_resumable = read_fingerprint(location) == read_fingerprint(location)
            assert is_resumable == (location != memory_file.name)
            assert "SECRET" not in read_fingerprint(location)


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
@pytest.mark.parametrize("fault", [503, "disconnect", "truncate"])
def test_transient_failure_is_retried(server, prefix, fault):
    server.configure(fault=fault, fault_count=1, fault_start=HEADER_BYTES)
    np.testing.assert_array_equal(read_image(parse_source(f"{prefix}{server.url}/a.tif")), PIXELS)
    assert server.configure()["fault_count"] == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (404, "HTTP 404 Not Found$"),
        (403, "HTTP 403 Forbidden; check the credentials"),
        (503, r"HTTP 503 Service Unavailable \(4 attempts\)"),
        ("stall", "timeout: no data from the server for 0.1 s"),
        ("stall_body", "timeout"),
        ("truncate", "connection failed"),
    ],
)
@pytest.mark.parametrize("fault_start", [0, HEADER_BYTES])
def test_lasting_failure_names_its_cause(server, monkeypatch, fault, message, fault_start):
    if "stall" in str(fault):
        monkeypatch.setenv("OSSD_HTTP_TIMEOUT", "0.1")
    server.configure(fault=fault, fault_count=-1, fault_start=fault_start)
    with pytest.raises(NetworkError, match=f"^{server.url}/a.tif: {message}"):
        read_image(parse_source(f"{server.url}/a.tif?{QUERY}"))


def test_download_without_ranges_has_a_limit(server, monkeypatch):
    monkeypatch.setattr(http_file, "MAX_DOWNLOAD_BYTES", 1000)
    server.configure(has_ranges=False)
    with pytest.raises(InputError, match="does not support range requests"):
        open_image(parse_source(f"{server.url}/a.tif"))


@pytest.mark.parametrize(
    ("length", "message"), [(0, "is a web page"), (1, "not an image"), (200_000, "corrupt or truncated")]
)
def test_invalid_content_is_no_network_error(server, length, message):
    (server.root / "bad.tif").write_bytes((server.root / "a.tif").read_bytes()[:length] or b"<!DOCTYPE html>Log in")
    with pytest.raises(InputError, match=message) as error:
        read_image(parse_source(f"{server.url}/bad.tif"))
    assert not isinstance(error.value, NetworkError)


def test_file_replaced_between_reads_is_an_error(server):
    write_raster(server.root / "replaced.tif", PIXELS, **TILED)
    raster = open_image(parse_source(f"{server.url}/replaced.tif"), normalize=False)
    raster.read(Window(0, 0, 100, 100))
    write_raster(server.root / "replaced.tif", 255 - PIXELS, **TILED)
    with pytest.raises(NetworkError, match="changed on the server"):
        raster.read(Window(300, 200, 400, 300))


@pytest.mark.parametrize(
    ("prefix", "state", "compress"),
    [
        ("", {}, None),
        ("/vsicurl/", {}, None),
        ("", {"has_etag": False}, "deflate"),
        ("", {"has_etag": False, "has_ranges": False}, None),
    ],
)
def test_fingerprint_follows_the_content_and_not_the_signature(server, prefix, state, compress):
    server.configure(**state)
    location = f"{prefix}{server.url}/edited.tif"
    pixels = PIXELS.copy()
    write_raster(server.root / "edited.tif", pixels, compress=compress, **TILED)
    fingerprint = read_fingerprint(f"{location}?sig=1")
    assert read_fingerprint(f"{location}?sig=2") == fingerprint
    pixels[-30:, -30:] = 7
    write_raster(server.root / "edited.tif", pixels, compress=compress, **TILED)
    assert read_fingerprint(f"{location}?sig=1") != fingerprint


def test_uncompressed_file_without_validators_is_never_resumed(server):
    server.configure(has_etag=False)
    assert read_fingerprint(f"{server.url}/a.tif") != read_fingerprint(f"{server.url}/a.tif")


@pytest.mark.parametrize("is_local", [False, True])
def test_vrt_follows_its_remote_sources(server, is_local):
    shutil.copy(server.root / "a.tif", server.root / "source.tif")
    (server.root / "mosaics").mkdir(exist_ok=True)
    source = f"/vsicurl/{server.url}/source.tif?sig=SECRET" if is_local else "../source.tif"
    (server.root / "mosaics/a.vrt").write_text(
        '<VRTDataset rasterXSize="400" rasterYSize="300"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f'<SourceFilename relativeToVRT="{int(not is_local)}">{source}</SourceFilename><SourceBand>1</SourceBand>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    location = f"{server.root if is_local else server.url}/mosaics/a.vrt"
    np.testing.assert_array_equal(read_image(parse_source(location), normalize=False)[..., 0], PIXELS[..., 0])
    fingerprint = read_fingerprint(location)
    assert read_fingerprint(location) == fingerprint
    assert "SECRET" not in fingerprint
    write_raster(server.root / "source.tif", 255 - PIXELS, **TILED)
    assert read_fingerprint(location) != fingerprint


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
def test_rerun_with_a_new_signature_resumes_and_nothing_leaks(server, ossd, detector, tmp_path, caplog, prefix):
    caplog.set_level(logging.DEBUG)
    path = write_strip(server.root / "strip.tif")
    url = f"{prefix}{server.url.replace('//', '//SECRET4:SECRET5@')}/strip.tif"
    outputs = [f"--output={tmp_path}/a.{extension}" for extension in ("csv", "gpkg", "geojson", "html")]
    # A tone curve would read all of so small a file before the first window.
    options = (*outputs, f"--overlay={tmp_path}", "--nonormalize")
    server.configure(userinfo="SECRET4:SECRET5", fault=503, fault_count=-1, fault_start=path.stat().st_size * 9 // 10)
    failed = ossd("detect", f"{url}?{QUERY}", *options)
    assert failed.status == 1
    assert failed.err.count("\n") == 1
    assert f"{prefix}{server.url}/strip.tif: " in failed.err
    finished_count = len(detector.calls)
    assert 0 < finished_count < 3
    assert b"SECRET" not in (tmp_path / "a.csv.resume").read_bytes()

    server.configure(fault_count=0)
    resumed = ossd("detect", f"{url}?sig=SECRET6", *options)
    assert resumed.status == 0
    assert len(detector.calls) == 3
    assert "SECRET" not in caplog.text + failed.err + resumed.out + resumed.err
    for file in tmp_path.rglob("*"):
        assert b"SECRET" not in bytes(file) + (file.read_bytes() if file.is_file() else b"")
    ossd("detect", path, f"--output={tmp_path}/local.csv", "--nonormalize")
    expected = (tmp_path / "local.csv").read_text().replace(str(path), f"{prefix}{server.url}/strip.tif")
    assert (tmp_path / "a.csv").read_text() == expected


def test_neighbour_outage_is_not_journaled(server, ossd, detector, tmp_path):
    first = write_raster(
        tmp_path / "first.tif", draw_boxes_image((400, 128), [[396, 50, 24, 10, 0]]), create_utm_transform()
    )
    second_pixels = draw_boxes_image((400, 128), [[-4, 50, 24, 10, 0]])
    write_raster(server.root / "second.tif", second_pixels, create_utm_transform(left=400), **TILED)
    arguments = ("detect", first, f"{server.url}/second.tif", f"--output={tmp_path / 'a.csv'}")
    # The tone curves would read the second file before the scan does.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ossd_jax.inference.scanning.tone_sharing._read_sample", lambda *_: None)
        server.configure(fault=503, fault_count=-1, fault_start=HEADER_BYTES)
        assert ossd(*arguments).status == 1
    assert not detector.calls
    server.configure(fault_count=0)
    assert ossd(*arguments).out.startswith("1 vehicle in 2 images")


def test_image_list_of_urls(server, ossd, detector, tmp_path):
    write_strip(server.root / "listed.tif", width=400)
    urls = [f"{server.url}/listed.tif?id=SECRET{index}" for index in (1, 2, 1)] + [f"{server.url}/no.tif?SECRET"]
    (tmp_path / "list.csv").write_text("\n".join(["image", *urls]))
    result = ossd("detect", tmp_path / "list.csv", "--nomerge", f"--output={tmp_path / 'a.csv'}")
    assert result.out.startswith("10 vehicles in 2 images")
    assert result.err.endswith(f"{server.url}/no.tif: HTTP 404 Not Found\n")
    assert "SECRET" not in (tmp_path / "a.csv").read_text()

    (tmp_path / "list.csv").write_text("\n".join(urls))
    result = ossd("detect", tmp_path / "list.csv", f"--output={tmp_path / 'b.csv'}")
    assert result.status == 1
    assert "secret" not in result.err.lower()


def test_area_fetches_a_small_part_of_a_cog(server, ossd, detector, tmp_path):
    """A 400-megapixel COG scaled down by 4, with its tiles: the area touches the same fraction of them."""
    noise = np.random.default_rng(0).integers(60, 160, (5000, 5000, 1), np.uint8)
    profile = {"driver": "COG", "blocksize": 128, "compress": "none", "overview_resampling": "nearest"}
    path = write_raster(server.root / "cog.tif", noise, create_utm_transform(), **profile)
    area = write_polygons(tmp_path / "area.geojson", [make_rectangle(2000, 2000, 2500, 2500)])
    outputs = (f"--output={tmp_path / 'a.html'}", f"--overlay={tmp_path}")
    assert ossd("detect", f"{server.url}/cog.tif", f"--area={area}", *outputs).status == 0
    assert 0.01 < server.configure()["sent_bytes"] / path.stat().st_size < 0.05
