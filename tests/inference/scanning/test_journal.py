import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ossd_jax.inference.scanning import journal
from ossd_jax.inference.scanning.journal import Journal
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.inference.scanning.scanner import RasterScanner
from ossd_jax.inference.scanning.tasks import DetectionOptions
from ossd_jax.records import ImageEntry
from tests.fakes import FakeDetector
from tests.raster_fixtures import create_utm_transform, draw_boxes_image, write_raster

KILLED_IN_THE_THIRD_WINDOW = """
import os, signal
from experiments import cli
from ossd_jax.inference import detector
from ossd_jax.inference.scanning import journal
from tests.fakes import FakeDetector

class CrashingDetector(FakeDetector):
    def __call__(self, *arguments, **options):
        if len(self.calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(*arguments, **options)

journal.SAVE_EVERY_SECONDS = 0
detector.Detector.load = lambda *_: CrashingDetector()
cli.main()
"""


def test_killed_job_resumes_to_the_same_result(ossd, tmp_path, monkeypatch):
    cars = [[x, 50, 24, 10, x] for x in range(30, 11_000, 70)]
    path = write_raster(tmp_path / "a.tif", draw_boxes_image((11_000, 100), cars), create_utm_transform(), tiled=True)
    output = tmp_path / "resumed.csv"
    output.write_text("an earlier result")
    command = [sys.executable, "-c", KILLED_IN_THE_THIRD_WINDOW, "detect", path, f"--output={output}", "--overwrite"]
    assert subprocess.run(command, cwd=Path(__file__).parents[3]).returncode == -signal.SIGKILL
    assert output.read_text() == "an earlier result"

    detector = FakeDetector()
    monkeypatch.setattr("ossd_jax.inference.detector.Detector.load", lambda *_: detector)
    assert "2 windows resumed" in ossd("detect", path, f"--output={output}", "--overwrite").out
    assert len(detector.calls) == 2
    assert ossd("detect", path, f"--output={tmp_path / 'uninterrupted.csv'}").out.startswith(f"{len(cars)} vehicles")
    assert output.read_bytes() == (tmp_path / "uninterrupted.csv").read_bytes()
    assert not list(tmp_path.glob("*.resume"))


VRT = """<VRTDataset rasterXSize="99" rasterYSize="99"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>
<SourceFilename relativeToVRT="1">{}</SourceFilename>
<SourceBand>1</SourceBand></SimpleSource></VRTRasterBand></VRTDataset>"""


@pytest.fixture
def _save_immediately(monkeypatch):
    monkeypatch.setattr(journal, "SAVE_EVERY_SECONDS", 0)


def scan_with_journal(path, journal_path, *, model=None, gsd=0.2, bands=None):
    model = model or DetectionOptions(FakeDetector())
    raster = read_raster_info(ImageEntry("a", path, gsd), bands)
    return RasterScanner(model, journal=Journal(journal_path, model))([raster])


@pytest.mark.usefixtures("_save_immediately")
@pytest.mark.parametrize("change", [None, "pixels", "weights", "min_score", "gsd", "bands", "engine", "code"])
def test_stale_results_are_not_resumed(tmp_path, monkeypatch, change):
    path = write_raster(tmp_path / "a.tif", draw_boxes_image((99, 99), []))

    def count_resumed(change):
        model = DetectionOptions(FakeDetector(), 0.1 if change == "min_score" else None)
        model.detector.weights.variables["bias"] = np.array([change == "weights"])
        model.detector.engine = SimpleNamespace(fingerprint=str(change == "engine"))
        if change == "code":
            monkeypatch.setattr(journal, "get_code_fingerprint", lambda: "edited")
        if change == "pixels":
            status = path.stat()
            write_raster(path, draw_boxes_image((99, 99), [[50, 50, 24, 10, 0]]))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        gsd, bands = 0.19 if change == "gsd" else 0.2, (1,) if change == "bands" else None
        return scan_with_journal(path, tmp_path / "journal", model=model, gsd=gsd, bands=bands).resumed_count

    assert count_resumed(None) == 0
    assert count_resumed(change) == (change is None)


@pytest.mark.usefixtures("_save_immediately")
def test_changed_source_of_nested_vrt_is_not_resumed(tmp_path):
    write_raster(tmp_path / "a.tif", draw_boxes_image((99, 99), []))
    (tmp_path / "inner.vrt").write_text(VRT.format("a.tif"))
    (tmp_path / "outer.vrt").write_text(VRT.format("inner.vrt"))
    assert [scan_with_journal(tmp_path / "outer.vrt", tmp_path / "journal").resumed_count for _ in range(2)] == [0, 1]
    write_raster(tmp_path / "a.tif", draw_boxes_image((99, 99), [[50, 50, 24, 10, 0]]))
    assert scan_with_journal(tmp_path / "outer.vrt", tmp_path / "journal").resumed_count == 0


@pytest.mark.usefixtures("_save_immediately")
def test_corrupt_journal_gives_fresh_result_and_is_rebuilt(tmp_path):
    cars = [[x, 20, 24, 10, 0] for x in range(30, 3900, 40)]
    path = write_raster(tmp_path / "a.tif", draw_boxes_image((4000, 40), cars), tiled=True)
    journal_path = tmp_path / "journal"
    (expected,) = scan_with_journal(path, journal_path).detections.values()
    intact = journal_path.read_bytes()
    generator = np.random.default_rng(0)
    corrupt_files = [intact[:length] for length in (0, 10, 80, 3000, len(intact) - 100)]
    for start in [0, 100, *generator.integers(100, len(intact) - 512, 8)]:
        corrupt_files.append(intact[:start] + bytes(512) + intact[start + 512 :])
    for contents in corrupt_files:
        journal_path.write_bytes(contents)
        (actual,) = scan_with_journal(path, journal_path).detections.values()
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
        assert scan_with_journal(path, journal_path).resumed_count == 2
    assert [file.name for file in tmp_path.glob("journal*")] == ["journal"]


@pytest.mark.usefixtures("_save_immediately")
@pytest.mark.parametrize("version", [1, 99])
def test_journal_of_another_version_is_rebuilt(tmp_path, version):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal")) as database:
        pragmas = f"PRAGMA application_id = {int.from_bytes(b'ossd')}; PRAGMA user_version = {version}"
        database.executescript(f"{pragmas}; CREATE TABLE results (key BLOB PRIMARY KEY, value BLOB)")
    path = write_raster(tmp_path / "a.tif", draw_boxes_image((99, 99), []))
    assert [scan_with_journal(path, tmp_path / "journal").resumed_count for _ in range(2)] == [0, 1]


@pytest.mark.usefixtures("_save_immediately")
def test_foreign_file_at_journal_path_is_kept(tmp_path):
    notes = tmp_path / "a.csv.resume"
    notes.write_text("notes")
    path = write_raster(tmp_path / "a.tif", draw_boxes_image((99, 99), []))
    assert [scan_with_journal(path, notes).resumed_count for _ in range(2)] == [0, 1]
    Journal(notes, DetectionOptions(FakeDetector())).discard()
    assert [file.read_text() for file in tmp_path.glob("*.resume")] == ["notes"]
