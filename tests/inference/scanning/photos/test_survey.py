import csv
import json
import math
from typing import NamedTuple

import numpy as np
import pytest
import rasterio.warp
from affine import Affine
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from ossd_jax.errors import InputError
from ossd_jax.formats.camera_metadata import read_camera_pose
from ossd_jax.inference.gsd_estimation import GsdEvidence
from ossd_jax.inference.scanning import pipeline, tasks
from ossd_jax.inference.scanning.output_plan import OutputOptions
from ossd_jax.inference.scanning.photos import tie_points
from ossd_jax.inference.scanning.raster_info import read_raster_info
from ossd_jax.records import ImageEntry
from tests import flight_fixtures as flights
from tests.flight_fixtures import Camera
from tests.raster_fixtures import UTM, write_raster

ONE_CAR = np.array([[8.0, 5.0, 30.0]])


class Run(NamedTuple):
    rows: list
    warnings: list
    errors: list

    def get_column(self, name):
        return np.array([float(row[name]) for row in self.rows])

    def match_cars(self, cars, origin=flights.ORIGIN):
        """Returns the position error and the bearing error of each row, after checking that there is one per car."""
        assert len(self.rows) == len(cars)
        lonlat = np.column_stack([self.get_column("lon"), self.get_column("lat")])
        distances = cdist(flights.convert_to_metres(lonlat, origin), cars[:, :2])
        rows, columns = linear_sum_assignment(distances**2)
        return distances[rows, columns], np.abs((self.get_column("bearing") - cars[columns, 2] + 180) % 360 - 180)


@pytest.fixture(scope="module")
def site():
    return flights.Site(np.random.default_rng(0))


@pytest.fixture
def detect(monkeypatch, tmp_path):
    """Runs the pipeline with a fake detector, whose gsd evidence assumes that cars are 4.5 m long."""

    def collect_evidence(detector, image):
        lengths = detector(image, None).boxes[:, 2]
        return GsdEvidence(0, np.log(4.5 / lengths), np.ones(len(lengths)))

    def run(source, *, output="out.csv", **options):
        reporter = pipeline.Reporter()
        path = tmp_path / output
        path.unlink(missing_ok=True)
        pipeline.run_pipeline(
            pipeline.PipelineOptions(sources=(source,), **options), OutputOptions(paths=(path,)), reporter
        )
        has_table = path.suffix == ".csv" and path.exists()
        rows = list(csv.DictReader(path.read_text().splitlines())) if has_table else []
        return Run(rows, reporter.warnings, reporter.errors)

    monkeypatch.setattr(pipeline.Detector, "load", lambda *_, **__: flights.CarParkDetector())
    monkeypatch.setattr(tasks, "collect_gsd_evidence", collect_evidence)
    return run


def write_rectangle(path, west, south, east, north):
    ring = flights.convert_to_lonlat([(west, south), (east, south), (east, north), (west, north), (west, south)])
    feature = {"type": "Feature", "properties": {}, "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]}}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    return path


@pytest.mark.parametrize(
    ("get_elevation", "options", "max_median_error"),
    [
        pytest.param(lambda east, north: 0 * east, {"distortion": -0.11}, 1.0, id="distortion"),
        pytest.param(lambda east, north: 0.08 * east + 4 * np.sin(north / 18), {}, 1.5, id="hill"),
        pytest.param(
            lambda east, north: 0 * east,
            {"get_overrides": lambda _: {"RelativeAltitude": 12}, "origin": (179.9999, -16.8)},
            1.0,
            id="roof_take_off_at_antimeridian",
        ),
        pytest.param(
            lambda east, north: 0 * east,
            {"get_overrides": lambda _: {"RelativeAltitude": None, "GimbalYawDegree": 0, "GimbalPitchDegree": 0}},
            1.0,
            id="no_height_yaw_or_pitch",
        ),
    ],
)
def test_flight_gives_each_car_once(detect, tmp_path, get_elevation, options, max_median_error):
    rng = np.random.default_rng(1)
    site = flights.Site(rng, get_elevation=get_elevation)
    cars = flights.create_car_park(rng, width=60, length=60)
    cameras = flights.plan_flight(rng, lines=3, photos_per_line=6)
    run = detect(flights.write_flight(tmp_path / "flight", site, cameras, lambda _: cars, rng, **options))
    position_errors, bearing_errors = run.match_cars(cars, options.get("origin", flights.ORIGIN))
    median_error = np.median(position_errors)
    print(f"{len(cars)} cars, position error: median {median_error:.1f} m, max {position_errors.max():.1f} m")
    assert median_error < max_median_error
    assert np.median(bearing_errors) < 2
    assert np.median(run.get_column("length_m")) == pytest.approx(4.6, rel=0.05)
    assert not run.warnings and not run.errors


def test_flight_counts_zones_and_searched_area_once(detect, site, tmp_path):
    rng = np.random.default_rng(2)
    cars = flights.create_car_park(rng, width=30, length=30)
    cameras = [Camera(0, north) for north in (-13, 0, 13)]
    directory = flights.write_flight(tmp_path / "flight", site, cameras, lambda _: cars, rng, noise=0)
    zones = write_rectangle(tmp_path / "zones.geojson", -100, -100, 100, 100)
    detect(directory, zones=zones)
    (zone,) = csv.DictReader(next(tmp_path.glob("out*zones.csv")).read_text().splitlines())
    footprint_width = 40 / flights.FOCAL_RATIO
    assert int(zone["vehicles"]) == len(cars)
    assert float(zone["searched_share"]) == pytest.approx(
        footprint_width * (0.75 * footprint_width + 26) / 200**2, rel=0.04
    )
    area = write_rectangle(tmp_path / "area.geojson", -100, -1.5, 100, 100)
    detect(directory, area=area, output="area.csv").match_cars(cars[cars[:, 1] > -1.5])
    assert len(detect(directory, merge=False, output="all.csv").rows) > 2 * len(cars)


def test_flight_recovers_hidden_car_and_drops_single_sighting(detect, site, tmp_path):
    parked = np.array([[10.0, 0, 0]])
    views = [np.vstack([parked, [-15, 2, 90]]), parked[:0], parked]
    cameras = [Camera(0, north) for north in (-13, 0, 13)]
    rng = np.random.default_rng(3)
    directory = flights.write_flight(tmp_path / "flight", site, cameras, views.__getitem__, rng, noise=0)
    position_errors, _ = detect(directory).match_cars(parked)
    assert position_errors[0] < 0.6


@pytest.mark.parametrize("camera", [Camera(yaw=130), Camera(yaw=-40, pitch=-76), Camera(yaw=20, roll=180)])
def test_single_photo_is_georeferenced_from_its_pose(detect, site, tmp_path, camera):
    rng = np.random.default_rng(4)
    run = detect(flights.write_flight(tmp_path / "flight", site, [camera], lambda _: ONE_CAR, rng, noise=0))
    position_errors, bearing_errors = run.match_cars(ONE_CAR)
    assert position_errors[0] < 0.4
    assert bearing_errors[0] < 2


@pytest.mark.parametrize("recorded_height", [-3, 15, 100])
def test_single_photo_takes_scale_from_vehicles(detect, site, tmp_path, recorded_height):
    rng = np.random.default_rng(5)
    cars = flights.create_car_park(rng, width=30, length=20)
    overrides = {"get_overrides": lambda _: {"RelativeAltitude": recorded_height}}
    directory = flights.write_flight(tmp_path / "flight", site, [Camera()], lambda _: cars, rng, noise=0, **overrides)
    run = detect(directory)
    assert run.match_cars(cars)[0].max() < 1
    assert "from the vehicles' size" in run.warnings[0]
    run = detect(directory, gsd=40 / flights.FOCAL_RATIO / 400, output="gsd.csv")
    assert run.match_cars(cars)[0].max() < 0.7
    assert not run.warnings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"GimbalPitchDegree": -45}, "pitch of -45 degrees"),
        ({"GimbalPitchDegree": 0, "GimbalYawDegree": 0}, "pitch of 0 degrees"),
        ({"GimbalYawDegree": None}, "has no yaw"),
    ],
)
def test_photo_without_usable_pose_gets_no_position(detect, site, tmp_path, overrides, message):
    rng = np.random.default_rng(6)
    directory = tmp_path / "flight"
    flights.write_flight(directory, site, [Camera()], lambda _: ONE_CAR, rng, get_overrides=lambda _: overrides)
    flights.write_flight(directory, site, [Camera(90)], lambda _: ONE_CAR + np.array([90, 0, 0]), rng, start=1)
    run = detect(directory, gsd=0.144)
    assert [bool(row["lon"]) for row in run.rows] == [False, True]
    (warning,) = run.warnings
    assert "DJI_0000.JPG" in warning and message in warning
    (error,) = detect(directory, gsd=0.144, output="out.gpkg").errors
    assert message in error and "a .gpkg needs" in error
    assert (tmp_path / "out.gpkg").exists()


def test_two_flights_over_one_site_are_not_merged(detect, site, tmp_path):
    rng = np.random.default_rng(7)
    for start in (0, 3600):
        flights.write_flight(tmp_path / "flight", site, [Camera()], lambda _: ONE_CAR, rng, start=start)
    with pytest.raises(InputError, match=r"09:00.*10:00.*two flights"):
        detect(tmp_path / "flight")
    assert len(detect(tmp_path / "flight", merge=False).rows) == 2


def test_truncated_photo_does_not_stop_the_flight(detect, site, tmp_path):
    cameras = [Camera(0, north) for north in (-13, 0, 13)]
    directory = flights.write_flight(tmp_path / "flight", site, cameras, lambda _: ONE_CAR, np.random.default_rng(8))
    path = directory / "DJI_0001.JPG"
    path.write_bytes(path.read_bytes()[:9000])
    run = detect(directory)
    assert len(run.rows) == 1
    assert len(run.errors) == 1 and "DJI_0001.JPG" in run.errors[0]
    assert not run.warnings


def test_select_candidate_pairs_links_dense_lines_with_linear_count(site, tmp_path):
    path = flights.write_flight(tmp_path, site, [Camera()], lambda _: [], np.random.default_rng(9)) / "DJI_0000.JPG"
    raster = read_raster_info(ImageEntry(path.name, path))
    pose = read_camera_pose(path, (400, 300))
    positions = [(30 * (index // 100), 3 * (index % 100)) for index in range(1000)]
    photos = [tie_points.Photo(raster, pose, lonlat, 280) for lonlat in flights.convert_to_lonlat(positions)]
    pairs = tie_points.select_candidate_pairs(photos)
    assert len(pairs) < 6 * len(photos)
    assert {(index, index + 100) for index in range(900)} <= set(pairs)
    assert max(math.dist(positions[first], positions[second]) for first, second in pairs) < 100


def test_featureless_photos_are_merged_by_gps_with_a_warning(detect, site, tmp_path):
    rng = np.random.default_rng(10)
    directory = flights.write_flight(tmp_path / "flight", site, [Camera()], lambda _: ONE_CAR, rng, noise=0)
    other_site = flights.Site(rng)
    flights.write_flight(directory, other_site, [Camera(0, 13)], lambda _: ONE_CAR, rng, noise=0, start=1)
    run = detect(directory)
    assert len(run.rows) == 1
    assert "DJI_0001.JPG: shares too few features" in run.warnings[0]


def test_orthophoto_takes_precedence_over_photos(detect, site, tmp_path):
    cars = np.array([[8.0, 5, 30], [-15, 5, 30]])
    directory = flights.write_flight(tmp_path / "flight", site, [Camera()], lambda _: cars, np.random.default_rng(11))
    (west,), (north,) = rasterio.warp.transform("EPSG:4326", UTM, *flights.convert_to_lonlat([(0, 20)]).T)
    pixels = np.random.default_rng(11).integers(90, 130, (200, 200, 1), np.uint8).repeat(3, axis=2)
    write_raster(directory / "ortho.tif", pixels, Affine(0.2, 0, west, 0, -0.2, north))
    run = detect(directory)
    assert run.match_cars(cars[1:])[0][0] < 6
