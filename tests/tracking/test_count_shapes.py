import json

import pytest
import shapely

from ossd_jax.errors import InputError
from ossd_jax.tracking.count_shapes import read_count_shapes


def write_line(path, coordinates):
    geometry = {"type": "LineString", "coordinates": coordinates}
    path.write_text(json.dumps({"type": "Feature", "properties": {"Name": "a"}, "geometry": geometry}))
    return path


def test_csv_and_geojson_pixels_give_the_same_line(tmp_path):
    (tmp_path / "a.csv").write_text("Name;X1;Y1;X2;Y2\r\na;10,5;20;30;40\r\n")
    for path in (tmp_path / "a.csv", write_line(tmp_path / "a.geojson", [[10.5, 20], [30, 40]])):
        lines = read_count_shapes(path, "LineString", has_reference=False)
        assert (lines.crs, shapely.get_coordinates(lines.shapes["a"]).tolist()) == (None, [[10.5, 20], [30, 40]])


def test_map_coordinates_need_a_reference(tmp_path):
    path = write_line(tmp_path / "a.geojson", [[11.5, 48.1], [11.5001, 48.1]])
    assert read_count_shapes(path, "LineString", has_reference=True).crs
    with pytest.raises(InputError, match="pass --reference"):
        read_count_shapes(path, "LineString", has_reference=False)


@pytest.mark.parametrize(
    ("rows", "message"), [("", "has no Polygon"), ("a,0,0\na,5,5\n", "3 or more"), ("a,0,0\na,5,5\na,9,9\n", "no area")]
)
def test_degenerate_zones_are_rejected(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text(f"name,x,y\n{rows}")
    with pytest.raises(InputError, match=message):
        read_count_shapes(tmp_path / "a.csv", "Polygon", has_reference=False)


def test_thousands_separator_is_not_read_as_a_decimal_point(tmp_path):
    (tmp_path / "a.csv").write_text("x1;y1;x2;y2\n1.060;200;560;460\n")
    with pytest.raises(InputError, match=r"line 2: '1\.060' is ambiguous"):
        read_count_shapes(tmp_path / "a.csv", "LineString", has_reference=False)
