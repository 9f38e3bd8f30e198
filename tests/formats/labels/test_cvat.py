import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels


def test_cvat_reads_rotated_boxes_and_polygons(write_file, get_rows, compute_corners):
    corners = compute_corners(50, 60, 40, 10, 70).tolist()
    points = ";".join(f"{x},{y}" for x, y in [*corners[:2], (50, 60), *corners[2:]])
    image = write_file("images/Validation/a.png", (200, 100))
    text = f"""<annotations><version>1.1</version><image name="a.png" subset="Validation" width="200" height="100">
        <box label="car" xtl="80" ytl="45" xbr="120" ybr="55" rotation="30">
        <attribute name="ignore">true</attribute></box>
        <polygon label="bus" points="{points}"/>
        <points label="pole" points="1,2"/></image><image name="b.png"/></annotations>"""
    dataset = read_labels(write_file("annotations.xml", text))
    assert get_rows(dataset) == [(100, 50, 40, 10, 30, "car", False, True), (50, 60, 40, 10, 70, "bus", False, False)]
    assert (dataset.images[0].path, dataset.images[0].split, len(dataset.images)) == (image, "validation", 2)
    assert "annotations.xml, line 5" in dataset.notes[0]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('<track id="0"/>', "video export"),
        ('<image name="a.png">\n<box xtl="1" ytl="1" xbr="2"/></image>', "line 2: ybr is missing"),
        ('<image name="a.png">\n<polygon points="1,2;3"/></image>', "line 2: points must be"),
    ],
)
def test_cvat_reports_invalid_elements(write_file, body, problem):
    with pytest.raises(InputError, match=problem):
        read_labels(write_file("a.xml", f"<annotations>{body}</annotations>"))
