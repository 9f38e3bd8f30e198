import itertools
import json

import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels, write_labels
from ossd_jax.formats.labels.common.masks import trace_coco_mask


def make_document(**annotation):
    return {
        "images": [{"id": 7, "file_name": "a.png", "width": 200, "height": 100}],
        "categories": [{"id": 3, "name": "car"}],
        "annotations": [{"image_id": 7, "category_id": 3, **annotation}],
    }


def test_coco_rotation_encodings_give_the_same_box(write_file, get_rows, compute_corners):
    corners = compute_corners(100, 50, 40, 10, 30).ravel().tolist()
    for annotation in (
        {"bbox": [100, 50, 40, 10, -30]},
        {"bbox": [80, 45, 40, 10], "segmentation": [], "attributes": {"rotation": 30}},
        {"bbox": [0, 0, 1, 1], "segmentation": [corners]},
        {"segmentation": [corners + corners[:2]]},
        {"segmentation": [corners[:6], corners[2:]]},
    ):
        assert get_rows(read_labels(write_file("a.json", make_document(**annotation)))) == [
            (100, 50, 40, 10, 30, "car", False, False)
        ]


def test_coco_rejects_angles_that_may_be_radians(write_file, get_rows):
    with pytest.raises(InputError, match="could be radians"):
        read_labels(write_file("a.json", make_document(bbox=[100, 50, 40, 10, -1.5])))
    assert (
        get_rows(read_labels(write_file("a.json", make_document(bbox=[100, 50, 40, 10, -1.5], bbox_mode=4))))[0][4]
        == 1.5
    )


def test_coco_reads_split_from_file_name_and_ignores_crowds(write_file, tmp_path):
    image = write_file("val2017/a.png", (200, 100))
    write_file(
        "annotations/instances_val2017.json", make_document(bbox=[1, 2, 3, 4], iscrowd=1, segmentation={"counts": "x"})
    )
    dataset = read_labels(tmp_path)
    assert (dataset.images[0].path, dataset.images[0].split) == (image, "validation")
    assert dataset.labels[0].ignore.tolist() == [True]


@pytest.mark.parametrize(
    "invalid_fields",
    [{"bbox": [1, 2, "x", 4]}, {"bbox": []}, {"bbox": [1, 2, 3, 4], "image_id": 8}, {"segmentation": [[1, 2]]}],
)
def test_coco_errors_name_the_annotation(write_file, invalid_fields):
    with pytest.raises(InputError, match=r"a\.json: .*annotations\[0\]"):
        read_labels(write_file("a.json", make_document(**invalid_fields)))


def test_coco_syntax_error_names_the_line(write_file):
    with pytest.raises(InputError, match="line 3"):
        read_labels(write_file("a.json", '{\n"images": [],\n"annotations": [,]}'))


def test_coco_writer_produces_standard_fields(write_file, tmp_path, compute_corners):
    write_labels(read_labels(write_file("a.json", make_document(bbox=[100, 50, 40, 10, -30]))), tmp_path / "out.json")
    (annotation,) = json.loads((tmp_path / "out.json").read_text())["annotations"]
    corners = compute_corners(100, 50, 40, 10, 30)
    np.testing.assert_allclose(annotation["segmentation"], [corners.ravel()], atol=1e-3)
    np.testing.assert_allclose(annotation["bbox"], [*corners.min(axis=0), *np.ptp(corners, axis=0)], atol=1e-3)
    assert annotation["area"] == 400


def encode_mask(mask, *, compressed=False):
    if compressed:
        counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    else:
        counts = [0] * int(mask[0, 0]) + [len(list(run)) for _, run in itertools.groupby(mask.T.ravel())]
    return {"counts": counts, "size": list(mask.shape)}


def rasterize_polygon(corners):
    rows, columns = np.mgrid[:100, :200] + 0.5
    return shapely.contains_xy(shapely.Polygon(corners), columns, rows)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("file_fields", "fields", "is_ignored"),
    [
        ({}, {"iscrowd": 0}, False),
        ({}, {"iscrowd": 1}, True),
        ({"licenses": [{"name": "", "id": 0, "url": ""}]}, {"iscrowd": 1}, False),
        ({}, {"iscrowd": 1, "attributes": {"occluded": False}}, False),
        ({}, {"iscrowd": 1, "attributes": {"occluded": False, "is_crowd": True}}, True),
    ],
)
def test_coco_mask_gives_its_rectangle_unless_it_is_a_crowd(
    write_file, get_rows, compute_corners, compressed, file_fields, fields, is_ignored
):
    mask = encode_mask(rasterize_polygon(compute_corners(100, 50, 40, 16, 30)), compressed=compressed)
    (row,) = get_rows(
        read_labels(
            write_file("a.json", make_document(segmentation=mask, bbox=[78, 33, 44, 34], **fields) | file_fields)
        )
    )
    np.testing.assert_allclose(row[:5], (100, 50, 44, 34, 0) if is_ignored else (100, 50, 40, 16, 30), atol=1)
    assert row[7] == is_ignored


def test_cvat_mask_of_distant_vehicles_is_ignored(write_file, compute_corners):
    mask = rasterize_polygon(compute_corners(30, 20, 40, 16, 0)) | rasterize_polygon(
        compute_corners(160, 80, 40, 16, 0)
    )
    content = make_document(segmentation=encode_mask(mask), iscrowd=1, attributes={"occluded": False})
    assert read_labels(write_file("a.json", content)).labels[0].ignore.tolist() == [True]


def test_coco_mask_encodings_agree_on_runs_that_span_columns():
    rng = np.random.default_rng(0)
    for _ in range(100):
        mask = (rng.random(12) < 0.4).repeat(rng.multinomial(48, np.ones(12) / 12)).reshape(8, 6).T
        results = [trace_coco_mask(encode_mask(mask, compressed=flag)["counts"], height=6, width=8) for flag in (0, 1)]
        assert shapely.Polygon(results[0][0]).equals(shapely.Polygon(results[1][0]))
        assert results[0][1] == results[1][1] == mask.sum()


@pytest.mark.parametrize("counts", [[5, 5], [-1, 20001], "x", "PPPPP1PPPPP1"])
def test_coco_rejects_corrupt_mask(write_file, counts):
    with pytest.raises(InputError, match=r"annotations\[0\]"):
        read_labels(write_file("a.json", make_document(segmentation={"counts": counts, "size": [100, 200]})))


def test_coco_finds_images_of_cvat_subsets(write_file, tmp_path):
    images = [write_file(f"images/{subset}/a.png", (200, 100)) for subset in ("flight_1", "flight_2")]
    for image in images:
        write_file(f"annotations/instances_{image.parent.name}.json", make_document(bbox=[1, 2, 3, 4]))
    assert [entry.path for entry in read_labels(tmp_path).images] == images


def test_coco_rejects_two_paths_that_resolve_to_one_image(write_file):
    write_file("a.png", (200, 100))
    content = {"images": [{"id": index, "file_name": f"flight{index}/a.png"} for index in (1, 2)]}
    with pytest.raises(InputError, match="both resolve to"):
        read_labels(write_file("a.json", content))


def test_coco_writer_names_images_without_parent_directories(write_file, tmp_path):
    images = [write_file(f"site/{flight}/a.png", (200, 100)) for flight in ("one", "two")]
    table = write_file("in.csv", "image,x,y,length,width,angle\nsite/one/a.png,1,2,3,4,5\nsite/two/a.png,1,2,3,4,5\n")
    output = tmp_path / "export/out.json"
    write_labels(read_labels(table), output)
    assert [image["file_name"] for image in json.loads(output.read_text())["images"]] == ["one/a.png", "two/a.png"]
    assert [entry.path for entry in read_labels(output).images] == images
