import numpy as np
import pytest
import rasterio.warp
from affine import Affine
from PIL import Image
from rasterio.crs import CRS

from ossd_jax.errors import InputError
from ossd_jax.formats.georeference import Georeference, compute_ground_corners, parse_crs, read_georeference
from tests.raster_fixtures import UTM, compute_geodesic_offsets, create_utm_transform, write_raster

BLACK = np.zeros((8, 8, 3), np.uint8)
GRIDS = {
    "utm": (32632, create_utm_transform()),
    "web mercator": (3857, Affine(0.3, 0, 1_288_000, 0, -0.3, 6_130_000)),
    "degrees": (4326, Affine(2e-6, 0, 11.57, 0, -2e-6, 48.14)),
    "feet": (2263, Affine(0.5, 0, 987_000, 0, -0.5, 211_000)),
    "rotated": (32632, Affine(0.16, 0.06, 691_000, 0.12, -0.08, 5_335_000)),
    "south up": (32756, Affine(0.2, 0, 334_000, 0, 0.2, 6_252_000)),
    "northing first": (31468, Affine(0.2, 0, 4_468_000, 0, -0.2, 5_333_000)),
    "antimeridian": (3460, Affine(0.2, 0, 2_133_200, 0, -0.2, 4_021_000)),
}


def apply_geotransform(transform, pixels):
    return np.column_stack([pixels, np.ones(len(pixels))]) @ np.reshape(transform[:6], (2, 3)).T


@pytest.mark.parametrize("grid", GRIDS)
def test_ground_boxes_match_geodesics(grid):
    code, transform = GRIDS[grid]
    crs = CRS.from_epsg(code)
    georeference = Georeference(crs, transform, 1000, 1000)
    for angle in np.radians([0, 30, 90, 135, 180, -100]):
        forward = np.array([np.cos(angle), np.sin(angle)])
        right = np.array([-np.sin(angle), np.cos(angle)])
        centre, *offset_points = apply_geotransform(
            transform, 500 + np.array([[0, 0], 24 * forward, 10 * right, [1, 0], [0, 1]])
        )
        lonlat = np.ravel(rasterio.warp.transform(crs, "EPSG:4326", centre[:1], centre[1:]))
        along, across, *pixel_offsets = compute_geodesic_offsets(lonlat, offset_points, crs)
        (ground_box,) = georeference.places(np.array([[500, 500, 24, 10, angle]]))
        np.testing.assert_allclose(ground_box[:2], lonlat, atol=1e-9, rtol=0)
        assert (ground_box[2] - np.degrees(np.arctan2(*along)) + 180) % 360 == pytest.approx(180, abs=0.01)
        area = abs(np.linalg.det([along, across]))
        np.testing.assert_allclose(ground_box[3:], [np.hypot(*along), area / np.hypot(*along)], rtol=1e-3)
        np.testing.assert_allclose(georeference.pixel_size, np.linalg.norm(pixel_offsets, axis=1), rtol=1e-3)


def test_gsd_corrects_web_mercator_scale():
    assert Georeference(CRS.from_epsg(3857), GRIDS["web mercator"][1], 9, 9).gsd == pytest.approx(0.2, rel=0.01)


def test_ground_corners_start_with_the_front_edge():
    (corners,) = compute_ground_corners(np.array([[11.5, 60, 90, 4, 2]]))
    np.testing.assert_allclose(
        compute_geodesic_offsets((11.5, 60), corners), [[2, -1], [2, 1], [-2, 1], [-2, -1]], atol=1e-4
    )


def test_read_georeference_requires_crs_for_world_file(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(BLACK).save(path)
    assert read_georeference(path, UTM) is None
    (tmp_path / "a.jgw").write_text("0.2\n0\n0\n-0.2\n691000.1\n5334999.9\n")
    assert read_georeference(path) is None
    assert read_georeference(path, UTM).transform.almost_equals(create_utm_transform())
    (tmp_path / "a.prj").write_text(CRS.from_epsg(25832).to_wkt(version="WKT1_ESRI"))
    assert read_georeference(path, UTM).crs.to_epsg() == 25832


def test_read_georeference_ignores_local_crs(tmp_path):
    path = write_raster(
        tmp_path / "a.tif", BLACK, create_utm_transform(), CRS.from_wkt('LOCAL_CS["site",UNIT["metre",1]]')
    )
    assert read_georeference(path) is None


def test_read_georeference_rejects_metres_tagged_as_degrees(tmp_path):
    with pytest.raises(InputError, match=r"a\.tif: coordinates do not fit EPSG:4326"):
        read_georeference(write_raster(tmp_path / "a.tif", BLACK, create_utm_transform(), "EPSG:4326"))


def test_parse_crs_rejects_unknown_code(capfd):
    with pytest.raises(InputError, match="not a coordinate system"):
        parse_crs("EPSG:999999")
    assert capfd.readouterr().err == ""


def test_pixel_size_of_geographic_raster_is_not_square(shared):
    size = read_georeference(shared / "data/ortho/vegas_wgs84.tif").pixel_size
    np.testing.assert_allclose(size, 2.7e-6 * 111_200 * np.array([np.cos(np.radians(36.24)), 1]), rtol=0.005)
