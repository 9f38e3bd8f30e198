import json

import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels, write_labels

# On 400 x 100 pixels, this is 40 x 10 with its top-left corner at (100, 20). A 90-degree clockwise rotation
# about that corner moves its centre to (95, 40).
VALUE = {"x": 25, "y": 20, "width": 10, "height": 10, "rotation": 90}


def make_region(name="car", type="rectanglelabels", **value):
    return {"id": "r", "type": type, "original_width": 400, "original_height": 100, "value": {type: [name], **value}}


def make_task(image, *annotations, **fields):
    return {"data": {"image": image}, "annotations": list(annotations), **fields}


def test_label_studio_reads_rectangles_polygons_and_separate_labels(write_file, get_rows):
    polygon = make_region(type="polygonlabels", points=[[22.5, 20], [25, 20], [25, 60], [22.5, 60]])
    regions = [
        make_region(**VALUE),
        polygon,
        make_region(type="rectangle", **VALUE),
        make_region(type="labels", **VALUE),
    ]
    dataset = read_labels(write_file("a.json", [make_task("a.png", {"result": regions})]))
    assert get_rows(dataset) == [(95, 40, 40, 10, 90, "car", False, False)] * 3


@pytest.mark.parametrize(
    "url",
    ["/data/upload/3/0a1b2c3d-%C3%A9%20b.png", "/data/local-files/?d=site/images/%C3%A9%20b.png", "s3://x/é b.png"],
)
def test_label_studio_resolves_image_urls(write_file, url):
    image = write_file("images/é b.png", (400, 100))
    assert read_labels(write_file("a.json", [make_task(url, {"result": []})])).images[0].path == image


def test_label_studio_reads_only_the_latest_completed_annotation(write_file, get_rows):
    old, new = ({"result": [make_region(name, **VALUE)], "updated_at": name} for name in ("2023", "2024"))
    tasks = [
        make_task("a.png", new, old),
        make_task("b.png", {"was_cancelled": True}),
        make_task("c.png", predictions=[old]),
    ]
    dataset = read_labels(write_file("a.json", tasks))
    assert [entry.name for entry in dataset.images] == ["a.png"]
    assert [row[5] for row in get_rows(dataset)] == ["2024"]
    assert "not labelled: 2" in dataset.notes[0]


def test_label_studio_rejects_json_min(write_file):
    with pytest.raises(InputError, match="not JSON-MIN"):
        read_labels(write_file("a.json", [{"image": "a.png", "label": [{**VALUE, "rectanglelabels": ["car"]}]}]))


def test_label_studio_writes_detections_as_predictions(write_file, tmp_path):
    image = write_file("site/é b.png", (400, 100))
    table = write_file("in.csv", "image,x,y,length,width,angle,score,class\nsite/é b.png,95,40,40,10,90,0.75,car\n")
    write_labels(read_labels(table), tmp_path / "out/tasks.json", format="label_studio")
    (written,) = json.loads((tmp_path / "out/tasks.json").read_text())
    assert written["data"] == {"image": "/data/local-files/?d=site/%C3%A9%20b.png"}
    (result,) = written["predictions"][0]["result"]
    assert (result["value"], result["score"]) == ({**VALUE, "rectanglelabels": ["car"]}, 0.75)
    assert read_labels(tmp_path / "out/tasks.json").images[0].path.resolve() == image


def test_label_studio_cloud_urls_keep_their_directories(write_file):
    images = [write_file(f"{flight}/a.png", (400, 100)) for flight in ("one", "two")]
    tasks = [
        make_task(f"https://storage.example/b/{flight}/a.png?signature=1", {"result": []}) for flight in ("one", "two")
    ]
    assert [entry.path for entry in read_labels(write_file("a.json", tasks)).images] == images


def test_label_studio_never_merges_uploads_with_one_name(write_file):
    path = write_file("a.json", [make_task(f"/data/upload/1/{letter * 8}-a.png", {"result": []}) for letter in "ab"])
    assert len(read_labels(path).images) == 2
    write_file("a.png", (400, 100))
    with pytest.raises(InputError, match=r"aaaaaaaa-a\.png and .*bbbbbbbb-a\.png both resolve"):
        read_labels(path)


def test_label_studio_finds_renamed_upload_in_json_and_yolo_exports(write_file):
    image = write_file("site (1).png", (400, 100))
    tasks = write_file("a.json", [make_task("/data/upload/1/ab12cd34-site_1.png", {"result": []})])
    assert read_labels(tasks).images[0].path == image
    assert read_labels(write_file("ab12cd34-site_1.txt", "0 0.5 0.5 0.1 0.1")).images[0].path == image
    with pytest.raises(InputError, match="not found"):
        read_labels(write_file("20240501-site_1.txt", "0 0.5 0.5 0.1 0.1"))


def test_label_studio_writer_limits_percentages_to_100(write_file, get_rows, tmp_path):
    write_file("a.png", (400, 100))
    boxes = [(395, 50, 40, 10, 170), (200, 98, 40, 10, 60), (399, 99, 40, 10, 135), (200, 50, 900, 10, 0)]
    lines = "".join(f"a.png,{','.join(map(str, box))}\n" for box in boxes)
    dataset = read_labels(write_file("in.csv", "image,x,y,length,width,angle\n" + lines))
    write_labels(dataset, tmp_path / "out.json", format="label_studio")
    regions = json.loads((tmp_path / "out.json").read_text())[0]["annotations"][0]["result"]
    assert max(region["value"][key] for region in regions for key in ("x", "y", "width", "height")) <= 100
    actual = [row[:5] for row in get_rows(read_labels(tmp_path / "out.json"))]
    assert actual[:2] == boxes[:2] and actual[2][4] == 135 and actual[3] == (200, 50, 400, 10, 0)
