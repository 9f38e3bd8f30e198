import csv
from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from PIL import ExifTags, Image, ImageDraw

from ossd_jax import Detector
from ossd_jax.errors import UndecidedGsdWarning
from ossd_jax.inference.gsd_estimation import GsdEvidence, estimate_gsd
from ossd_jax.inference.scanning import detect_in_file
from ossd_jax.inference.scanning.gsd_sharing import estimate_shared_gsds
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.records import ImageEntry
from ossd_jax.scenes import draw_scene
from tests.raster_fixtures import EAST, NORTH, write_raster

DECISIVE, WEAK = 20.0, 1.5


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def detector():
    return Detector.load()


def make_evidence(*votes, pixel_count=250_000):
    gsds, weights = np.reshape(votes, (-1, 2)).T
    return GsdEvidence(pixel_count, np.log(gsds), weights)


def make_photo(name, *, size=(40, 30), camera=None):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    exif = Image.Exif()
    if camera:
        exif[ExifTags.Base.Model] = camera
    Image.new("RGB", size).save(path, exif=exif)
    return read_raster_info(ImageEntry(name, path))


def share_votes(*votes):
    evidence = {make_photo(f"{index}.jpg"): make_evidence(vote) for index, vote in enumerate(votes)}
    return list(estimate_shared_gsds(evidence).values())


def approximate_gsd(gsd):
    return None if gsd is None else pytest.approx(gsd, rel=0.03)


def read_rows():
    return list(csv.DictReader(Path("detections.csv").read_text(encoding="utf-8").splitlines()))


def write_bar_chart(name):
    chart = Image.new("RGB", (640, 480), "white")
    draw = ImageDraw.Draw(chart)
    for index, height in enumerate(np.random.default_rng(0).integers(40, 400, 12).tolist()):
        draw.rectangle((60 + 46 * index, 440 - height, 90 + 46 * index, 440), fill=(31, 119, 180))
    chart.save(name)


def test_vote_needs_a_margin_over_its_rival_that_grows_with_the_area():
    assert make_evidence((0.1, DECISIVE)).count_votes().is_decisive
    assert not make_evidence().count_votes().is_decisive
    assert not make_evidence((0.1, WEAK)).count_votes().is_decisive
    assert not make_evidence((0.1, DECISIVE), (0.03, DECISIVE)).count_votes().is_decisive
    assert not make_evidence((0.1, DECISIVE), pixel_count=10**9).count_votes().is_decisive


def test_weak_evidence_of_one_camera_adds_up():
    assert share_votes((0.02, WEAK)) == [None]
    gsds = share_votes((0.019, WEAK), (0.02, WEAK), (0.021, WEAK), (0.02, WEAK), (0.29, WEAK), ())
    assert len(set(gsds)) == 1 and gsds[0] == pytest.approx(0.02, rel=0.03)


def test_decisive_image_keeps_its_gsd():
    gsds = share_votes(*[(0.1, DECISIVE)] * 5, (0.3, DECISIVE), ())
    assert gsds == pytest.approx([0.1] * 5 + [0.3, 0.1], rel=0.03)


def test_tiles_of_mixed_gsds_share_nothing():
    gsds = share_votes((0.1, 10 * DECISIVE), (0.2, DECISIVE), (0.3, DECISIVE), ())
    assert gsds == [approximate_gsd(gsd) for gsd in (0.1, 0.2, 0.3, None)]


def test_evidence_is_shared_by_camera_and_size_and_first_within_a_directory():
    cases = [
        (make_photo("low/a.jpg", camera="A"), (0.02, DECISIVE), 0.02),
        (make_photo("low/portrait.jpg", camera="A", size=(30, 40)), (), 0.02),
        (make_photo("low/other_camera.jpg", camera="B"), (), None),
        (make_photo("low/other_size.jpg", camera="A", size=(50, 30)), (), None),
        (make_photo("high/a.jpg", camera="A"), (0.05, DECISIVE), 0.05),
        (make_photo("high/b.jpg", camera="A"), (), 0.05),
    ]
    gsds = estimate_shared_gsds({raster: make_evidence(vote) for raster, vote, _ in cases})
    assert list(gsds.values()) == [approximate_gsd(expected) for *_, expected in cases]


def test_undecided_gsd_gives_no_vehicles_and_an_error(ossd, detector):
    write_bar_chart("chart.png")
    Image.fromarray(draw_scene(3, size=(512, 512), gsd=0.12)[0]).save("street.png")
    result = ossd("detect", "chart.png", "street.png")
    assert result.status == 1 and "chart.png: gsd is not set and cannot be estimated" in result.err
    assert {row["image"] for row in read_rows()} == {"street.png"}
    with pytest.warns(UndecidedGsdWarning, match="chart: .* pass gsd"):
        assert not len(detect_in_file(detector, ImageEntry("chart", Path("chart.png"))))


def test_imagery_that_is_too_coarse_is_undecided(detector):
    assert estimate_gsd(detector, draw_scene(3, size=(256, 256), gsd=0.6)[0]) is None


def test_estimate_stops_after_a_sample_of_a_large_image(detector, monkeypatch):
    image = np.tile(draw_scene(3, size=(512, 512), gsd=0.14)[0], (6, 6, 1))
    run_first_stage = detector.run_first_stage
    working_pixel_counts = []

    def count_pixels(crop, zoom, min_score, **options):
        working_pixel_counts.append(crop[..., 0].size * zoom[0] * zoom[1])
        return run_first_stage(crop, zoom, min_score, **options)

    monkeypatch.setattr(detector, "run_first_stage", count_pixels)
    assert estimate_gsd(detector, image) == pytest.approx(0.14, rel=0.2)
    assert sum(working_pixel_counts) < image[..., 0].size * (0.14 / detector.config.gsd) ** 2


def test_placeholder_georeference_gives_no_map_columns(ossd):
    image, _ = draw_scene(3, size=(1200, 1200), gsd=0.05)
    write_raster("local.tif", image, Affine(0.15, 0, -90, 0, -0.15, 90))
    result = ossd("detect", "local.tif")
    assert result.status == 1 and "is a placeholder" in result.err
    result = ossd("detect", "local.tif", "--gsd=0.05")
    assert result.status == 0 and "the georeference is ignored" in result.err
    assert not read_rows()[0].get("length_m")
    result = ossd("detect", "local.tif", "--gsd=0.05", "--output=a.gpkg")
    assert result.status == 1 and "a .gpkg needs one" in result.err


@pytest.mark.parametrize(
    "origin, gsd, is_kept",
    [((0, 0), 0.1, True), ((0, 0), 0.07, False), ((EAST, NORTH), 0.07, True), ((EAST, NORTH), 0.03, False)],
)
def test_gsd_rejects_a_georeference_that_contradicts_it(origin, gsd, is_kept):
    path = write_raster(Path("a.tif"), np.zeros((9, 9, 3), np.uint8), Affine(0.1, 0, origin[0], 0, -0.1, origin[1]))
    assert (read_raster_info(ImageEntry("a", path, gsd)).georeference is not None) == is_kept
