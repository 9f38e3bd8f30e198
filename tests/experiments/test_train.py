import dataclasses
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from ossd_jax.formats.labels import write_labels
from ossd_jax.inference.weights import flatten_tree, load_weights
from ossd_jax.models.network import init_variables
from ossd_jax.records import ImageEntry, LabelSet
from ossd_jax.scenes import CLASS_NAMES, draw_scene

TINY_SETTINGS = {
    "model.widths": "(8,8)",
    "model.depths": "(0,1)",
    "augment.crop_size": 64,
    "augment.max_labels": 16,
    "optimizer.name": "sgd",
    "optimizer.warmup_steps": 1,
    "batch_size": 4,
    "steps": 12,
    "checkpoint_every": 2,
    "tuning_share": 0.0,
}


def write_dataset(directory, *, gsd=0.2, image_count=6, front_known=True):
    directory.mkdir()
    entries = []
    labels = []
    for seed in range(image_count):
        image, image_labels = draw_scene(seed + 3, size=(256, 256))
        cv2.imwrite(str(directory / f"{seed}.png"), image[..., ::-1])
        entries.append(ImageEntry(f"{seed}.png", directory / f"{seed}.png", gsd))
        labels.append(dataclasses.replace(image_labels, front_known=image_labels.front_known & front_known))
    write_labels(LabelSet(entries, labels, CLASS_NAMES), directory / "labels.csv")
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("train") / "data")


def format_overrides(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def make_arguments(data, workdir, **changes):
    settings = {**TINY_SETTINGS, "data": data, "data_dir": data.parent / "prepared", **changes}
    return ["--config=fast", f"--workdir={workdir}", *format_overrides(settings)]


def start_training(argv, **environment):
    command = [sys.executable, "-m", "experiments.train", *argv]
    return subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def reference_run(data):
    assert start_training(make_arguments(data, data.parent / "run")).wait() == 0
    return data.parent / "run"


def assert_same_weights(actual_path, expected_path, *, tolerance=0.0):
    first, second = (flatten_tree(load_weights(path).variables) for path in (actual_path, expected_path))
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], rtol=tolerance, atol=tolerance, err_msg=key)


def test_train_resumes_after_sigkill_with_identical_weights(ossd, data, reference_run, tmp_path):
    process = start_training(make_arguments(data, tmp_path))
    while process.poll() is None and not any(tmp_path.glob("checkpoints/4*")):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not (tmp_path / "weights.safetensors").exists()
    assert ossd("train", *make_arguments(data, tmp_path)).status == 0
    assert_same_weights(tmp_path, reference_run)
    assert any((tmp_path / "tensorboard").glob("events.*"))


def test_train_on_four_devices_matches_one_and_restores_on_one(ossd, data, reference_run, tmp_path):
    assert start_training(make_arguments(data, tmp_path), JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu").wait() == 0
    assert_same_weights(tmp_path, reference_run, tolerance=1e-3)
    (tmp_path / "weights.safetensors").rename(tmp_path / "four.safetensors")
    assert ossd("train", *make_arguments(data, tmp_path)).status == 0
    assert_same_weights(tmp_path, tmp_path / "four.safetensors")


def test_train_in_two_processes_matches_one_and_restores_on_one(ossd, data, reference_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    processes = [
        start_training([*make_arguments(data, tmp_path), *cluster, f"--process={i}"], JAX_PLATFORMS="cpu")
        for i in range(2)
    ]
    assert [process.wait(timeout=400) for process in processes] == [0, 0]
    assert_same_weights(tmp_path, reference_run, tolerance=1e-3)
    (tmp_path / "weights.safetensors").rename(tmp_path / "two.safetensors")
    assert ossd("train", *make_arguments(data, tmp_path)).status == 0
    assert_same_weights(tmp_path, tmp_path / "two.safetensors")


def test_train_rejects_resuming_with_other_settings_or_labels(ossd, data, reference_run, tmp_path):
    result = ossd("train", *make_arguments(data, reference_run, seed=1))
    assert result.status == 1 and "whose seed is 0, not 1" in result.err
    edited = shutil.copytree(data, tmp_path / "data")
    (edited / "labels.csv").write_text("\n".join((data / "labels.csv").read_text().splitlines()[:-1]))
    result = ossd("train", *make_arguments(edited, reference_run))
    assert result.status == 1 and "whose labels" in result.err
    assert json.loads((reference_run / "config.json").read_text())["seed"] == 0


def test_train_updates_all_but_the_frozen_layers(ossd, data, tmp_path):
    assert ossd("train", *make_arguments(data, tmp_path, frozen="stem, block1_*", mixed_precision=True)).status == 0
    weights = load_weights(tmp_path)
    before = flatten_tree(init_variables(weights.config, 0)["params"])
    after = flatten_tree(weights.variables["params"])
    unchanged_keys = {key for key in before if np.array_equal(before[key], after[key])}
    assert (
        unchanged_keys == {key for key in before if key.startswith(("backbone/stem/", "backbone/block1_0/"))} != set()
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.stepz=3", "no key stepz; did you mean steps?"),
        ("--config.model.nope.x=3", "nope"),
        ("--config.steps=many", "many"),
        ("--config.steps=0", "steps must be at least 1"),
        ("--config.loss.matching=best", "loss.matching must be one of"),
        ("--config.data=nowhere", "nowhere: no such file"),
        ("--config.augment.crop_size=70", "multiple of 8"),
        ("--config.frozen=conv1_*", "matches none of the layers: block1_0, down1"),
        ("--config.model.backbone=closeup", "only for a refiner"),
        ("--config.refiner.steps=-1", "refiner.steps must be at least 0"),
        ("--config.teacher=nobody", "nobody: no such weights file"),
        ("--config=slow", "the bundled configs are"),
        ("--wrokdir=x", "wrokdir"),
    ],
)
def test_train_reports_an_invalid_flag_on_one_line(ossd, data, tmp_path, flag, message):
    result = ossd("train", *make_arguments(data, tmp_path), flag)
    assert result.status == 1 and message in result.err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_two_stage_model_trains_with_a_teacher_resumes_and_finetunes(ossd, tmp_path):
    data = write_dataset(tmp_path / "data", image_count=3, front_known=False)
    refiner = {"steps": 3, "batch_size": 8, "size": 16, "widths": "(8,8)", "depths": "(0,0)"}
    argv = make_arguments(data, tmp_path / "run", teacher="fast", terms="Mine.", steps=2, **{"model.gsd": 0.25})
    argv += [f"--config.refiner.{key}={value}" for key, value in refiner.items()]
    result = ossd("train", *argv)
    assert result.status == 0, result.err
    first = load_weights(tmp_path / "run")
    added_front_count = int(re.search(r"The teacher added (\d+) fronts", result.out)[1])
    assert 0.3 * first.training["vehicles"] < added_front_count <= first.training["vehicles"]
    assert first.refiner.config.input_shape == (8, 16) and "peaks" in first.refiner.variables
    assert "non-commercial" in first.training["terms"] and first.training["terms"].endswith("Mine.")

    shutil.rmtree(tmp_path / "run/refiner/checkpoints/3")
    assert ossd("train", *argv).status == 0
    assert load_weights(tmp_path / "run").refiner.compute_checksum() == first.refiner.compute_checksum()

    # The finetune config takes both architectures and the gsd from init, and trains both stages.
    settings = {key: value for key, value in TINY_SETTINGS.items() if not key.startswith("model.")}
    settings |= {"data": data, "data_dir": tmp_path / "prepared", "init": tmp_path / "run", "steps": 2}
    settings |= {"refiner.steps": 2, "refiner.batch_size": 8, "model.class_names": CLASS_NAMES, "tuning_share": 0.3}
    result = ossd("train", "--config=finetune", f"--workdir={tmp_path}/second", *format_overrides(settings))
    assert result.status == 0, result.err
    assert "Selected the refiner of step 2" in result.out
    second = load_weights(tmp_path / "second")
    assert (second.config, second.refiner.config) == (first.config, first.refiner.config)
    for before, after in [(first, second), (first.refiner, second.refiner)]:
        kernels = [weights.variables["params"]["head0"]["kernel"].ravel() for weights in (before, after)]
        assert not np.array_equal(*kernels) and np.corrcoef(*kernels)[0, 1] > 0.9


def test_run_from_scratch_has_no_licence_terms_of_other_data(reference_run):
    assert load_weights(reference_run).training["terms"] == ""


def test_train_keeps_weights_that_have_no_checkpoint(ossd, data, reference_run, tmp_path):
    workdir = shutil.copytree(reference_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    result = ossd("train", *make_arguments(data, workdir, seed=1))
    assert result.status == 1 and "pass --overwrite" in result.err
    assert_same_weights(workdir, reference_run)


def test_workdir_of_release_0_1_0_resumes(ossd, tmp_path):
    """The archive holds a two-step run with the default optimizer on this dataset, written by release 0.1.0."""
    shutil.unpack_archive(Path(__file__).with_name("stored") / "workdir_0.1.0.tar.gz", tmp_path)
    workdir = tmp_path / "run"
    released = load_weights(workdir)
    (workdir / "weights.safetensors").unlink()
    settings = {"model.widths": "(4,4)", "model.depths": "(0,0)", "augment.crop_size": 32, "augment.max_labels": 4}
    settings |= {"data": tmp_path / "data", "data_dir": tmp_path / "prepared", "batch_size": 2, "tuning_share": 0.0}
    result = ossd("train", "--config=fast", f"--workdir={workdir}", *format_overrides(settings), "--config.steps=1")
    assert result.status == 1 and "already at step 2" in result.err
    result = ossd("train", "--config=fast", f"--workdir={workdir}", *format_overrides(settings), "--config.steps=2")
    assert result.status == 0, result.err
    np.testing.assert_equal(load_weights(workdir).network_variables, released.network_variables)
