import base64
import io
import json
import math

import numpy as np
import pytest
from PIL import Image

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels, write_labels


def make_file(*shapes):
    return {"shapes": shapes, "imagePath": "..\\old\\renamed.png", "imageWidth": 200, "imageHeight": 100}


def make_shape(shape_type, points, **fields):
    return {"label": "car", "shape_type": shape_type, "points": np.asarray(points).tolist(), **fields}


def test_labelme_reads_each_shape_type(write_file, get_rows, compute_corners, tmp_path):
    image = write_file("a.png", (200, 100))
    corners = compute_corners(100, 50, 40, 16, 30)
    png = io.BytesIO()
    Image.new("L", (40, 16), 1).save(png, "PNG")
    shapes = [
        *(make_shape(shape_type, corners) for shape_type in ("rotation", "oriented_rectangle", "Polygon")),
        make_shape("polygon", [*corners, corners[[0, 3]].mean(axis=0)]),
        make_shape("rectangle", [[120, 58], [80, 42]], difficult=True),
        make_shape(
            "mask", [[80, 42], [119, 57]], mask=base64.b64encode(png.getvalue()).decode(), flags={"ignore": True}
        ),
        make_shape("point", [[1, 2]]),
    ]
    write_file("a.json", make_file(*shapes))
    dataset = read_labels(tmp_path)
    rotated = (100, 50, 40, 16, 30, "car", False, False)
    aligned = (100, 50, 40, 16, 0, "car", False, True)
    assert get_rows(dataset) == [rotated] * 4 + [aligned] * 2
    assert dataset.images[0].path == image
    assert "point in" in dataset.notes[0]


def test_labelme_reports_a_truncated_file_beside_its_image(write_file, tmp_path):
    write_file("a.json", make_file())
    write_file("b.png", (8, 8))
    write_file("b.json", '{"version": "5')
    with pytest.raises(InputError, match=r"b\.json, line 1"):
        read_labels(tmp_path)


def test_anylabeling_writer_starts_boxes_along_their_direction(write_file, compute_corners, tmp_path):
    write_file("flight/a.png", (200, 100))
    table = write_file("in.csv", "image,x,y,length,width,angle,score,class\nflight/a.png,100,50,40,16,-30,0.75,car\n")
    write_labels(read_labels(table), tmp_path, format="anylabeling")
    content = json.loads((tmp_path / "flight/a.json").read_text())
    assert (content["imagePath"], content["imageWidth"], content["imageHeight"]) == ("a.png", 200, 100)
    (shape,) = content["shapes"]
    assert (shape["shape_type"], shape["score"]) == ("rotation", 0.75)
    assert shape["direction"] == pytest.approx(math.radians(330))
    np.testing.assert_allclose(shape["points"], compute_corners(100, 50, 40, 16, -30)[[3, 0, 1, 2]], atol=1e-3)
