import pytest

from ossd_jax.formats.axis_aligned import is_axis_aligned
from ossd_jax.formats.labels import read_labels


@pytest.mark.parametrize(
    ("angles", "front_known", "expected"),
    [
        ([0, 90, -90], 0, True),
        ([0, 90] * 20 + [12], 0, True),
        ([0, 90] * 20, 1, False),
        ([0.4, 89.5, -1], 0, False),
        ([0, 90, 30, 0], 0, False),
        ([], 0, False),
    ],
)
def test_is_axis_aligned_uses_angles_and_fronts(tmp_path, angles, front_known, expected):
    rows = "".join(f"a.png,50,50,40,16,{angle},{front_known}\n" for angle in angles)
    (tmp_path / "a.csv").write_text("image,x,y,length,width,angle,front_known\n" + rows)
    assert is_axis_aligned(read_labels(tmp_path / "a.csv")) == expected


@pytest.mark.parametrize(("box_count", "expected"), [(3, False), (30, True)])
def test_is_axis_aligned_needs_many_boxes_in_a_rotated_format(tmp_path, box_count, expected):
    (tmp_path / "a.txt").write_text("10 20 50 20 50 30 10 30 car 0\n" * box_count)
    assert is_axis_aligned(read_labels(tmp_path / "a.txt")) == expected
