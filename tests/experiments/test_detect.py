import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from ossd_jax.formats.labels import read_labels
from ossd_jax.formats.labels.registry import WRITABLE_FORMATS
from ossd_jax.scenes import draw_scene
from tests.fakes import FakeDetector
from tests.raster_fixtures import (
    assert_same_boxes,
    compute_geodesic_offsets,
    create_utm_transform,
    draw_boxes_image,
    make_rectangle,
    to_lonlat,
    write_polygons,
    write_raster,
)

CARS = [[50, 40, 24, 10, 0.5], [150, 60, 24, 10, -2]]
PIXELS = draw_boxes_image((200, 100), CARS)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def detector(monkeypatch):
    """Replaces the model with a fake, and writes one image without and one with a georeference."""
    fake_detector = FakeDetector()
    monkeypatch.setattr("ossd_jax.inference.detector.Detector.load", lambda *_: fake_detector)
    write_photo("photo.png")
    write_raster("raster.tif", PIXELS, create_utm_transform())
    return fake_detector


def write_photo(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(PIXELS).save(name)


def read_rows(path="detections.csv"):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def get_columns(table, *names):
    return np.array([[row[name] for name in names] for row in table], float)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_detect_writes_a_table_and_an_overlay(ossd, detector):
    result = ossd("detect", "photo.png", "--gsd=0.2", "--overlay=overlays")
    assert (result.status, result.err) == (0, "") and result.out.startswith("2 vehicles in 1 image (")
    assert_same_boxes(get_columns(read_rows(), "x", "y", "length", "width", "angle") * [1, 1, 1, 1, np.pi / 180], CARS)
    changed = np.abs(np.asarray(Image.open("overlays/photo.overlay.jpg")).astype(int) - PIXELS).max(axis=-1) > 60
    assert changed[25:55, 35:65].any() and not changed[:, 80:120].any()


def test_detect_reports_each_invalid_file_and_writes_the_rest(ossd, detector):
    Path("text.jpg").write_text("not an image")
    Path("broken.png").write_bytes(Path("photo.png").read_bytes()[:200])
    Path("empty").mkdir()
    result = ossd("detect", "text.jpg", "absent.jpg", "broken.png", "empty", "photo.png", "--gsd=0.2")
    reported_paths = sorted(line.split(": ")[1] for line in result.err.splitlines())
    assert reported_paths == ["absent.jpg", "broken.png", "empty", "text.jpg"]
    assert result.status == 1 and "4 inputs failed" in result.out
    assert [row["image"] for row in read_rows()] == ["photo.png"] * 2


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "at least one image"),
        (["absent.jpg"], "no such file"),
        (["photo.png", "--gsd=0"], "above 0"),
        (["photo.png", "--gsd=nan"], "above 0"),
        (["photo.png", "--gsd=13"], "the limit is 0.45 m"),
        (["photo.png", "--gsd=2.7e-6"], "is it in degrees"),
        (["photo.png", "--min_score=50"], "min_score"),
        (["photo.png", "--min_score=nan"], "min_score"),
        (["photo.png", "--bands=0,1,2"], "the first band is 1"),
        (["photo.png", "--colour"], "colour"),
        (["photo.png", "--output=a.xlsx"], "must end in"),
        (["photo.png", "--output=a.geojson"], "no georeference, which a .geojson needs"),
        (["photo.png", "--output=photo.png/a.csv"], "cannot be written"),
        (["photo.png", "--zones=far.geojson"], "no georeference, which --zones needs"),
        (["photo.png", "--format=dota"], "needs one --output"),
        (["photo.png", "--format=voc", "--output=a"], "voc"),
        (["photo.png", "--format=coco", "--output=far.geojson"], "--overwrite"),
        (["raster.tif", "--area=far.geojson"], "covers no part"),
        (["raster.tif", "--crs=Munich"], "not a coordinate system"),
        (["images.csv", "--output=./images.csv"], "is an input"),
        ([".", "--output=images.csv"], "is an input"),
        (["raster.tif", "--area=far.geojson", "--output=far.geojson"], "is an input"),
        (["raster.tif", "--zones=a.zones.geojson", "--output=a.geojson"], "is an input"),
        (["photo.png", "photo.overlay.jpg", "--overlay=."], "is an input"),
    ],
)
def test_invalid_arguments_give_one_line_and_change_no_file(ossd, detector, arguments, message):
    Path("detections.csv").write_text("image,x,y,length,width,angle,score,class,front_score\n")
    Path("images.csv").write_text("image,gsd\nphoto.png,0.2\n")
    write_photo("photo.overlay.jpg")
    for name in ("far.geojson", "a.zones.geojson"):
        write_polygons(Path(name), [make_rectangle(9000, 0, 9100, 100)])
    before = read_all_files()
    result = ossd("detect", *arguments)
    assert result.status == 1 and message in result.err and len(result.err.splitlines()) == 1
    assert read_all_files() == before and not detector.calls


def test_image_lists_set_names_and_gsds_without_duplicates(ossd, detector):
    for directory, gsd in (("one", 0.15), ("two", 0.3)):
        write_photo(f"{directory}/a.png")
        Path(directory, "list.csv").write_text(f"image,gsd\na.png,{gsd}\n")
    ossd("detect", "one/list.csv")
    assert {row["image"] for row in read_rows()} == {"a.png"}
    ossd("detect", "one/list.csv", "two/list.csv", "one/../two/a.png")
    assert [row["image"] for row in read_rows()] == ["one/a.png"] * 2 + ["two/a.png"] * 2
    assert [gsd[0] for _, gsd in detector.calls] == [0.15, 0.15, 0.3]


def test_overlays_have_unique_names_and_are_not_read_as_inputs(ossd, detector):
    for name in ("in/a.png", "in/a.bmp", "in/deeper/a.png"):
        write_photo(name)
    for _ in range(2):
        assert "in 3 images" in ossd("detect", "in", "--gsd=0.2", "--overlay=in/overlays").out
    names = {path.relative_to("in/overlays").as_posix() for path in Path("in/overlays").rglob("*.jpg")}
    assert names == {"a.png.overlay.jpg", "a.bmp.overlay.jpg", "deeper/a.overlay.jpg"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such a name")
def test_detect_accepts_a_non_utf8_file_name(ossd, detector):
    name = os.fsdecode(b"stra\xdfe.png")
    write_photo(name)
    assert ossd("detect", name, "--gsd=0.2", "--overlay=overlays").status == 0
    assert len(read_rows()) == 2


def test_gsd_flag_overrides_the_georeference_with_a_warning(ossd, detector):
    assert "georeference says 0.2" in ossd("detect", "raster.tif", "--gsd=0.3").err
    assert detector.calls[0][1] == pytest.approx((0.3, 0.3))


@pytest.mark.parametrize(
    "name, options",
    [("a.tif", {"driver": "COG"}), ("a.jp2", {"quality": 100}), ("a.vrt", {}), ("a.jpg", {"worldfile": "YES"})],
)
def test_detect_reads_other_georeferenced_formats(ossd, detector, name, options):
    rasterio.shutil.copy("raster.tif", name, **options)
    assert ossd("detect", name).status == 0
    actual = sorted(get_columns(read_rows(), "lon", "lat").tolist())
    np.testing.assert_allclose(actual, to_lonlat([car[:2] for car in CARS]), rtol=0, atol=3e-6)


def test_overlapping_rasters_are_merged_unless_nomerge(ossd, detector):
    write_raster("again.tif", PIXELS, create_utm_transform())
    assert ossd("detect", "raster.tif", "again.tif").out.startswith("2 vehicles")
    assert ossd("detect", "raster.tif", "again.tif", "--nomerge").out.startswith("4 vehicles")


def test_zone_counts_are_written_in_every_format(ossd, detector):
    write_polygons(Path("parks.geojson"), [make_rectangle(0, 0, 100, 100)], [{"name": "=North"}])
    outputs = [f"--output=a.{extension}" for extension in ("csv", "geojson", "gpkg", "html")]
    assert ossd("detect", "raster.tif", "--zones=parks.geojson", *outputs).status == 0
    assert [(row["name"], row["vehicles"]) for row in read_rows("a.zones.csv")] == [("'=North", "1")]
    for path, layer in (("a.zones.geojson", None), ("a.gpkg", "vehicle_counts")):
        columns = pyogrio.raw.read(path, layer=layer, columns=["name", "vehicles", "vehicles_per_ha"])[3]
        assert [column[0] for column in columns] == ["=North", 1, pytest.approx(25, abs=0.05)]
    assert ossd("detect", "raster.tif", "--zones=parks.geojson", *outputs).status == 0


def test_area_crops_the_overlay(ossd, detector):
    write_polygons(Path("area.geojson"), [make_rectangle(100.5, 20.5, 300, 300)])
    assert ossd("detect", "raster.tif", "--area=area.geojson", "--overlay=.").out.startswith("1 vehicle in")
    assert Image.open("raster.overlay.jpg").size == (100, 80)


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_detect_writes_every_label_format(ossd, detector, format):
    output = {"csv": "out.csv", "coco": "out.json", "label_studio": "out.json"}.get(format, "out")
    assert ossd("detect", "photo.png", "--gsd=0.2", f"--format={format}", f"--output={output}").status == 0
    (labels,) = read_labels(Path(output), format=format).labels
    np.testing.assert_allclose(sorted(labels.boxes[:, :2].tolist()), [car[:2] for car in CARS], atol=1)


def test_detect_estimates_gsd_without_importing_gis_libraries(tmp_path):
    Image.fromarray(draw_scene(3, size=(640, 640), gsd=0.12)[0]).save("street.jpg", quality=95)
    script = (
        "import json, sys; from experiments import cli; cli.dispatch_command(sys.argv[1:]);"
        "print(json.dumps([*sys.modules]))"
    )
    result = subprocess.run([sys.executable, "-c", script, "detect", "street.jpg"], capture_output=True, text=True)
    assert "estimated" in result.stderr
    assert float(result.stderr.split("estimated ")[1].split()[0]) == pytest.approx(0.12, rel=0.3)
    assert not {"rasterio", "shapely", "pyogrio", "distributed"} & set(json.loads(result.stdout.splitlines()[-1]))
    assert len(read_rows()) > 5


def test_detections_are_invariant_to_crs_and_bit_depth(ossd):
    scene, _ = draw_scene(2, size=(1100, 1100), gsd=0.15)
    write_raster("utm.tif", scene, create_utm_transform(0.15))
    deep = (np.dstack([scene, scene[..., 1]]) / 255 * 5700).astype(np.uint16)
    write_raster("deep.tif", deep, create_utm_transform(0.15), photometric="RGB", alpha="YES")
    for code in (3857, 4326):
        with rasterio.open("utm.tif") as source, WarpedVRT(source, crs=code, resampling=Resampling.lanczos) as warped:
            write_raster(f"{code}.tif", np.moveaxis(warped.read(), 0, -1), warped.transform, code, nodata=0)

    def detect_vehicles(name, *options):
        assert ossd("detect", name, *options).status == 0
        return get_columns(read_rows(), "lon", "lat", "bearing", "length_m")

    reference = detect_vehicles("utm.tif")
    assert len(reference) > 30
    for name in ("3857.tif", "4326.tif", "deep.tif"):
        other = detect_vehicles(name)
        expected_offsets, actual_offsets = (
            compute_geodesic_offsets(reference[0, :2], table[:, :2]) for table in (reference, other)
        )
        distances = np.linalg.norm(expected_offsets[:, None] - actual_offsets, axis=-1)
        is_matched = distances.min(axis=1) < 0.7
        assert is_matched.mean() >= 0.9, name
        differences = other[distances.argmin(axis=1)][is_matched] - reference[is_matched]
        assert abs(np.median((differences[:, 2] + 90) % 180 - 90)) < 1, name
        assert abs(np.median(differences[:, 3])) < 0.15, name


def test_unreadable_subdirectory_is_an_error_and_the_rest_is_written(ossd, detector, monkeypatch):
    write_photo("site/a.png")
    write_photo("site/private/b.png")
    scan_directory = os.scandir

    # File modes do not restrict root, so the error is injected.
    def deny_private(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_private)
    result = ossd("detect", "site", "--gsd=0.2")
    assert (result.status, result.err) == (1, "ossd: site/private: cannot read the directory: Permission denied\n")
    assert {row["image"] for row in read_rows()} == {"site/a.png"}
