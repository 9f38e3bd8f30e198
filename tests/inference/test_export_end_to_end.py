import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

from ossd_jax import Detector
from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.geometry.nms import compute_nms_indices
from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.export.builder import GraphBuilder
from ossd_jax.inference.export.nms import add_nms
from ossd_jax.inference.weights import load_weights, save_weights
from ossd_jax.scenes import draw_scene

OUTPUT_NAMES = ["boxes", "scores", "classes", "front_scores"]


def make_weights(stage_count):
    first_stage = dataclasses.replace(load_weights("fast"), refiner=None, front_calibration=((0.5, 1.2), (2, 0.8)))
    if stage_count == 1:
        return first_stage
    cascade = CascadeConfig(proposal_score=0.3, first_stage_transforms=(0, 5), refiner_transforms=(0, 1))
    cascade = dataclasses.replace(cascade, roi_margins=(30, 20), score_weights=(0.4, 0.6), front_weights=(0.5, 0.4))
    refiner = dataclasses.replace(load_weights("accurate").refiner, cascade=cascade)
    return dataclasses.replace(first_stage, refiner=refiner)


@pytest.mark.parametrize("stage_count", [1, 2])
def test_nms_export_returns_the_detections_of_the_detector(stage_count, ossd, tmp_path):
    weights = make_weights(stage_count)
    save_weights(weights, tmp_path / "weights.safetensors")
    flags = [f"--weights={tmp_path}", f"--output={tmp_path}/m.onnx", "--size=256", "--nms", "--min_score=0.35"]
    assert ossd("export", *flags).status == 0
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["m.onnx"]
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [output.name for output in session.get_outputs()] == OUTPUT_NAMES

    image = draw_scene(3, size=(256, 256))[0]
    expected = Detector(weights, "jax")(image, weights.config.gsd, min_score=0.35, normalize=False)
    boxes, scores, classes, front_scores = session.run(None, {"images": image[None]})
    assert len(expected) > 5
    np.testing.assert_allclose(boxes[:, :4], expected.boxes[:, :4], atol=0.02)
    assert compute_heading_error(boxes[:, 4], expected.boxes[:, 4]).max() < 2e-3
    np.testing.assert_allclose([scores, front_scores], [expected.scores, expected.front_scores], atol=2e-3)
    np.testing.assert_array_equal(classes, expected.classes)

    empty_outputs = session.run(None, {"images": np.full((1, 256, 256, 3), 128, np.uint8)})
    assert [output.shape for output in empty_outputs] == [(0, 5), (0,), (0,), (0,)]


@pytest.mark.parametrize("iou_threshold", [0, 0.3])
def test_onnx_nms_matches_host_nms_on_crowded_boxes_with_tied_scores(iou_threshold):
    rng = np.random.default_rng(0)
    boxes = rng.uniform([0, 0, 5, 2, -4], [200, 200, 40, 12, 4], (1500, 5)).astype(np.float32)
    scores = (rng.integers(0, 64, 1500) / 64).astype(np.float32)
    graph = GraphBuilder()
    tensors = [graph.add_node("Identity", array) for array in (boxes, scores)]
    graph.add_output("kept", add_nms(graph, *tensors, min_score=0.25, iou_threshold=iou_threshold), np.int64, [None])
    session = onnxruntime.InferenceSession(graph.build_model([1]).SerializeToString())
    (kept,) = session.run(None, {"images": np.zeros(1, np.uint8)})

    expected = compute_nms_indices(boxes.astype(float), scores, iou_threshold)
    np.testing.assert_array_equal(kept, expected[scores[expected] >= 0.25])
