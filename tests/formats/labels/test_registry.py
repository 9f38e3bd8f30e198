import dataclasses

import numpy as np
import pytest
from PIL import Image

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels, write_labels
from ossd_jax.formats.labels.registry import WRITABLE_FORMATS, describe_losses
from ossd_jax.records import ImageEntry, Labels, LabelSet

OUTPUTS = dict.fromkeys(WRITABLE_FORMATS, "out") | {"csv": "out.csv", "coco": "out.json", "label_studio": "out.json"}
DOTA = "imagesource:x\ngsd:0.25\n10.5 30 10.5 20 50 20 50 30 Anhänger 0\n1 3 1 2 50 2 50 3 car 1\n"
TEXTS = {
    "a.txt": DOTA,
    "image.txt": "0 0.1 0.1 0.3 0.1 0.3 0.2 0.1 0.2\n1 0.5 0.5 0.6 0.5 0.6 0.9 0.5 0.9\n",
    "a.samp": "@IMAGE:a\n0 10 100 200 20 8 12.5\n1 30 10 20 40 8 -90\n",
    "00000001.txt": "100.5 50 1.5 11 1 0 95 105 105 95 40 40 60 60\n",
    "Task1_car.txt": "a 0.5 10.5 30 10.5 20 50 20 50 30\n",
    "a.csv": "image x y length width angle class\na 1.5 2 30 10 -12.5 car\n".replace(" ", "\t"),
}
TEXT_VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ",").replace("\t", ","),
    "semicolons": lambda text: text.replace(" ", ";").replace("\t", ";").replace(".", ","),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: "Car park survey, May 2024\n" + text,
    "no last line end": str.rstrip,
}


def make_random_dataset(directory, seed, count=30):
    rng = np.random.default_rng(seed)
    images = []
    labels = []
    for name, split, box_count in (("é b.png", "train", count), ("=c.PNG", "validation", count), ("d.png", "train", 0)):
        (directory / "site").mkdir(exist_ok=True)
        Image.new("RGB", (300, 200)).save(directory / "site" / name)
        images.append(ImageEntry(name, directory / "site" / name, 0.125, split=split))
        boxes = rng.uniform([0, 0, 21, 5, -np.pi], [300, 200, 60, 20, np.pi], (box_count, 5))
        boxes[:4, 4] = np.radians([0, 90, 180, -90])[:box_count]
        labels.append(Labels(boxes, rng.integers(2, size=box_count), *(rng.random((2, box_count)) < 0.5)))
    return LabelSet(images, labels, ("=1+1", "Anhänger"))


def summarize_dataset(dataset):
    columns = [column.tolist() for column in vars(Labels.concatenate(dataset.labels)).values()]
    return columns, dataset.class_names, [(entry.name, entry.gsd) for entry in dataset.images]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_round_trip_keeps_the_supported_features(tmp_path, format, seed):
    dataset = make_random_dataset(tmp_path, seed)
    dataset = dataclasses.replace(dataset, scores=[np.linspace(0.1, 0.9, len(labels)) for labels in dataset.labels])
    output = tmp_path / "site" / OUTPUTS[format] if format == "dota_task1" else tmp_path / OUTPUTS[format]
    write_labels(dataset, output, format=format)
    actual = read_labels(output)
    keeps_fronts = format in ("csv", "dota", "coco", "labelme", "anylabeling")
    assert len(actual.images) == (2 if format == "dota_task1" else 3)
    for index, entry in enumerate(actual.images):
        (source_index,) = [
            position
            for position, source_entry in enumerate(dataset.images)
            if source_entry.path.stem.replace(" ", "-") == entry.path.stem.replace(" ", "-")
        ]
        expected_labels = dataset.labels[source_index]
        order = np.argsort(expected_labels.boxes[:, 0])
        if format in ("yolo_obb", "dota_task1"):
            order = order[~expected_labels.ignore[order]]
        actual_order = np.argsort(actual.labels[index].boxes[:, 0])
        expected_labels = expected_labels[order]
        actual_labels = actual.labels[index][actual_order]
        np.testing.assert_allclose(actual_labels.boxes[:, :4], expected_labels.boxes[:, :4], atol=2e-3)
        angle_errors = (actual_labels.boxes[:, 4] - expected_labels.boxes[:, 4]) * np.where(
            actual_labels.front_known, 1, 2
        )
        np.testing.assert_allclose(np.cos(angle_errors), 1, atol=1e-6)
        assert [actual.class_names[position] for position in actual_labels.classes] == [
            dataset.class_names[position] for position in expected_labels.classes
        ]
        assert actual_labels.front_known.tolist() == (expected_labels.front_known & keeps_fronts).tolist()
        assert actual_labels.ignore.tolist() == expected_labels.ignore.tolist()
        assert entry.gsd == (0.125 if format in ("csv", "dota", "coco") else None)
        assert format == "dota_task1" or entry.path.samefile(dataset.images[source_index].path)
        assert entry.split == ("" if format in ("dota_task1", "label_studio") else dataset.images[source_index].split)
        if format not in ("dota", "yolo_obb"):
            np.testing.assert_allclose(
                actual.scores[index][actual_order], dataset.scores[source_index][order], atol=1e-6
            )


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_round_trip_keeps_background_images(tmp_path, format):
    write_labels(make_random_dataset(tmp_path, 0, count=0), tmp_path / OUTPUTS[format], format=format)
    counts = [len(labels) for labels in read_labels(tmp_path / OUTPUTS[format]).labels]
    assert counts == ([] if format == "dota_task1" else [0, 0, 0])


@pytest.mark.parametrize("name", TEXTS)
def test_read_labels_accepts_text_variants(tmp_path, name):
    Image.new("RGB", (300, 200)).save(tmp_path / "image.png")
    (tmp_path / name).write_bytes(TEXTS[name].encode())
    expected = summarize_dataset(read_labels(tmp_path / name))
    assert expected[0][0]
    for variant, transform in TEXT_VARIANTS.items():
        (tmp_path / name).write_bytes(transform(TEXTS[name]).encode())
        assert summarize_dataset(read_labels(tmp_path / name)) == expected, variant


def test_read_labels_returns_valid_boxes_or_one_line_error_for_corrupt_files(tmp_path):
    Image.new("RGB", (300, 200)).save(tmp_path / "image.png")
    dataset = make_random_dataset(tmp_path, 0, count=1)
    for format in ("coco", "label_studio"):
        write_labels(dataset, tmp_path / f"{format}.json", format=format)
    box = "<cx>1</cx><cy>2</cy><w>3</w><h>4</h><angle>1</angle>"
    texts = TEXTS | {path.name: path.read_text() for path in sorted(tmp_path.glob("*.json"))}
    write_labels(dataset, tmp_path / "anylabeling", format="anylabeling")
    texts["c.json"] = (tmp_path / "anylabeling/val/=c.json").read_text()
    texts["predictions.json"] = '[{"image_id": 1, "category_id": 1, "score": 0.5, "rbox": [1, 2, 3, 4, 0.5]}]'
    texts["a.xml"] = f"<annotation><object><name>a</name><robndbox>{box}</robndbox></object></annotation>"
    texts["b.xml"] = '<annotations><image name="a"><polygon points="1,2;3,4;9,0"/></image></annotations>'
    replacements = [
        b"",
        b"-",
        b"0",
        b"nan",
        b"1e999",
        b"9" * 300,
        b'"',
        b"\0",
        b"\xff",
        b"\n",
        b",",
        b";",
        b" ",
        b"null",
    ]
    rng = np.random.default_rng(0)
    for name, text in texts.items():
        for _ in range(80):
            data = text.encode()
            start = rng.integers(len(text))
            (tmp_path / name).write_bytes(
                data[:start] + replacements[rng.integers(len(replacements))] + data[start + rng.integers(4) :]
            )
            try:
                boxes = Labels.concatenate(read_labels(tmp_path / name).labels).boxes
            except InputError as error:
                assert str(error).startswith(str(tmp_path / name)) and "\n" not in str(error)
            else:
                assert np.isfinite(boxes).all() and (boxes[:, 2:4] >= 0).all()


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({}, "no labels in it"),
        ({"a.txt": DOTA, "labels.csv": TEXTS["a.csv"]}, "several formats"),
        ({"a.csv": TEXTS["a.csv"], "b.csv": TEXTS["a.csv"]}, "and so does"),
        ({"a.csv": TEXTS["a.csv"], "b.csv": "image,x,y,length,width,angle,score\n"}, "both labels and detections"),
        ({"a.txt": DOTA, "b.txt": "1 2 3 4 5\n"}, r"b\.txt, line 1"),
        ({"a.txt": DOTA, "b.txt": "not labels\n", "b.png": ""}, r"b\.txt, line 1"),
    ],
)
def test_read_labels_rejects_ambiguous_or_corrupt_directories(tmp_path, files, problem):
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=problem):
        read_labels(tmp_path)


def test_read_labels_warns_about_other_text_files(tmp_path):
    (tmp_path / "a.txt").write_text(DOTA, encoding="utf-8")
    (tmp_path / "README.txt").write_text("Labels of 2024\n")
    assert "README.txt" in read_labels(tmp_path).notes[0]


def test_read_labels_joins_tables_in_split_directories(tmp_path):
    for split, name in (("train", "car"), ("val", "bus")):
        (tmp_path / split).mkdir()
        (tmp_path / split / "labels.csv").write_text(TEXTS["a.csv"].replace("car", name))
    dataset = read_labels(tmp_path)
    assert [(entry.name, entry.split) for entry in dataset.images] == [("train/a", "train"), ("val/a", "validation")]
    assert [dataset.class_names[labels.classes[0]] for labels in dataset.labels] == ["car", "bus"]


def test_read_labels_box_counts_match_real_files(shared):
    root = shared / "data/label_formats"
    markers = {"dota/*": None, "yolo_obb/*.txt": None, "rolabelimg/*": "<object>", "label_studio/*.json": '"rotation"'}
    for pattern, marker in markers.items():
        for path in root.glob(pattern):
            text = path.read_text()
            expected = text.count(marker) if marker else sum(line[:1].isdigit() for line in text.splitlines())
            assert sum(map(len, read_labels(path).labels)) == expected > 0


@pytest.mark.parametrize("format", ["csv", "coco", "dota", "yolo_obb", "labelme", "anylabeling"])
def test_conversion_keeps_an_unlabelled_image_unlabelled(tmp_path, format):
    dataset = make_random_dataset(tmp_path, 0)
    images = [*dataset.images[:2], dataclasses.replace(dataset.images[2], has_label_file=False)]
    write_labels(dataclasses.replace(dataset, images=images), tmp_path / OUTPUTS[format], format=format)
    actual = read_labels(tmp_path / OUTPUTS[format])
    assert [entry.path.name for entry in actual.images if not entry.has_label_file] == ["d.png"]


def test_read_labels_reads_images_without_labels_only_on_request(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    (tmp_path / "images.csv").write_text("image,gsd\na.png,0.1\n")
    with pytest.raises(InputError, match="no labels in it"):
        read_labels(tmp_path)
    images = read_labels(tmp_path, allow_unlabelled=True).images
    assert [(entry.name, entry.gsd) for entry in images] == [("a.png", 0.1), ("b.png", None)]
    assert not any(entry.has_label_file for entry in images)
    assert len(read_labels(tmp_path / "images.csv", allow_unlabelled=True).images) == 1


def test_describe_losses_lists_what_a_format_drops(tmp_path):
    dataset = make_random_dataset(tmp_path, 0)
    assert describe_losses(dataset, "coco") == []
    assert describe_losses(dataset, "anylabeling") == ["anylabeling does not keep: gsd"]
    assert "ignored boxes" in describe_losses(dataset, "yolo_obb")[0]


@pytest.mark.parametrize("format", WRITABLE_FORMATS)
def test_describe_losses_agrees_with_a_round_trip(tmp_path, format):
    dataset = make_random_dataset(tmp_path, 0)
    images = [dataclasses.replace(entry, scene="site") for entry in dataset.images]
    scores = [np.full(len(labels), 0.5) for labels in dataset.labels]
    dataset = dataclasses.replace(dataset, images=images, scores=scores)
    output = tmp_path / OUTPUTS[format]
    write_labels(dataset, output, format=format)
    actual = read_labels(output)
    labels = Labels.concatenate(actual.labels)
    is_kept = {
        "fronts": labels.front_known.any(),
        "ignored boxes": labels.ignore.any(),
        "gsd": actual.images[0].gsd,
        "scenes": actual.images[0].scene,
        "splits": actual.images[0].split,
        "scores": actual.scores,
    }
    losses = ", ".join(name for name in is_kept if not is_kept[name])
    assert describe_losses(dataset, format, output=output) == ([f"{format} does not keep: {losses}"] if losses else [])


def test_describe_losses_reports_limitations_of_one_output(tmp_path):
    dataset = make_random_dataset(tmp_path, 0)
    assert "split is not kept" in describe_losses(dataset, "labelme", output=tmp_path / "site")[-1]
    single_image = LabelSet(dataset.images[:1], dataset.labels[:1], dataset.class_names)
    assert "val has no images" in describe_losses(single_image, "yolo_obb", output=tmp_path / "out")[-1]
    (tmp_path / "site/d.png").unlink()
    assert "no width and height" in describe_losses(dataset, "coco", output=tmp_path / "out.json")[-1]
