import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels

ROTATED_OBJECT = """<object><name>car</name><difficult>1</difficult><robndbox>
<cx>100</cx><cy>50</cy><w>10</w><h>40</h><angle>0.5235988</angle></robndbox></object>"""
ALIGNED_OBJECT = (
    "<object><name>bus</name><bndbox><xmin>0</xmin><ymin>2</ymin><xmax>30</xmax><ymax>12</ymax></bndbox></object>"
)


def make_document(objects):
    return f"<annotation><filename>old name</filename><path>C:\\x\\old name.png</path>\n{objects}</annotation>"


def test_rolabelimg_angle_is_clockwise_along_the_long_edge(write_file, get_rows):
    # The tool's rotatePoint takes the offset (0, h/2) to (-h/2 sin a, h/2 cos a), which is 120 degrees for a = 30.
    car = (100, 50, 40, 10, 120, "car", False, True)
    bus = (15, 7, 30, 10, 0, "bus", False, False)
    assert get_rows(read_labels(write_file("a.xml", make_document(ROTATED_OBJECT)))) == [car]
    assert get_rows(read_labels(write_file("a.xml", make_document(ALIGNED_OBJECT + ROTATED_OBJECT)))) == [bus, car]


def test_rolabelimg_prefers_image_with_the_file_stem(write_file):
    write_file("JPEGImages/old name.png", (8, 8))
    path = write_file("Annotations/a.xml", make_document(ROTATED_OBJECT))
    assert read_labels(path).images[0].path.name == "old name.png"
    write_file("JPEGImages/a.png", (8, 8))
    assert read_labels(path).images[0].path.name == "a.png"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("<cy>50", "<cy>fifty", "line 3: cy is 'fifty'"),
        ("<cy>50</cy>", "", "line 2: cy is missing"),
        ("<w>10", "<w>-10", "line 2: the box has a negative size"),
        (">car<", "> <", "line 2: the object has no name"),
        ("</cy>", "", "line 3: not valid XML"),
    ],
)
def test_rolabelimg_errors_name_the_line(write_file, old, new, problem):
    with pytest.raises(InputError, match=problem):
        read_labels(write_file("a.xml", make_document(ROTATED_OBJECT.replace(old, new))))


def test_rolabelimg_does_not_expand_entities(write_file):
    other = write_file("other.dat", "car")
    doctype = f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{other.as_uri()}">]>'
    with pytest.raises(InputError, match="no name"):
        read_labels(write_file("a.xml", doctype + make_document(ROTATED_OBJECT.replace(">car<", ">&e;<"))))
