import numpy as np
import pytest
import yaml
from PIL import Image

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels, write_labels
from ossd_jax.records import ImageEntry, Labels, LabelSet

LINE = "1 0.1 0.1 0.3 0.1 0.3 0.2 0.1 0.2\n"


def test_yolo_scales_each_axis_and_does_not_clamp(write_file, get_rows, compute_corners):
    write_file("a.png", (400, 100))
    fractions = (compute_corners(395, 50, 80, 20, 30) / [400, 100]).ravel()
    assert fractions.max() > 1.08
    dataset = read_labels(write_file("a.txt", "0 " + " ".join(map(str, fractions))))
    assert get_rows(dataset) == [(395, 50, 80, 20, 30, "0", False, False)]


def test_yolo_applies_exif_orientation_to_image_size(write_file, get_rows, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 400)).save(tmp_path / "a.JPG", exif=exif)
    assert get_rows(read_labels(write_file("a.txt", LINE)))[0][:4] == (80, 15, 80, 10)


@pytest.mark.parametrize(
    ("settings", "images", "labels"),
    [
        ("path: /elsewhere\ntrain: images/train\nval: images/val\n", "images/{}", "labels/{}"),
        ("train: ../train/images\nval: ../val/images\ntest: ../test/images\n", "{}/images", "{}/labels"),
        ("Train: train.txt\nValidation: val.txt\n", "images/{}", "labels/{}"),
        ("", "images/{}", "labels/{}"),
    ],
    ids=["ultralytics", "roboflow", "cvat", "names only"],
)
def test_yolo_layouts_give_splits_classes_and_background(write_file, tmp_path, settings, images, labels):
    write_file("data.yaml", settings + "names: [no, '007']\n")
    for split in ("train", "val"):
        write_file(f"{images.format(split)}/a.png", (40, 40))
        write_file(f"{labels.format(split)}/a.txt", LINE)
        write_file(
            f"{split}.txt", f"data/images/{split}/a.png\n" + ("images/train/b.png\n" if split == "train" else "")
        )
    write_file(f"{images.format('train')}/b.png", (40, 40))
    dataset = read_labels(tmp_path)
    assert dataset.class_names == ("no", "007")
    actual = [
        (entry.split, entry.path.name, image_labels.classes.tolist())
        for entry, image_labels in zip(dataset.images, dataset.labels, strict=True)
    ]
    assert sorted(actual) == [("train", "a.png", [1]), ("train", "b.png", []), ("validation", "a.png", [1])]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("0 0.5 0.5 0.1", "4 fields"),
        ("0 0.5 0.5 -0.1 0.1", "the size is negative"),
        (LINE.rpartition(" ")[0], "8 fields, but other lines have no score"),
        ("2" + LINE[1:], "no class has this number"),
        ("0 10 10 30 10 30 20 10 20", "coordinates must be fractions"),
        (LINE.strip() + ",x", "value is"),
    ],
)
def test_yolo_reports_invalid_lines(write_file, tmp_path, line, problem):
    write_file("a.png", (40, 40))
    write_file("classes.txt", "car\nbus\n")
    write_file("a.txt", LINE + line)
    with pytest.raises(InputError, match=f"a.txt, line 2: {problem}"):
        read_labels(tmp_path)


def test_yolo_rejects_trailing_separator(write_file):
    write_file("a.png", (40, 40))
    with pytest.raises(InputError, match="line 1"):
        read_labels(write_file("a.txt", LINE.strip() + ",\n"))


def test_yolo_requires_the_image(write_file):
    with pytest.raises(InputError, match=r"needs the size of the image a\.jpg"):
        read_labels(write_file("a.txt", LINE))


def test_yolo_writer_uses_ultralytics_layout(write_file, tmp_path, compute_corners):
    write_file("a.png", (400, 100))
    table = write_file("in.csv", "image,x,y,length,width,angle,class\na.png,200,50,80,20,30,yes\n")
    write_labels(read_labels(table), tmp_path / "out/data.yaml")
    settings = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    assert settings == {"train": "images/train", "val": "images/val", "names": {0: "yes"}}
    assert (tmp_path / "out/images/train/a.png").read_bytes() == (tmp_path / "a.png").read_bytes()
    expected = [0, *(compute_corners(200, 50, 80, 20, 30) / [400, 100]).ravel()]
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out/labels/train/a.txt"), expected, atol=1e-7)


def test_yolo_reads_boxes_polygons_and_scores(write_file, get_rows, compute_corners):
    write_file("a.png", (400, 100))
    corners = compute_corners(200, 50, 80, 20, 30) / [400, 100]
    polygon = np.vstack([corners[:2], corners[1:3].mean(axis=0), corners[2:], corners[0]])
    lines = ["0 " + " ".join(map(str, polygon.ravel())), "1 0.25 0.5 0.05 0.4"]
    expected = [(200, 50, 80, 20, 30, "0", False, False), (100, 50, 40, 20, 90, "1", False, False)]
    dataset = read_labels(write_file("a.txt", "\n".join(lines)))
    assert (get_rows(dataset), dataset.scores) == (expected, None)
    assert "axis-aligned boxes among polygons" in dataset.notes[0]
    dataset = read_labels(write_file("a.txt", f"{lines[0]} 0.75\n{lines[1]} 0.5"))
    assert (get_rows(dataset), dataset.scores[0].tolist()) == (expected, [0.75, 0.5])


def test_yolo_rejects_an_angle_or_keypoints_after_a_box(write_file, tmp_path):
    write_file("a.png", (40, 40))
    with pytest.raises(InputError, match="line 1: 6 fields, so the last must be a score"):
        read_labels(write_file("a.txt", "0 0.5 0.5 0.2 0.1 -1.2"))
    write_file("data.yaml", "names: [car]\nkpt_shape: [2, 2]\n")
    with pytest.raises(InputError, match="keypoints"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"data.yaml": "train: images\nval: images\nnc: 3\n"}, ("0", "1", "2")),
        ({"data.yaml": "train: images\nval: images\n"}, ("1",)),
        ({"data.yaml": "train: images\nnc: 2\n", "classes.txt": "car\nbus\n"}, ("car", "bus")),
        ({"obj.names": "car\nbus\n"}, ("car", "bus")),
        ({"classes.txt": "car\nbus\n", "notes.json": {"categories": [{"id": 0, "name": "car"}]}}, ("car", "bus")),
    ],
)
def test_yolo_class_names_without_names_in_yaml(write_file, tmp_path, files, expected):
    for name, content in (files | {"images/a.png": (40, 40), "labels/a.txt": LINE}).items():
        write_file(name, content)
    assert read_labels(tmp_path).class_names == expected


@pytest.mark.parametrize("scene_count", [1, 5])
def test_yolo_writer_holds_out_validation_images(write_file, tmp_path, scene_count):
    scenes = {f"photo{index}.png": index % scene_count for index in range(20)}
    for name in scenes:
        write_file(name, (40, 40))
    write_file("images.csv", "image,scene\n" + "".join(f"{name},s{scene}\n" for name, scene in scenes.items()))
    write_labels(read_labels(write_file("in.csv", "image,x,y,length,width,angle\n")), tmp_path / "out/data.yaml")
    settings = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    train, validation = (
        {path.name for path in (tmp_path / "out" / settings[key]).iterdir()} for key in ("train", "val")
    )
    assert len(train) > len(validation) > 0 and not train & validation
    assert len(list(tmp_path.glob("out/images/*/*"))) == len(scenes)
    assert scene_count == 1 or not {scenes[name] for name in train} & {scenes[name] for name in validation}


def test_yolo_writer_crops_a_box_whose_centre_is_outside_the_image(write_file, get_rows, tmp_path):
    write_file("a.png", (400, 100))
    table = write_file("in.csv", "image,x,y,length,width,angle\na.png,410,50,80,20,0\na.png,900,50,80,20,0\n")
    write_labels(read_labels(table), tmp_path / "out/data.yaml")
    assert [row[:5] for row in get_rows(read_labels(tmp_path / "out"))] == [(385, 50, 30, 20, 0)]


@pytest.mark.parametrize(
    ("training_names", "validation_names", "has_label_file", "expected_counts"),
    [
        ("a", "", True, (1, 0)),
        ("abc", "", False, (3, 0)),
        ("ab", "", True, (1, 1)),
        ("abcde", "abcde", True, (4, 1)),
        ("abc", "cd", True, (2, 2)),
    ],
)
def test_yolo_writer_never_validates_on_training_images(
    write_file, tmp_path, training_names, validation_names, has_label_file, expected_counts
):
    images = [
        ImageEntry(name, write_file(f"{name}.png", (40, 40)), split=split, has_label_file=has_label_file)
        for split, names in (("train", training_names), ("validation", validation_names))
        for name in names
    ]
    write_labels(LabelSet(images, [Labels.empty() for _ in images], ("car",)), tmp_path / "out/data.yaml")
    settings = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    training_paths, validation_paths = (
        {path.resolve() for path in (tmp_path / "out" / settings[key]).glob("*")} for key in ("train", "val")
    )
    assert not training_paths & validation_paths
    assert (len(training_paths), len(validation_paths)) == expected_counts
