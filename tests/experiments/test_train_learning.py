"""Tests that a small detector learns, by scoring rotated boxes on held-out images."""

import dataclasses
import itertools

import cv2
import numpy as np
import pytest

from experiments import errors, train
from ossd_jax import Detector
from ossd_jax.evaluation.metrics import score
from ossd_jax.formats.labels import write_labels
from ossd_jax.geometry.boxes import compute_axis_aligned_boxes
from ossd_jax.inference.weights import load_weights
from ossd_jax.records import ImageEntry, Labels, LabelSet
from ossd_jax.scenes import draw_vehicles

SETTINGS = {
    "augment.crop_size": 48,
    "augment.max_labels": 6,
    "augment.restyle": 0.0,
    "augment.zoom": 1.1,
    "optimizer.warmup_steps": 10,
    "optimizer.learning_rate": 0.02,
    "optimizer.decay_share": 0.6,
    "batch_size": 16,
    "steps": 200,
    "evaluate_every": 300,
    "tuning_share": 0.2,
}


def draw_image(seed, *, new_domain=False):
    """Returns 16 cars at random angles on a uniform background; in `new_domain`, larger and in inverted colours."""
    scale = 1.6 if new_domain else 1.0
    rng = np.random.default_rng(seed)
    centres = np.array(list(itertools.product(range(24, 192, 48), repeat=2))) + rng.uniform(-4, 4, (16, 2))
    boxes = np.column_stack([centres, np.tile([23 * scale, 10 * scale], (16, 1)), rng.uniform(-np.pi, np.pi, 16)])
    image = draw_vehicles(np.full((192, 192, 3), (60, 130, 60), np.uint8), boxes, seed=seed)
    return ~image if new_domain else image, Labels(boxes, np.zeros(16, int), np.ones(16, bool), np.zeros(16, bool))


def write_dataset(directory, *, class_name, axis_aligned=False, new_domain=False):
    directory.mkdir()
    entries, labels = [], []
    for seed in range(10):
        image, image_labels = draw_image(seed, new_domain=new_domain)
        entries.append(ImageEntry(f"{seed}.png", directory / f"{seed}.png", 0.2, f"scene{seed}"))
        cv2.imwrite(str(entries[-1].path), image[..., ::-1])
        if axis_aligned:
            extents = compute_axis_aligned_boxes(image_labels.boxes)
            image_labels = dataclasses.replace(image_labels, boxes=extents, front_known=np.zeros(16, bool))
        labels.append(image_labels)
    write_labels(LabelSet(entries, labels, (class_name,)), directory / "labels.csv")
    return directory


def format_overrides(data, **changes):
    settings = SETTINGS | {"data": data, "data_dir": data.parent / "prepared"} | changes
    return [f"--config.{key}={value}" for key, value in settings.items()]


def score_weights(workdir, *, new_domain=False):
    detector = Detector.load(workdir, engine="jax")
    images, labels = zip(*(draw_image(seed, new_domain=new_domain) for seed in range(100, 104)), strict=True)
    return score(labels, [detector(image, 0.2, min_score=0.05) for image in images])


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The workdir of a run from random weights on axis-aligned labels, with the default optimizer and no teacher."""
    directory = tmp_path_factory.mktemp("learning")
    data = write_dataset(directory / "data", class_name="car", axis_aligned=True)
    model = {"model.widths": "(16,24)", "model.depths": "(0,1)", "model.class_names": "()"}
    assert train.main(["--config=fast", f"--workdir={directory}/run", *format_overrides(data, **model)]) == 0
    return directory / "run"


def test_detector_learns_rotated_boxes_from_random_weights_and_axis_aligned_labels(pretrained):
    metrics = score_weights(pretrained)
    assert metrics["ap"] > 0.85 and metrics["axis_error_median"] < 10
    assert load_weights(pretrained).typical_widths == pytest.approx([2.0], abs=0.1)


def test_finetuning_learns_a_new_class_that_its_teacher_misses(ossd, capsys, pretrained, tmp_path):
    data = write_dataset(tmp_path / "data", class_name="Lieferwagen", axis_aligned=True, new_domain=True)
    overrides = ["--config=finetune", *format_overrides(data, init=pretrained, steps=150)]
    result = ossd("train", f"--workdir={tmp_path}/run", *overrides)
    assert result.status == 0, result.err
    assert "that the labels lack: car" in result.out
    assert score_weights(pretrained, new_domain=True)["ap"] < 0.3
    metrics = score_weights(tmp_path / "run", new_domain=True)
    assert metrics["ap"] > 0.85 and metrics["axis_error_median"] < 10

    weights = load_weights(tmp_path / "run")
    assert weights.config.class_names == ("Lieferwagen",)
    assert weights.score_threshold != load_weights(pretrained).score_threshold
    assert errors.main([*overrides, f"--weights={tmp_path}/run"]) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("class: Lieferwagen"))
    assert int(row.split()[2]) == weights.training["tuning"]["vehicles"] == 32


def test_finetuning_writes_the_starting_weights_if_training_makes_them_worse(ossd, pretrained, tmp_path):
    data = write_dataset(tmp_path / "data", class_name="car")
    destructive = {"steps": 3, "optimizer.name": "sgd", "optimizer.learning_rate": 0.5}
    argv = ["--config=finetune", f"--workdir={tmp_path}/run", *format_overrides(data, init=pretrained, **destructive)]
    for _ in range(2):  # The second run resumes the finished first one.
        result = ossd("train", *argv)
        assert result.status == 0 and "the starting weights, which no step improved on" in result.out
        actual, expected = load_weights(tmp_path / "run"), load_weights(pretrained)
        np.testing.assert_equal(actual.network_variables, expected.network_variables)
