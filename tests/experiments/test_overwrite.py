"""The overwrite policy of every command, through the command line."""

import contextlib
import csv
import json
import shutil
import sqlite3
import stat
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image

from ossd_jax.formats.manifest import MANIFEST_NAME
from ossd_jax.formats.overwrite import read_output_metadata
from tests.fakes import FakeDetector
from tests.raster_fixtures import (
    create_utm_transform,
    draw_boxes_image,
    make_rectangle,
    to_lonlat,
    write_polygons,
    write_raster,
)

PIXELS = draw_boxes_image((200, 100), [[50, 40, 24, 10, 0.5], [150, 60, 24, 10, -2]])
LABELS = "image,x,y,length,width,angle,class\nphoto.png,50,40,24,10,30,car\n"
# As release 0.1.0 wrote it.
LEGACY_TABLE = (
    "image,x,y,length,width,angle,score,class,front_score\n"
    '"a, b.png",50.02,40.0,24.5,10.25,-28.65,0.91234,small_vehicle,0.9987\n'
    "c.png,150.0,60.0,24.0,10.0,114.59,0.5,large_vehicle,0.0001\n"
)
# The arguments of `ossd detect`, and one file that they write.
OUTPUTS = [
    (["--output=out.csv"], "out.csv"),
    (["--output=out.csv", "--zones=zones.geojson"], "out.zones.csv"),
    (["--output=out.geojson", "--zones=zones.geojson"], "out.geojson"),
    (["--output=out.geojson", "--zones=zones.geojson"], "out.zones.geojson"),
    (["--output=out.html"], "out.html"),
    (["--overlay=overlays"], "overlays/raster.overlay.jpg"),
]
LABEL_OUTPUTS = [
    (["--format=csv", "--output=out.csv"], "out.images.csv"),
    (["--format=coco", "--output=out.json"], "out.json"),
    (["--format=label_studio", "--output=out.json"], "out.json"),
    (["--format=dota", "--output=out"], "out/labelTxt/raster.txt"),
    (["--format=yolo_obb", "--output=out"], "out/data.yaml"),
]


@pytest.fixture(autouse=True)
def detector(tmp_path, monkeypatch):
    """Replaces the model, and creates the inputs in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    fake_detector = FakeDetector()
    monkeypatch.setattr("ossd_jax.inference.detector.Detector.load", lambda *_, **__: fake_detector)
    write_raster("raster.tif", PIXELS, create_utm_transform())
    Image.fromarray(PIXELS).save("photo.png")
    write_polygons(Path("zones.geojson"), [make_rectangle(0, 0, 100, 100)])
    return fake_detector


@pytest.fixture
def run_detect(ossd):
    def run(*arguments):
        result = ossd("detect", "raster.tif", *arguments)
        assert result.status == 0, result.err

    return run


@pytest.fixture
def assert_rejected(ossd, detector):
    """Asserts that a command fails with one line, before any detection, and changes no file."""

    def check(*arguments, message):
        files_before = read_files()
        call_count = len(detector.calls)
        result = ossd(*arguments)
        assert result.status == 1
        assert message in result.err and len(result.err.splitlines()) == 1
        assert read_files() == files_before
        assert len(detector.calls) == call_count

    return check


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edit_file(path):
    Path(path).write_bytes(Path(path).read_bytes() + b"\nedited")


def delete_manifests():
    for path in Path().rglob(MANIFEST_NAME):
        path.unlink()


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as database:
        # The spatial index triggers name functions that only GDAL defines.
        for name in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):
            database.create_function(name, 1, lambda _: 0)
        return database.execute(statement).fetchall()


def write_parks(path, layer="parks"):
    geometry = shapely.to_wkb([shapely.Polygon(to_lonlat(make_rectangle(0, 0, 100, 100)))])
    names = [np.array(["west"], object)]
    pyogrio.raw.write(path, geometry, names, ["name"], layer=layer, geometry_type="Polygon", crs="EPSG:4326")


def list_layers(path):
    return set(pyogrio.list_layers(path)[:, 0]) - {"layer_styles"}


@pytest.mark.parametrize(("arguments", "name"), OUTPUTS + LABEL_OUTPUTS)
def test_detect_replaces_only_unmodified_outputs(run_detect, assert_rejected, arguments, name):
    run_detect(*arguments, "--min_score=1")
    run_detect(*arguments)
    expected = Path(name).read_bytes()
    edit_file(name)
    assert_rejected("detect", "raster.tif", *arguments, message=f"{name}: was modified")
    run_detect(*arguments, "--overwrite")
    assert Path(name).read_bytes() == expected
    assert not list(Path().rglob("*.bak"))


@pytest.mark.parametrize(("arguments", "name"), OUTPUTS + LABEL_OUTPUTS)
def test_detect_keeps_a_file_that_the_user_made(assert_rejected, arguments, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(LABELS)
    assert_rejected("detect", "raster.tif", *arguments, message=f"{name}: already exists")


@pytest.mark.parametrize(
    ("arguments", "name"), [*OUTPUTS, (["--output=out.gpkg", "--zones=zones.geojson"], "out.gpkg")]
)
def test_detect_reruns_onto_identical_unrecorded_output_without_backup(run_detect, arguments, name):
    run_detect(*arguments)
    delete_manifests()
    run_detect(*arguments)
    assert Path(name).exists() and not list(Path().rglob("*.bak"))


def test_detect_keeps_a_backup_of_a_legacy_table(run_detect):
    Path("detections.csv").write_text(LEGACY_TABLE)
    Path("detections.csv.bak").write_text("an older backup")
    run_detect()
    assert Path("detections.csv").read_text().count("raster.tif") == 2
    assert Path("detections.csv.2.bak").read_text() == LEGACY_TABLE
    assert Path("detections.csv.bak").read_text() == "an older backup"


@pytest.mark.parametrize(("old", "new"), [("\n", "\r\n"), ("150.0", "150"), (",0.5,", ",,"), ("score\n", "score,ok\n")])
def test_detect_keeps_a_legacy_table_with_visible_edits(assert_rejected, old, new):
    Path("detections.csv").write_text(LEGACY_TABLE.replace(old, new), newline="")
    assert_rejected("detect", "raster.tif", message="--overwrite")


def test_detect_checks_again_before_writing(ossd, detector, monkeypatch):
    from ossd_jax.inference.scanning import pipeline

    write_outputs = pipeline.write_outputs

    def save_labels_then_write(*arguments, **options):
        Path("detections.csv").write_text(LABELS)
        return write_outputs(*arguments, **options)

    monkeypatch.setattr(pipeline, "write_outputs", save_labels_then_write)
    assert ossd("detect", "raster.tif").status == 1
    assert detector.calls and Path("detections.csv").read_text() == LABELS


def test_detect_never_replaces_an_input_with_a_side_file(assert_rejected):
    Path("f.images.csv").write_text("image,gsd\nphoto.png,0.2\n")
    assert_rejected("detect", "f.images.csv", "--format=csv", "--output=f.csv", "--overwrite", message="is an input")


def test_detect_rejects_outputs_that_collide(assert_rejected):
    arguments = ["--zones=zones.geojson", "--output=a.csv", "--output=a.zones.csv"]
    assert_rejected("detect", "raster.tif", *arguments, message="two outputs")


@pytest.mark.parametrize(
    ("arguments", "name"), [OUTPUTS[1], OUTPUTS[5], LABEL_OUTPUTS[0], LABEL_OUTPUTS[3], (["--output=a.gpkg"], "a.gpkg")]
)
def test_detect_keeps_modes_and_rejects_read_only_files(run_detect, assert_rejected, arguments, name):
    run_detect(*arguments)
    for mode in (0o600, 0o664):
        Path(name).chmod(mode)
        run_detect(*arguments)
        assert stat.S_IMODE(Path(name).stat().st_mode) == mode
    Path(name).chmod(0o444)
    assert_rejected("detect", "raster.tif", *arguments, "--overwrite", message="read-only")


@pytest.mark.parametrize("suffix", ["csv", "geojson"])
def test_detect_deletes_only_recorded_stale_zone_file(run_detect, assert_rejected, suffix):
    output, zone_file = f"--output=out.{suffix}", Path(f"out.zones.{suffix}")
    run_detect(output, "--zones=zones.geojson")
    edit_file(zone_file)
    assert_rejected("detect", "raster.tif", output, message="stale")
    run_detect(output, "--zones=zones.geojson", "--overwrite")
    run_detect(output)
    assert not zone_file.exists()
    delete_manifests()
    shutil.copy("zones.geojson", zone_file)
    run_detect(output, "--overwrite")
    assert zone_file.read_bytes() == Path("zones.geojson").read_bytes()


def test_detect_writes_beside_the_zone_layer_and_deletes_stale_counts(run_detect, assert_rejected):
    write_parks("city.gpkg")
    for _ in range(2):
        run_detect("--zones=city.gpkg:parks", "--output=city.gpkg")
    assert execute_sql("city.gpkg", "SELECT name, vehicles FROM vehicle_counts") == [("west", 1)]
    arguments = ["--zones=city.gpkg:vehicle_counts", "--output=city.gpkg", "--overwrite"]
    assert_rejected("detect", "raster.tif", *arguments, message="is an input")
    run_detect("--output=city.gpkg")
    assert list_layers("city.gpkg") == {"parks", "vehicles"}
    assert execute_sql("city.gpkg", "SELECT name FROM parks") == [("west",)]
    assert not execute_sql("city.gpkg", "SELECT name FROM sqlite_master WHERE name LIKE '%vehicle_counts%'")
    run_detect("--zones=city.gpkg:parks", "--output=city.gpkg")
    assert list_layers("city.gpkg") == {"parks", "vehicles", "vehicle_counts"}


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM vehicles WHERE fid = 2",
        "UPDATE vehicles SET class = 'bus' WHERE fid = 1",
        "UPDATE vehicles SET geom = (SELECT geom FROM vehicles WHERE fid = 2)",
        "ALTER TABLE vehicles ADD COLUMN checked",
        "UPDATE vehicle_counts SET vehicles = 7",
    ],
)
def test_detect_keeps_an_edited_layer(run_detect, assert_rejected, statement):
    arguments = ["--zones=zones.geojson", "--output=out.gpkg"]
    run_detect(*arguments)
    execute_sql("out.gpkg", statement)
    assert_rejected("detect", "raster.tif", *arguments, message="was modified")


def test_detect_keeps_edits_to_a_legacy_layer(run_detect, assert_rejected):
    run_detect("--output=out.gpkg")
    delete_manifests()
    execute_sql("out.gpkg", "UPDATE vehicles SET class = 'bus'")
    run_detect("--output=out.gpkg")
    assert execute_sql("out.gpkg.bak", "SELECT DISTINCT class FROM vehicles") == [("bus",)]
    delete_manifests()
    execute_sql("out.gpkg", "DELETE FROM vehicles WHERE fid = 2")
    assert_rejected("detect", "raster.tif", "--output=out.gpkg", message="--overwrite")


def test_detect_accepts_a_geopackage_that_a_gis_opened_and_styled(run_detect):
    run_detect("--output=out.gpkg")
    write_parks("out.gpkg")
    for statement in ("PRAGMA journal_mode = WAL", "UPDATE layer_styles SET styleName = 'mine'", "VACUUM"):
        execute_sql("out.gpkg", statement)
    run_detect("--output=out.gpkg", "--zones=out.gpkg:parks")
    assert execute_sql("out.gpkg", "SELECT styleName FROM layer_styles") == [("mine",), ("ossd density",)]
    assert list_layers("out.gpkg") == {"parks", "vehicles", "vehicle_counts"}


def test_detect_sees_edits_in_an_abandoned_write_ahead_log(ossd, run_detect):
    run_detect("--output=out.gpkg")
    with contextlib.closing(sqlite3.connect("out.gpkg")) as database:
        database.executescript("PRAGMA journal_mode = WAL; DELETE FROM vehicles WHERE fid = 1")
        files_at_crash = read_files()
    for path, content in files_at_crash.items():
        path.write_bytes(content)
    assert "was modified" in ossd("detect", "raster.tif", "--output=out.gpkg").err
    assert execute_sql("out.gpkg", "SELECT fid FROM vehicles") == [(2,)]


@pytest.mark.parametrize("zones_name", ["parks!2024.geojson", "a;b/p!.shp", "why?/p.gpkg", "p;1.gpkg"])
def test_detect_takes_uri_characters_literally(run_detect, zones_name):
    zones_path = Path(zones_name)
    write_parks(f"plain{zones_path.suffix}")
    zones_path.parent.mkdir(exist_ok=True)
    for part in Path().glob("plain.*"):
        part.rename(zones_path.with_suffix(part.suffix))
    for _ in range(2):
        run_detect(f"--zones={zones_name}", "--output=new;1?/o!.gpkg")
    assert execute_sql("new;1?/o!.gpkg", "SELECT name, vehicles FROM vehicle_counts") == [("west", 1)]


def test_detect_keeps_every_zone_and_value(run_detect):
    properties = [
        {"cell": 617700169958293503, "opens": "2024/01/05", "tags": {"fee": True}, "Name": "a", "name": "b"},
        {"cell": None, "opens": "2024/02/01", "tags": None, "Name": None, "name": "c"},
    ]
    path = write_polygons(Path("zones.geojson"), [make_rectangle(0, 0, 100, 100)] * 2, properties)
    document = json.loads(path.read_text())
    document["features"][0] |= {"id": 41}
    document["features"][1] |= {"id": 7, "type": "feature"}
    path.write_text(json.dumps(document))
    run_detect("--zones=zones.geojson", "--output=a.geojson", "--output=a.csv", "--output=a.gpkg")

    features = json.loads(Path("a.zones.geojson").read_text())["features"]
    assert [feature["id"] for feature in features] == [41, 7]
    assert [{name: feature["properties"][name] for name in properties[0]} for feature in features] == properties
    rows = csv.DictReader(Path("a.zones.csv").read_text().splitlines())
    assert [(row["id"], row["cell"]) for row in rows] == [("41", "617700169958293503"), ("7", "")]
    expected = [(41, 617700169958293503, '{"fee": true}', "a", "b"), (7, None, None, None, "c")]
    assert execute_sql("a.gpkg", "SELECT id, cell, tags, Name, name_ FROM vehicle_counts") == expected

    execute_sql("a.gpkg", "UPDATE vehicle_counts SET fid = fid + 10")
    run_detect("--zones=a.gpkg:vehicle_counts", "--output=b.gpkg")
    assert execute_sql("b.gpkg", "SELECT fid, cell FROM vehicle_counts") == [(11, 617700169958293503), (12, None)]


@pytest.mark.parametrize(
    ("arguments", "target"),
    [
        (["--output=a.csv"], "a.csv"),
        (["--output=a.gpkg"], "a.gpkg:vehicles"),
        (["--format=dota_task1", "--output=a"], "a"),
    ],
)
def test_detect_records_its_score_threshold(run_detect, detector, arguments, target):
    run_detect(*arguments, "--min_score=0.05")
    assert read_output_metadata(Path(target)) == {"min_score": 0.05, "score_threshold": detector.score_threshold}


def test_convert_replaces_only_a_conversion_of_the_same_source(ossd, assert_rejected):
    for name in ("a.csv", "b.csv"):
        Path(name).write_text(LABELS)
    for _ in range(2):
        assert ossd("convert", "a.csv", "--output=out.csv").status == 0
    assert_rejected("convert", "b.csv", "--output=out.csv", message="different command")
    assert_rejected("detect", "raster.tif", "--output=out.csv", message="different command")
    assert_rejected("convert", "a.csv", "--output=a.csv", "--overwrite", message="is an input")


@pytest.mark.parametrize("arguments", [["--output=site/coco.json"], ["--output=site/copy", "--format=dota"]])
def test_convert_reruns_into_its_source_directory(ossd, assert_rejected, arguments):
    Path("site").mkdir()
    shutil.copy("photo.png", "site")
    Path("site/labels.csv").write_text(LABELS)
    first_result = ossd("convert", "site", *arguments)
    assert first_result.status == 0 and ossd("convert", "site", *arguments) == first_result
    arguments = ["--input_format=csv", "--output=site/labels.csv", "--overwrite"]
    assert_rejected("convert", "site", *arguments, message="is an input")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["inspect", "labels.csv"], "inspection.html"),
        (["demo"], "demo/drawn_scene.csv"),
        (["evaluate", "--labels=labels.csv", "--detections=scored.csv", "--report=report"], "report/report.json"),
    ],
)
def test_other_commands_replace_only_unmodified_outputs(ossd, assert_rejected, arguments, name):
    Path("labels.csv").write_text(LABELS)
    Path("scored.csv").write_text(LABELS.replace("class", "class,score").replace("car", "car,0.01"))
    for _ in range(2):
        assert ossd(*arguments).status == 0
    edit_file(name)
    assert_rejected(*arguments, message=f"{name}: was modified")
    assert ossd(*arguments, "--overwrite").status == 0


def test_export_keeps_a_foreign_model_and_deletes_a_stale_refiner(ossd, assert_rejected, monkeypatch):
    import onnx

    for name in ("export_detector", "export_refiner"):
        monkeypatch.setattr(f"ossd_jax.inference.export.files.{name}", lambda *_: onnx.ModelProto(ir_version=9))
    Path("model.onnx").write_text("another model")
    assert_rejected("export", message="model.onnx: already exists")
    assert ossd("export", "--weights=accurate", "--overwrite").status == 0
    assert Path("model.refiner.onnx").exists()
    one_stage_weights = Path(__file__).parents[1] / "inference/stored/version1.safetensors"
    assert ossd("export", f"--weights={one_stage_weights}").status == 0
    assert not Path("model.refiner.onnx").exists()


@pytest.mark.parametrize("name", ["weights.safetensors", "config.json"])
def test_train_keeps_foreign_files_in_its_workdir(assert_rejected, name):
    Path("labels.csv").write_text(LABELS)
    Path("run").mkdir()
    Path("run", name).write_text("{}")
    assert_rejected("train", "--workdir=run", "--config.data=labels.csv", "--config.steps=1", message="--overwrite")
