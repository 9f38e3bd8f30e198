import numpy as np
import pytest
import rasterio
import rasterio.warp

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels

LEFT, TOP = 500_000, 5_300_000  # On the zone's central meridian, where grid north is true north.


def write_geotiff(path, left=LEFT, pixel=(0.25, 0.25)):
    transform = rasterio.Affine(pixel[0], 0, left, 0, -pixel[1], TOP)
    with rasterio.open(path, "w", "GTiff", 200, 100, 3, "EPSG:32632", transform, "uint8") as file:
        file.write(np.full((3, 100, 200), 90, np.uint8))


def make_feature(metres, **properties):
    """`metres` run right and down from the first image's corner."""
    ring = np.array([*metres, metres[0]]) * [1, -1] + [LEFT, TOP]
    lonlat = np.transpose(rasterio.warp.transform("EPSG:32632", "EPSG:4326", *ring.T)).tolist()
    return {"type": "Feature", "properties": properties, "geometry": {"type": "Polygon", "coordinates": [lonlat]}}


def make_layer(*features):
    return {"type": "FeatureCollection", "features": list(features)}


def test_gis_converts_polygons_to_pixel_boxes_with_bearing_as_front(write_file, get_rows, compute_corners, tmp_path):
    write_geotiff(tmp_path / "ortho.tif")
    corners = compute_corners(20, 10, 5, 2, 30)
    outside_corners = compute_corners(900, 10, 5, 2, 0)
    write_file(
        "cars.geojson",
        make_layer(
            make_feature(corners, Class="van", bearing=300),
            make_feature(corners, bearing=120, score=0.5),
            make_feature(outside_corners),
        ),
    )
    dataset = read_labels(tmp_path)
    assert get_rows(dataset) == [(80, 40, 20, 8, 210, "van", True, False), (80, 40, 20, 8, 30, "van", False, True)]
    assert dataset.class_names == ("van",) and len(dataset.classless_boxes) == 1
    assert dataset.images[0].gsd == pytest.approx(0.25, rel=1e-3)
    assert "feature 3" in dataset.notes[0]


def test_gis_ignores_box_mostly_outside_its_image(write_file, get_rows, compute_corners, tmp_path):
    write_geotiff(tmp_path / "a.tif")
    write_geotiff(tmp_path / "b.tif", left=LEFT + 50)
    dataset = read_labels(write_file("cars.geojson", make_layer(make_feature(compute_corners(48, 10, 5, 2, 0)))))
    assert [(row[0], row[7]) for row in get_rows(dataset)] == [(192, False), (-8, True)]


def test_gis_keeps_axis_with_non_square_pixels(write_file, get_rows, compute_corners, tmp_path):
    write_geotiff(tmp_path / "a.tif", pixel=(0.25, 0.5))
    (row,) = get_rows(
        read_labels(write_file("cars.geojson", make_layer(make_feature(compute_corners(20, 10, 5, 2, 45)))))
    )
    assert (row[0], row[1], row[4]) == pytest.approx((80, 20, 26.6))


def test_gis_requires_intersecting_georeferenced_image(write_file, compute_corners, tmp_path):
    path = write_file("cars.geojson", make_layer(make_feature(compute_corners(900, 10, 5, 2, 0))))
    with pytest.raises(InputError, match="no georeferenced image"):
        read_labels(path)
    write_geotiff(tmp_path / "a.tif")
    with pytest.raises(InputError, match="none of its polygons"):
        read_labels(path)


def test_gis_splits_multipolygon_unless_it_is_one_car(write_file, get_rows, compute_corners, tmp_path):
    def make_multipolygon(*boxes):
        coordinates = [make_feature(compute_corners(*box))["geometry"]["coordinates"] for box in boxes]
        return {"type": "Feature", "properties": {}, "geometry": {"type": "MultiPolygon", "coordinates": coordinates}}

    write_geotiff(tmp_path / "ortho.tif")
    two_cars = make_multipolygon((10, 10, 4.5, 2, 0), (10, 12.5, 4.5, 2, 0))
    divided_car = make_multipolygon((28.75, 10, 2, 2, 0), (31.25, 10, 2, 2, 0))
    dataset = read_labels(write_file("cars.geojson", make_layer(two_cars, divided_car)))
    assert [row[:4] for row in get_rows(dataset)] == [(40, 40, 18, 8), (40, 50, 18, 8), (120, 40, 18, 8)]


def test_gis_bearings_in_a_half_circle_are_not_fronts(write_file, compute_corners, tmp_path):
    write_geotiff(tmp_path / "ortho.tif")
    features = [
        make_feature(compute_corners(20, 10, 5, 2, bearing - 90), bearing=bearing) for bearing in range(0, 180, 15)
    ]
    assert not read_labels(write_file("cars.geojson", make_layer(*features))).labels[0].front_known.any()
