import numpy as np
import pytest
import shapely

from ossd_jax.analysis.zones import Survey, count_vehicles_by_zone
from ossd_jax.formats.vector_layers import Polygons
from tests.raster_fixtures import CLASSES, make_rectangle, to_lonlat

SURVEY = Survey(
    centres=to_lonlat([[x, 50] for x in (20, 50, 99, 101, 350)]),
    classes=np.arange(5) % 2,
    searched_area=shapely.Polygon(to_lonlat(make_rectangle(0, 0, 400, 300))),
)


def count_zones(*rings, survey=SURVEY, **attributes):
    zones = Polygons(np.array([shapely.Polygon(to_lonlat(ring)) for ring in rings]), attributes)
    return count_vehicles_by_zone(zones, survey, CLASSES).attributes


def test_zone_counts_use_centres_and_densities_use_searched_area():
    columns = count_zones(
        make_rectangle(0, 0, 100, 100), make_rectangle(300, 0, 500, 100), make_rectangle(0, 200, 100, 300)
    )
    assert columns["vehicles"] == [3, 1, 0]
    assert columns["small_vehicle"] == [2, 1, 0]
    assert columns["large_vehicle"] == [1, 0, 0]
    assert columns["area_m2"] == pytest.approx([400, 800, 400], rel=1e-3)
    assert columns["searched_share"] == [1, 0.5, 1]
    assert columns["vehicles_per_ha"] == pytest.approx([75, 25, 0], rel=1e-3)


@pytest.mark.parametrize("left", [900, 400, 399.5])
def test_zone_outside_searched_area_has_no_count(left):
    columns = count_zones(make_rectangle(left, 0, 1000, 100))
    assert (columns["vehicles"], columns["vehicles_per_ha"], columns["searched_share"]) == ([None], [None], [0])


def test_zone_has_no_count_if_searched_area_is_empty():
    survey = Survey(np.zeros((0, 2)), np.zeros(0, int), shapely.GeometryCollection())
    assert count_zones(make_rectangle(0, 0, 100, 100), survey=survey)["vehicles"] == [None]


def test_zone_much_larger_than_imagery_has_count():
    survey = SURVEY._replace(centres=np.zeros((0, 2)), classes=np.zeros(0, int))
    assert count_zones(make_rectangle(-1e6, -1e6, 1e6, 1e6), survey=survey)["vehicles"] == [0]


def test_self_intersecting_zone_keeps_both_loops():
    columns = count_zones([(0, 0), (400, 100), (400, 0), (0, 100)])
    assert columns["vehicles"] == [5]
    assert columns["area_m2"] == pytest.approx([800], rel=1e-3)


def test_zone_counts_keep_existing_fields():
    columns = count_zones(make_rectangle(0, 0, 100, 100), Vehicles=["permit holders"])
    assert (columns["Vehicles"], columns["vehicles_"]) == (["permit holders"], [3])


def test_zone_counts_match_planar_oracle():
    generator = np.random.default_rng(0)
    searched = shapely.union_all(shapely.buffer(shapely.points(generator.uniform(0, 2000, (60, 2))), 120, quad_segs=32))
    centres = generator.uniform(0, 2000, (2000, 2))
    centres = centres[shapely.intersects_xy(searched, centres)]
    zones = shapely.buffer(shapely.points(generator.uniform(0, 2000, (50, 2))), generator.uniform(50, 600, 50))
    survey = Survey(to_lonlat(centres), np.zeros(len(centres), int), shapely.transform(searched, to_lonlat))
    columns = count_vehicles_by_zone(Polygons(shapely.transform(zones, to_lonlat), {}), survey, CLASSES).attributes
    expected_fractions = shapely.area(shapely.intersection(zones, searched)) / shapely.area(zones)
    assert columns["searched_share"] == pytest.approx(expected_fractions, abs=0.002)
    expected_counts = [shapely.intersects_xy(zone, centres).sum() for zone in zones]
    assert [count or 0 for count in columns["vehicles"]] == expected_counts
