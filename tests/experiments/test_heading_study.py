"""Training has its own tests. Here it returns the pretrained first stage, with reversed fronts for `raw`."""

import copy
import csv
import dataclasses
import os

import pytest

from experiments import heading_study
from experiments.common import detector_comparison
from ossd_datasets.training_data import load_training_data
from ossd_jax import InputError
from ossd_jax.formats.labels.native_csv import write_label_csv
from ossd_jax.imaging.drawing import save_image
from ossd_jax.inference.weights import load_weights
from ossd_jax.records import ImageEntry, LabelSet
from ossd_jax.scenes import CLASS_NAMES, draw_scene


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    entries = []
    labels = []
    for seed in range(2):
        image, scene_labels = draw_scene(seed, size=(256, 256))
        entries.append(ImageEntry(f"{seed}.png", tmp_path / f"data/{seed}.png", 0.2, f"scene{seed}"))
        save_image(image, entries[-1].path)
        labels.append(scene_labels)
    write_label_csv(LabelSet(entries, labels, CLASS_NAMES), tmp_path / "data/labels.csv")
    pretrained_weights = dataclasses.replace(load_weights("fast"), refiner=None)
    trained_configs = {}
    reversed_weights = dataclasses.replace(pretrained_weights, variables=copy.deepcopy(pretrained_weights.variables))
    for values in reversed_weights.variables["params"]["head0"].values():
        values[..., 6:8] *= -1

    def fake_train(config, workdir):
        trained_configs[workdir.name] = config
        return reversed_weights if config.model.heading == "raw" else pretrained_weights

    monkeypatch.setattr(detector_comparison, "train_detector", fake_train)

    def run_command(*arguments):
        data = [f"--config.data={tmp_path / 'data/labels.csv'}", f"--config.data_dir={tmp_path / 'tfds'}"]
        assert heading_study.main([f"--workdir={tmp_path / 'run'}", *data, *arguments]) == 0
        return trained_configs

    return run_command


def test_heading_study_trains_each_encoding_equally_and_scores_it(run_study, tmp_path):
    configs = [config.to_dict() for config in run_study("--config.steps=7").values()]
    variants = {(config["model"].pop("heading"), config.pop("seed")) for config in configs}
    assert variants == {(name, seed) for name in ("raw", "cos_sin", "bins", "axis_front") for seed in (0, 1)}
    assert configs == [configs[0]] * 8 and configs[0]["steps"] == 7
    with (tmp_path / "run/heading/results.csv").open() as file:
        accuracies = {row["variant"]: float(row["direction_accuracy"]) for row in csv.DictReader(file)}
    assert accuracies["raw"] < 0.4 < 0.6 < accuracies["axis_front"]
    assert (tmp_path / "run/heading/error_by_angle.png").is_file()


def test_data_comparison_never_trains_on_validation_images(run_study):
    real, synthetic, mixed = run_study("--compare=data", "--seeds=0", "--drawn=2").values()
    assert mixed.data.split(os.pathsep) == [real.data, synthetic.data]
    validation_ids = {record.image_id for record in load_training_data(real).validation}
    training_ids = {record.image_id for record in load_training_data(mixed).training}
    assert validation_ids and len(training_ids) == 2 and not validation_ids & training_ids


def test_heading_study_rejects_empty_validation_split(run_study):
    with pytest.raises(InputError, match="validation split"):
        run_study("--config.tuning_share=0")
