import contextlib
import dataclasses
import sqlite3

import numpy as np
import pytest
import shapely

import ossd_jax
from ossd_jax.formats.detections.registry import write_result_file
from ossd_jax.scenes import draw_vehicles
from tests import raster_fixtures
from tests.fakes import FakeDetector
from tests.layer_fixtures import read_layer
from tests.raster_fixtures import create_utm_transform, make_rectangle, to_lonlat, write_raster


def create_ground(size, seed=0):
    """Returns asphalt with a texture that image correlation can use."""
    texture = np.random.default_rng(seed).normal(100, 5, (size[1] // 4, size[0] // 4))
    return np.dstack([np.kron(texture, np.ones((4, 4))).astype(np.uint8)] * 3)


def write_date(path, boxes, scores=None, *, searched=(0, 0, 400, 300), min_score=0.5):
    results = raster_fixtures.make_results(boxes, path=path.with_suffix(".tif"), scores=scores)
    image = dataclasses.replace(results.images[0], searched_area=shapely.Polygon(to_lonlat(make_rectangle(*searched))))
    write_result_file(path, dataclasses.replace(results, images=[image], min_score=min_score, score_threshold=0.5))
    return path


def test_compare_rasters_with_offset_tone_curve_and_a_third_removed(ossd, tmp_path):
    rng = np.random.default_rng(0)
    x, y = np.meshgrid(30 + 13 * np.arange(25), 40 + 45 * np.arange(6))
    boxes = np.column_stack([x.ravel(), y.ravel(), np.tile([22.5, 9, np.pi / 2], (x.size, 1))])
    boxes += rng.normal(0, [0.4, 1, 1, 0.2, 0.02], boxes.shape)
    is_removed = rng.permutation(len(boxes)) < len(boxes) / 3
    before = after = create_ground((384, 320))
    for index, box in enumerate(boxes):
        before = draw_vehicles(before, box, seed=index)
        after = after if is_removed[index] else draw_vehicles(after, box, seed=index)
    write_raster(tmp_path / "a.tif", before, create_utm_transform())
    write_raster(tmp_path / "b.tif", (255 * (after / 255) ** 0.7).astype(np.uint8), create_utm_transform(left=7.5))
    outputs = [f"--output={tmp_path / name}" for name in ("change.gpkg", "change.html")]
    result = ossd("compare", tmp_path / "a.tif", tmp_path / "b.tif", *outputs)
    assert result.status == 0 and float(result.out.split("offset ")[1].split()[0]) == pytest.approx(1.5, abs=0.1)
    columns = read_layer(tmp_path / "change.gpkg", "vehicles")[1]
    distances = np.linalg.norm(np.column_stack([columns["x"], columns["y"]]) - boxes[:, None, :2], axis=-1)
    is_correct = np.array(columns["change"]) == np.where(is_removed, "departed", "stayed")[:, None]
    assert (is_correct & (distances < 5)).any(axis=1).sum() >= 0.97 * max(distances.shape)


def test_compare_counts_by_zone_only_where_both_dates_were_searched(ossd, tmp_path):
    stayed = np.array([(120 + 30 * index, 50 + 7 * index**2, 22, 9, index) for index in range(5)], float)
    before = write_date(
        tmp_path / "a.gpkg", [*stayed, (150, 250, 22, 9, 0), (20, 20, 22, 9, 0)], searched=(0, 0, 300, 300)
    )
    later = np.array([*stayed, (250, 250, 22, 9, 0), (150, 250, 22, 9, 1.5), (350, 20, 22, 9, 0)])
    later[:, :2] += [10, 5]
    after = write_date(tmp_path / "b.geojson", later, searched=(110, 5, 410, 305))
    rings = [make_rectangle(left, 0, right, 300) for left, right in ((0, 200), (200, 300), (320, 400))]
    zones = raster_fixtures.write_polygons(tmp_path / "zones.geojson", rings, [{"name": name} for name in "ABC"])
    result = ossd("compare", before, after, f"--zones={zones}", f"--output={tmp_path / 'change.gpkg'}")
    assert result.out.startswith("2 arrived, 1 departed, 5 stayed") and "offset 1.9" in result.out
    counts = read_layer(tmp_path / "change.gpkg", "vehicle_counts")[1]
    actual = np.transpose(
        [counts[name] for name in ("before", "after", "arrived", "departed", "stayed", "searched_share")]
    )
    np.testing.assert_allclose(actual, [[4, 4, 1, 1, 3, 0.5], [2, 3, 1, 0, 2, 1], [*[np.nan] * 5, 0]], atol=0.005)
    columns = read_layer(tmp_path / "change.gpkg", "vehicles")[1]
    assert columns["change"][-2:] == ["arrived", "arrived"] and columns["zone"][-2:] == ["B", "A"]
    np.testing.assert_allclose([columns["lon"][-2], columns["lat"][-2]], to_lonlat([(250, 250)])[0], atol=3e-7)
    assert "is a comparison" in ossd("count", tmp_path / "change.gpkg", f"--output={tmp_path / 'o.csv'}").err


@pytest.mark.parametrize("after_min_score", [0.2, 0.7])
def test_compare_does_not_report_a_score_across_the_threshold_as_change(tmp_path, after_min_score):
    boxes = np.array([(50 + 60 * index, 100, 22, 9, index) for index in range(5)], float)
    before = write_date(tmp_path / "a.gpkg", boxes, np.array([0.9, 0.55, 0.3, 0.3, 0.3]), min_score=0.2)
    scores = np.array([0.9, 0.45, 0.8, 0.3, 0.0])
    rows = scores >= after_min_score
    after = write_date(tmp_path / "b.gpkg", boxes[rows], scores[rows], min_score=after_min_score)
    expected = {"arrived": 0, "departed": 0, "stayed": 3 if after_min_score < 0.5 else 2}
    assert ossd_jax.compare_vehicles(before, after).change_counts == expected


class ScoringDetector(FakeDetector):
    """Scores a vehicle by its length: 0.55 for 22 pixels, and 0.45 for 18."""

    def __call__(self, image, gsd, *, min_score=None, **options):
        detections = super().__call__(image, gsd)
        detections.scores[:] = detections.boxes[:, 2] / 40
        return detections[detections.scores >= (min_score or self.score_threshold)]


@pytest.mark.parametrize("has_area", [False, True])
def test_compare_rescans_layers_but_does_not_restore_deleted_vehicles(tmp_path, has_area):
    area = raster_fixtures.write_polygons(tmp_path / "area.geojson", [make_rectangle(20, 70, 330, 130)])
    dates = []
    for name, lengths in (("a", (22, 18, 23, 30)), ("b", (18, 22, 23, 30))):
        boxes = [(50 + 80 * index, 100, length, 9, 0) for index, length in enumerate(lengths)]
        pixels = raster_fixtures.draw_boxes_image((360, 200), boxes)
        raster = write_raster(tmp_path / f"{name}.tif", pixels, create_utm_transform())
        dates.append(tmp_path / f"{name}.gpkg")
        ossd_jax.detect_vehicles(raster, weights=ScoringDetector(), area=area if has_area else None, output=dates[-1])
    with contextlib.closing(sqlite3.connect(dates[1])) as database, database:
        database.execute("DELETE FROM vehicles WHERE x BETWEEN 200 AND 220")
    results = ossd_jax.compare_vehicles(*dates, weights=ScoringDetector())
    assert results.change_counts == {"arrived": 0, "departed": 1, "stayed": 3} and not results.warnings
    results = ossd_jax.compare_vehicles(*dates, rescan=False)
    assert results.change_counts == {"arrived": 1, "departed": 2, "stayed": 1} and len(results.warnings) == 2


def test_compare_uses_the_imagery_if_no_vehicle_stayed(tmp_path):
    for name, x, shift in (("a.tif", 150, 0), ("b.tif", 140, 15)):
        vehicle = raster_fixtures.draw_boxes_image((320, 320), [(x, 150, 22, 9, np.pi / 2)])
        pixels = np.where(vehicle[..., :1] == 255, vehicle, create_ground((320, 320)))
        write_raster(tmp_path / name, pixels, create_utm_transform(left=shift))
    results = ossd_jax.compare_vehicles(tmp_path / "a.tif", tmp_path / "b.tif", weights=FakeDetector())
    assert results.change_counts == {"arrived": 1, "departed": 1, "stayed": 0}
    assert results.offset == pytest.approx((3, -0.1), abs=0.2)  # Grid east is 1.9 degrees south of east.


def test_compare_accepts_a_date_with_no_vehicle(tmp_path):
    dates = write_date(tmp_path / "a.gpkg", []), write_date(tmp_path / "b.gpkg", [(50, 50, 22, 9, 0)])
    assert ossd_jax.compare_vehicles(*dates).change_counts == {"arrived": 1, "departed": 0, "stayed": 0}
    assert ossd_jax.compare_vehicles(*dates[::-1]).change_counts == {"arrived": 0, "departed": 1, "stayed": 0}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["a.gpkg"], "two inputs are required"),
        (["a.gpkg", "b.gpkg"], "no searched ground in common"),
        (["a.gpkg", "a.gpkg", "--max_offset=-1"], "max_offset must be from 0 to 50"),
        (["a.gpkg", "b.gpkg", "--output=b.gpkg", "--overwrite"], "is an input"),
    ],
)
def test_compare_rejects_invalid_arguments(ossd, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_date(tmp_path / "a.gpkg", [(50, 50, 22, 9, 0)], searched=(0, 0, 100, 100))
    write_date(tmp_path / "b.gpkg", [(250, 50, 22, 9, 0)], searched=(200, 0, 300, 100))
    result = ossd("compare", *arguments, "--output=o.csv")
    assert result.status == 1 and message in result.err and not (tmp_path / "o.csv").exists()
