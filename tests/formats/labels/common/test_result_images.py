import math

import pytest

from ossd_jax.errors import InputError
from ossd_jax.formats.labels import read_labels
from ossd_jax.records import ImageEntry, Labels, LabelSet


@pytest.fixture
def make_reference(tmp_path):
    def make_label_set(names=("007.jpg", "car park.jpg"), class_names=("car", "bus")):
        images = [ImageEntry(name, tmp_path / "site" / name) for name in names]
        return LabelSet(images, [Labels.empty() for _ in images], class_names)

    return make_label_set


def make_prediction(image_id, category_id, **fields):
    return {"image_id": image_id, "category_id": category_id, "score": 0.5, "bbox": [80, 42, 40, 16], **fields}


@pytest.mark.parametrize("first_id", [0, 1])
def test_ultralytics_predictions_use_reference_images_and_classes(write_file, get_rows, make_reference, first_id):
    predictions = [
        make_prediction(7, first_id + 1, rbox=[100, 50, 16, 40, math.radians(120)]),
        make_prediction("car park", first_id, file_name="car park.jpg"),
        make_prediction("other", first_id),
    ]
    path = write_file("predictions.json", predictions)
    reference = make_reference()
    dataset = read_labels(path, reference=reference)
    assert dataset.images[:2] == reference.images and dataset.images[2].name == "other.jpg"
    assert [row[:6] for row in get_rows(dataset)[:2]] == [(100, 50, 40, 16, 30, "bus"), (100, 50, 40, 16, 0, "car")]
    assert [scores.tolist() for scores in dataset.scores] == [[0.5]] * 3
    assert read_labels(path).class_names == ("0", "1")


def test_ultralytics_category_outside_the_labels_is_dota_or_an_error(write_file, make_reference):
    path = write_file("predictions.json", [make_prediction(7, 11)])
    dota_reference = make_reference(class_names=("large-vehicle", "small-vehicle"))
    assert read_labels(path, reference=dota_reference).class_names == ("small-vehicle",)
    with pytest.raises(InputError, match="category_id is 11, but the labels have 2 classes"):
        read_labels(path, reference=make_reference())


def test_task1_stems_match_jpeg_images(write_file, make_reference):
    path = write_file("Task1_car.txt", "007 0.5 0 0 0 2 8 2 8 0\ncar-park 0.5 0 0 0 2 8 2 8 0\n")
    assert read_labels(path, reference=make_reference()).images == make_reference().images
    with pytest.raises(InputError, match=r"could be one/007\.jpg or two/007\.jpg"):
        read_labels(path, reference=make_reference(["one/007.jpg", "two/007.jpg"]))
