"""Tang's four models from builder to report, with a VGG narrow enough to run in seconds."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from PIL import Image

from ossd_jax import Detector
from ossd_jax.inference.weights import load_weights, save_weights
from ossd_jax.scenes import draw_vehicles

NARROW_VGG_FLAGS = ["--config.model.widths=(4,4,4,4,4)", "--config.model.depths=(1,1,1,1,1)", "--config.imagenet="]
DIRECTION_FLAGS = [
    "--config.directions.steps=2",
    "--config.directions.width=3",
    "--config.directions.images_per_batch=1",
]
CARS = [(60 + 55 * i, 50 + 50 * i, 20, 10, 33 * i - 170) for i in range(11)]


@pytest.fixture(autouse=True)
def _disable_xla_optimizations():
    """Each program here runs twice, so optimising it would take longer than it saves."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module")
def dlr(tmp_path_factory):
    """A training frame of one block and a test frame of two, in DLR's layout."""
    directory = tmp_path_factory.mktemp("dlr")
    for split, number, width in [("Train", 10, 702), ("Test", 110, 1100)]:
        (directory / split).mkdir()
        name = f"2012-04-26-Muenchen-Tunnel_4K0G{number:04}"
        image = draw_vehicles(np.full((624, width, 3), 90, np.uint8), np.array(CARS) * [1, 1, 2, 2, -np.pi / 180])
        Image.fromarray(image).save(directory / split / f"{name}.JPG", quality=95)
        lines = [f"{index} 10 {' '.join(map(str, car))}" for index, car in enumerate(CARS)]
        (directory / split / f"{name}_pkw.samp").write_text("\n".join([f"@IMAGE:{name}.JPG", *lines]))
    return directory


def run_training(ossd, name, dlr, workdir, *flags):
    data_flags = [f"--config.data={dlr}", f"--config.data_dir={dlr}/tfds"]
    short_run_flags = ["--config.steps=2", "--config.batch_size=2", "--config.augment.max_labels=12"]
    return ossd("train", f"--config={name}", f"--workdir={workdir}", *data_flags, *short_run_flags, *flags)


@pytest.mark.parametrize("name", ["oriented_ssd300", "oriented_ssd512", "ssd300", "ssd512"])
def test_paper_config_runs_from_builder_to_report(ossd, dlr, tmp_path, name):
    two_stage = name.startswith("ssd")
    flags = DIRECTION_FLAGS if two_stage else []
    result = run_training(ossd, name, dlr, tmp_path, *NARROW_VGG_FLAGS, *flags)
    assert result.status == 0, result.err
    assert "Training on 4 images" in result.out
    weights = load_weights(tmp_path)
    assert weights.config.input_size == int(name[-3:])
    assert weights.training["block_size"] == [702, 624]
    assert ("classifier" in weights.variables) == two_stage
    # The box biases start at zero, and only a prior that is matched to a label moves them.
    heads = [layer for key, layer in weights.variables["params"].items() if key.startswith("head")]
    assert any(head["bias"].reshape(-1, weights.config.channels)[:, :4].any() for head in heads)

    # Scores start at 0.01, so an untrained model has some just above that.
    weights = dataclasses.replace(weights, score_threshold=0.0125)
    save_weights(weights, tmp_path / "weights.safetensors")
    (image_path,) = dlr.glob("Test/*.JPG")
    expected_count = len(Detector(weights, "jax")(np.asarray(Image.open(image_path))))
    flags = [f"--labels={dlr}", "--dataset=dlr_munich/cars", f"--weights={tmp_path}", "--min_score=0.0125"]
    result = ossd("evaluate", *flags, "--engine=jax", f"--report={tmp_path}/report")
    assert result.status == 0, result.err
    report = json.loads((tmp_path / "report/report.json").read_text())
    assert (report["images"], report["vehicles"]) == (1, 11)
    counts = report["models"][0]["at_threshold"]
    assert counts["hits"] + counts["false_alarms"] == expected_count > 0
    assert "9 of the 10 test images" in (tmp_path / "report/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.directions.steps=5"], "directions.steps requires model.heading=none"),
        (["--config.dataset=dlr"], "no dataset 'dlr'"),
        (["--config.imagenet=vgg.safetensors"], "only the vgg16 backbone at its full depth"),
    ],
)
def test_train_rejects_incompatible_settings(ossd, dlr, tmp_path, flags, message):
    result = run_training(ossd, "oriented_ssd300", dlr, tmp_path, *NARROW_VGG_FLAGS[:2], *flags)
    assert result.status == 1
    assert message in result.err
