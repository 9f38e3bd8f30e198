import numpy as np
import pytest
import rasterio.warp
import shapely

from ossd_jax.geometry.geographic import compute_areas, normalize_polygons, subdivide_polygon

EARTH_M2 = 510_065_621_724_000


def project_to_lonlat(points, longitude, latitude):
    equal_area_crs = f"+proj=laea +lon_0={longitude} +lat_0={latitude} +datum=WGS84"
    return np.array(rasterio.warp.transform(equal_area_crs, "EPSG:4326", *points.T)).T


@pytest.mark.parametrize(
    "centre", [(11, 48), (180, -17), (-179.9999, 65), (0, 90), (77, -90), (180, 89.9995), (30, -89.99), (180, 84.9)]
)
@pytest.mark.parametrize("min_longitude", [-180, 0])
def test_area_and_containment_match_equal_area_projection(centre, min_longitude):
    generator = np.random.default_rng(0)
    for _ in range(5):
        hull = shapely.convex_hull(shapely.multipoints(generator.uniform(-200, 200, (12, 2))))
        polygon = hull.difference(shapely.box(-20, -10, 30, 25))
        lonlat = shapely.transform(polygon, lambda points: project_to_lonlat(points, *centre))
        lonlat = shapely.transform(
            lonlat, lambda points: np.column_stack([(points[:, 0] - min_longitude) % 360 + min_longitude, points[:, 1]])
        )
        normalized = normalize_polygons(np.array([lonlat]))
        assert compute_areas(normalized) == pytest.approx([polygon.area], rel=2e-3)
        assert compute_areas(normalize_polygons(normalized)) == pytest.approx([polygon.area], rel=2e-3)
        points = generator.uniform(-250, 250, (200, 2))
        points = points[shapely.distance(polygon.boundary, shapely.points(points)) > 0.5]
        actual = shapely.intersects_xy(normalized[0], project_to_lonlat(points, *centre))
        np.testing.assert_array_equal(actual, shapely.intersects_xy(polygon, points))


@pytest.mark.parametrize(("bounds", "fraction"), [((-180, -90, 180, 90), 1), ((0, 0, 360, 90), 0.5)])
def test_global_bounding_box_is_not_wrapped(bounds, fraction):
    assert compute_areas(normalize_polygons(np.array([shapely.box(*bounds)]))) == pytest.approx([fraction * EARTH_M2])


def test_subdivide_polygon_bounds_vertex_count_and_keeps_area():
    ring = shapely.Point(0, 0).buffer(1, quad_segs=500).difference(shapely.Point(0, 0).buffer(0.5, quad_segs=500))
    parts = subdivide_polygon(ring, max_vertex_count=64)
    assert shapely.get_num_coordinates(parts).max() <= 64
    assert shapely.area(parts).sum() == pytest.approx(ring.area)
