import dataclasses
import json

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from ossd_jax import Detector
from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.inference.box_voting import get_neighbour_cells, supports_box_voting, vote_boxes
from ossd_jax.inference.closeups import closeups, own_priors
from ossd_jax.inference.detector import apply_nms
from ossd_jax.inference.engines.openvino_cpu import import_openvino
from ossd_jax.inference.export.models import export_detector, export_network
from ossd_jax.inference.weights import Weights, load_weights, save_weights
from ossd_jax.models.box_coder import decode_outputs
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Network, init_variables
from ossd_jax.models.priors import generate_prior_boxes
from ossd_jax.records import Detections
from ossd_jax.scenes import draw_scene


def run_onnx_model(model, images):
    onnx.checker.check_model(model, full_check=True)
    core = import_openvino().Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert [output.name for output in model.graph.output] == ["boxes", "scores", "classes", "front_scores"]
    outputs = compiled(images)
    return [outputs[name] for name in ("boxes", "scores", "classes", "front_scores")]


def test_exported_model_matches_the_detector(ossd, tmp_path):
    weights = dataclasses.replace(load_weights("fast"), refiner=None)
    save_weights(weights, tmp_path / "weights.safetensors")
    assert ossd("export", f"--output={tmp_path}/m.onnx", "--size=256", f"--weights={tmp_path}").status == 0
    model = onnx.load(tmp_path / "m.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["model"]["class_names"] == ["small_vehicle", "large_vehicle"]

    images = np.stack([draw_scene(seed, size=(256, 256))[0] for seed in (3, 4)])
    detector = Detector(weights, engine="jax")
    detection_count = 0
    for image, *columns in zip(images, *run_onnx_model(model, images), strict=True):
        actual, expected = Detections(*columns), detector(image, weights.config.gsd)
        inside = (np.abs(actual.boxes[:, :2] - 128) <= 128).all(axis=1)
        actual = apply_nms(
            actual[inside & (actual.scores >= metadata["score_threshold"])], metadata["model"]["nms_threshold"]
        )
        for actual_column, expected_column in zip(vars(actual).values(), vars(expected).values(), strict=True):
            np.testing.assert_allclose(actual_column, expected_column, atol=2e-3)
        detection_count += len(actual)
    assert detection_count > 10


PAPER = {"backbone": "vgg16", "widths": (4,) * 5, "depths": (1,) * 5, "gsd": None, "input_size": 300, "head_kernel": 3}
SMALL = {"widths": (4, 4), "depths": (1, 1)}


@pytest.mark.parametrize(
    "options",
    [
        {**PAPER, "priors": "ssd_cells", "scoring": "softmax", "heading": "raw"},
        {**SMALL, "heading": "none"},
        {**SMALL, "heading": "cos_sin"},
        {**SMALL, "heading": "bins"},
    ],
    ids=lambda options: options["heading"],
)
def test_export_supports_other_configurations(options):
    config = ModelConfig(**options)
    size = config.input_size or 64
    variables = jax.device_get(init_variables(config, 0))
    images = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
    raw = np.asarray(jax.jit(Network(config).apply)(variables, images))
    expected = decode_outputs(raw, generate_prior_boxes(config, size, size), config)
    if supports_box_voting(config):
        cells = get_neighbour_cells(np.arange(raw.shape[1]), config, size, size)
        boxes, front_scores = vote_boxes(*(expected[column][:, cells] for column in (0, 1, 3)))
        expected = boxes, expected[1], expected[2], front_scores
    boxes, scores, _, front_scores = run_onnx_model(export_detector(Weights(config, variables), size), images)
    np.testing.assert_allclose(boxes[..., :4], expected[0][..., :4], rtol=1e-3, atol=1e-2)
    assert np.quantile(compute_heading_error(boxes[..., 4], expected[0][..., 4]), 0.99) < 1e-2
    np.testing.assert_allclose([scores, front_scores], [expected[1], expected[3]], atol=1e-3)


def test_seven_bit_kernels_avoid_overflow_and_preserve_scores():
    weights = load_weights("fast")
    images = draw_scene(3, size=(256, 256))[0][None]
    model = export_network(weights, kernel_bits=7)
    kernels = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if len(tensor.dims) == 4]
    largest = max(int(np.abs(kernel).max()) for kernel in kernels if kernel.dtype == np.int8)
    assert 2**14 < 2 * 255 * largest < 2**15

    core = import_openvino().Core()
    priors = generate_prior_boxes(weights.config, 256, 256)
    quantized = core.compile_model(core.read_model(model.SerializeToString()), "CPU")(images)[0]
    exact = np.asarray(jax.jit(Network(weights.config).apply)(weights.network_variables, images))
    scores, expected = (decode_outputs(raw, priors, weights.config)[1] for raw in (quantized, exact))
    assert (expected > 0.5).sum() > 10 and np.abs(scores - expected)[expected > 0.2].mean() < 0.02


def test_batch_norm_folding_preserves_outputs():
    """Training mode with the batch statistics as the running ones is the unfolded network."""
    config = ModelConfig(**SMALL)
    variables = init_variables(config, 0)
    network = Network(config)
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    unfolded, updated = jax.jit(lambda v: network.apply(v, images, train=True, mutable=["batch_stats"]))(variables)
    batch_stats = jax.tree.map(
        lambda new, old: (new - 0.98 * old) / 0.02, updated["batch_stats"], variables["batch_stats"]
    )
    np.testing.assert_allclose(
        jax.jit(network.apply)({**variables, "batch_stats": batch_stats}, images), unfolded, atol=1e-4
    )


def test_default_model_stays_within_its_flop_budget():
    weights = load_weights("fast")
    lowered = jax.jit(Network(weights.config).apply).lower(weights.variables, np.zeros((1, 1024, 1024, 3), np.uint8))
    assert 1e9 < lowered.cost_analysis()["flops"] < 8e9 * 1024**2 / 1e6


@pytest.mark.parametrize("flag", ["--size=100", "--output=model.txt", "--min_score=0.5"])
def test_export_rejects_invalid_flags(ossd, flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = ossd("export", flag)
    assert result.status == 1 and result.err.count("\n") == 1 and not list(tmp_path.iterdir())


def test_exported_refiner_predicts_in_units_of_the_proposal(ossd, tmp_path):
    assert ossd("export", f"--output={tmp_path}/m.onnx", "--size=64", "--weights=accurate").status == 0
    refiner = load_weights("accurate").refiner
    image, labels = draw_scene(3, size=(300, 300), gsd=0.15)
    crops = np.stack(list(closeups(image, np.ones(2), labels.boxes[:3], refiner.config.input_shape)))
    boxes, scores, _, front_scores = (
        column[:, 0] for column in run_onnx_model(onnx.load(tmp_path / "m.refiner.onnx"), crops)
    )
    raw = np.asarray(Network(refiner.config).apply(refiner.network_variables, crops))[:, 0]
    expected = decode_outputs(raw, own_priors(labels.boxes[:3]), refiner.config)
    np.testing.assert_allclose(boxes[:, :4] * np.tile(labels.boxes[:3, 2:4], 2), expected[0][:, :4], atol=1e-2)
    np.testing.assert_allclose(
        [boxes[:, 4], scores, front_scores], [expected[0][:, 4], expected[1], expected[3]], atol=1e-3
    )
    assert (tmp_path / "m.onnx").is_file()


def test_export_keeps_convolutions_on_feature_maps_smaller_than_the_kernel():
    config = ModelConfig(backbone="closeup", gsd=None, input_size=16, **SMALL)
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 16, 3), np.uint8)
    variables = jax.device_get(init_variables(config, 0))
    model = export_network(Weights(config, variables), kernel_bits=None)
    assert "MatMul" not in {node.op_type for node in model.graph.node}
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"images": images})
    apply_network = jax.jit(Network(config).apply)
    assert "dot_general" in apply_network.lower(variables, images).as_text()
    np.testing.assert_allclose(actual, apply_network(variables, images), atol=1e-5)
