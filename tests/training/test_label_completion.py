"""The bundled `fast` is the teacher, and synthetic scenes supply the true rotated boxes."""

import dataclasses

import numpy as np
import pytest

from experiments.configs.base import base_config
from ossd_datasets.base import encode_png
from ossd_jax.geometry.boxes import compute_axis_aligned_boxes
from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.inference.weights import load_weights
from ossd_jax.records import Labels
from ossd_jax.scenes import draw_scene
from ossd_jax.training import label_completion
from ossd_jax.training.examples import ExampleRef
from ossd_jax.training.training_data import TrainingData


@pytest.fixture(scope="module")
def records():
    scenes = [draw_scene(seed, size=(256, 256)) for seed in (3, 4, 5)]
    source = [{"image": encode_png(image)} for image, _ in scenes]
    return [ExampleRef(source, index, f"{index}.png", "", 0.2, labels) for index, (_, labels) in enumerate(scenes)]


def convert_record(record, label_kind):
    labels = record.labels.replace_boxes(compute_axis_aligned_boxes(record.labels.boxes))
    labels = Labels.empty() if label_kind == "unlabelled" else labels
    return dataclasses.replace(record, labels=labels, label_kind=label_kind)


def complete_labels(training, workdir, *, teacher="fast"):
    data = TrainingData(training, [], ("car", "bus"), ["dataset"], [], "")
    teacher = load_weights(teacher) if teacher else None
    return label_completion.complete_labels(data, base_config(), teacher=teacher, student=None, workdir=workdir)


@pytest.mark.parametrize(
    ("init", "teacher", "label_kind", "expected"),
    [
        ("fast", "", "rotated", ""),
        ("fast", "", "axis_aligned", "accurate"),
        ("runs/mine", "", "unlabelled", "runs/mine"),
        ("", "", "axis_aligned", ""),
        ("", "fast", "rotated", "fast"),
    ],
)
def test_choose_teacher(records, init, teacher, label_kind, expected):
    config = base_config()
    config.update(init=init, teacher=teacher)
    assert label_completion.choose_teacher(config, [convert_record(records[0], label_kind)]) == expected


def test_teacher_recovers_rotated_boxes_and_its_pass_is_cached(records, tmp_path, monkeypatch):
    training = [convert_record(records[0], "axis_aligned"), convert_record(records[1], "unlabelled"), records[2]]
    oriented, pseudo_labelled, unchanged = complete_labels(training, tmp_path)
    assert unchanged is records[2]
    rows = ~records[0].labels.ignore
    assert np.median(compute_paired_iou(training[0].labels.boxes, records[0].labels.boxes)[rows]) < 0.7
    assert np.median(compute_paired_iou(oriented.labels.boxes, records[0].labels.boxes)[rows]) > 0.85
    positives = pseudo_labelled.labels[~pseudo_labelled.labels.ignore]
    assert len(positives) > 0.5 * (~records[1].labels.ignore).sum()
    assert (compute_paired_iou(positives.boxes[:, None], records[1].labels.boxes).max(axis=1) > 0.5).mean() > 0.9

    monkeypatch.setattr(label_completion, "Detector", lambda _: pytest.fail("the teacher ran again"))
    np.testing.assert_equal(vars(complete_labels(training, tmp_path)[1].labels), vars(pseudo_labelled.labels))
    with pytest.raises(pytest.fail.Exception):
        complete_labels(training, tmp_path, teacher="accurate")


def test_unlabelled_images_are_skipped_without_a_teacher(records, tmp_path, caplog):
    training = [convert_record(records[0], "axis_aligned"), convert_record(records[1], "unlabelled")]
    (record,) = complete_labels(training, tmp_path, teacher=None)
    assert record.labels.is_extent.all() and "skipping 1 unlabelled images" in caplog.text


def test_unlabelled_images_are_skipped_if_the_teacher_misses_the_labels(records, tmp_path, caplog):
    other_objects = records[0].labels.replace_boxes(records[0].labels.boxes * [1, 1, 3, 3, 1])
    training = [dataclasses.replace(records[0], labels=other_objects), convert_record(records[1], "unlabelled")]
    assert complete_labels(training, tmp_path) == training[:1]
    assert "the teacher misses most labels of car" in caplog.text
