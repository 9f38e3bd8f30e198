import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ossd_jax import InputError
from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.second_stage.refiner import Refiner
from ossd_jax.inference.weights import BUNDLED_WEIGHTS_DIRECTORY, Weights, flatten_tree, load_weights, save_weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Network
from ossd_jax.records import Detections


def test_weights_round_trip(tmp_path):
    kernel = np.arange(6, dtype=np.float32).reshape(2, 3).T
    config = ModelConfig(class_names=("Straße", "b"), gsd=0.1)
    save_weights(Weights(config, {"params": {"a": {"k": kernel}}}, 0.3, {"steps": 7}, (1.5, 2.5)), tmp_path / "w.st")
    actual = load_weights(tmp_path / "w.st")
    assert (actual.config, actual.score_threshold, actual.training, actual.typical_widths) == (
        config,
        0.3,
        {"steps": 7},
        (1.5, 2.5),
    )
    np.testing.assert_array_equal(actual.variables["params"]["a"]["k"], kernel)


@pytest.mark.parametrize(("name", "limit"), [("fast", 5e6), ("accurate", 25e6)])
def test_bundled_model_is_small_and_states_its_licence(name, limit):
    assert (BUNDLED_WEIGHTS_DIRECTORY / f"{name}.safetensors").stat().st_size < limit
    assert "non-commercial" in load_weights(name).training["terms"]


def serialize_modified_weights(modify):
    weights = load_weights("fast")
    arrays, header = flatten_tree(weights.variables), weights.build_header()
    modify(arrays, header)
    return safetensors.numpy.save(arrays, {"ossd_jax": json.dumps(header)})


def flip_one_bit():
    data = bytearray((BUNDLED_WEIGHTS_DIRECTORY / "fast.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    return bytes(data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "corrupt"),
        (lambda: pickle.dumps({"a": 1}), "corrupt"),
        (lambda: (BUNDLED_WEIGHTS_DIRECTORY / "fast.safetensors").read_bytes()[:-100], "corrupt"),
        (flip_one_bit, "corrupt"),
        (lambda: safetensors.numpy.save({"a": np.ones(2)}), "not an ossd-jax weights file"),
        (lambda: serialize_modified_weights(lambda arrays, _: arrays.popitem()), "corrupt"),
        (lambda: serialize_modified_weights(lambda _, header: header["model"].update(widths=[8] * 4)), "corrupt"),
        (lambda: serialize_modified_weights(lambda _, header: header.update(format_version=99)), "upgrade ossd-jax"),
    ],
)
def test_load_weights_rejects_invalid_files(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content())
    with pytest.raises(InputError, match=rf"bad\.safetensors: .*{message}"):
        load_weights(tmp_path / "bad.safetensors")


def test_load_weights_lists_bundled_models_for_an_unknown_name():
    with pytest.raises(InputError, match=r"quick: .*fast"):
        load_weights("quick")


def test_version_1_file_reproduces_its_stored_output():
    weights = load_weights(Path(__file__).with_name("stored") / "version1.safetensors")
    image = (np.arange(16 * 16 * 3) * 37 % 256).astype(np.uint8).reshape(1, 16, 16, 3)
    output = Network(weights.config).apply(weights.variables, image)
    np.testing.assert_allclose(output, weights.training["output"], atol=1e-4)
    assert (weights.score_threshold, weights.refiner, weights.build_header()["format_version"]) == (0.4, None, 1)


def test_refiner_is_saved_as_version_2_with_a_checksum(tmp_path):
    first, second = ({"params": {"k": np.full(64, value, np.uint8)}} for value in (1, 7))
    refiner = Weights(ModelConfig(backbone="closeup", gsd=None, input_size=16), second)
    path = tmp_path / "w.st"
    save_weights(Weights(ModelConfig(), first, refiner=refiner), path)
    actual = load_weights(path)
    assert actual.build_header()["format_version"] == 2 and actual.refiner.config == refiner.config
    assert list(flatten_tree(actual.variables)) == ["params/k"] and (actual.refiner.variables["params"]["k"] == 7).all()
    path.write_bytes(path.read_bytes().replace(b"\x07" * 64, b"\x08" * 64))
    with pytest.raises(InputError, match="checksum"):
        load_weights(path)


def refine_two_boxes(weights):
    image = (np.arange(64 * 64 * 3) * 37 % 251).astype(np.uint8).reshape(64, 64, 3)
    boxes = np.array([[30, 28, 24, 10, 0.5], [20, 40, 30, 12, -2]])
    proposals = Detections(boxes, np.array([0.7, 0.3]), np.zeros(2, int), np.array([0.6, 0.9]))
    refined = Refiner(weights.refiner, "jax")(image, np.ones(2), proposals, tta=False)
    return np.column_stack([refined.boxes, refined.scores, refined.classes, refined.front_scores])


def test_version_2_file_reproduces_its_stored_output():
    weights = load_weights(Path(__file__).with_name("stored") / "version2.safetensors")
    np.testing.assert_allclose(refine_two_boxes(weights), weights.training["output"], atol=1e-3)


def test_weights_with_a_cascade_and_front_calibration_round_trip_as_version_3(tmp_path):
    weights = load_weights(Path(__file__).with_name("stored") / "version2.safetensors")
    cascade = CascadeConfig(first_stage_transforms=(), roi_margins=(24.0, 18.0))
    refiner = dataclasses.replace(weights.refiner, cascade=cascade)
    save_weights(dataclasses.replace(weights, refiner=refiner, front_calibration=((0.5, 1.2),)), tmp_path / "w")

    actual = load_weights(tmp_path / "w")

    assert actual.build_header()["format_version"] == 3
    assert (actual.refiner.cascade, actual.front_calibration) == (cascade, ((0.5, 1.2),))
