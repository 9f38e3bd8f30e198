import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from ossd_jax import Detector, InputError
from ossd_jax.errors import UndecidedGsdWarning
from ossd_jax.evaluation.metrics import score
from ossd_jax.geometry.boxes import compute_heading_error
from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.inference.gsd_estimation import estimate_gsd
from ossd_jax.records import Labels
from ossd_jax.scenes import draw_scene, draw_vehicles


@pytest.fixture(scope="module")
def detector():
    return Detector.load()


@pytest.fixture(scope="module")
def scene():
    return draw_scene(3, size=(700, 500))


def draw_on_asphalt(height, width, boxes, classes=0):
    return draw_vehicles(np.full((height, width, 3), 105, np.uint8), boxes, classes, seed=1)


@pytest.mark.parametrize("gsd", [0.05, 0.13, 0.2, 0.3])
def test_detector_finds_synthetic_vehicles_at_any_gsd(detector, gsd):
    image, labels = draw_scene(3, size=(int(130 / gsd), int(90 / gsd)), gsd=gsd)
    scores = score([labels], [detector(image, gsd=gsd, min_score=0.05)])
    assert scores["vehicles"] > 20 and scores["ap"] > 0.7 and scores["axis_error_median"] < 5


def test_engines_agree(detector, scene):
    jax_detections = Detector.load(engine="jax")(scene[0], 0.2, min_score=0.6)
    default_detections = detector(scene[0], 0.2, min_score=0.4)
    iou = compute_paired_iou(jax_detections.boxes[:, None], default_detections.boxes)
    assert len(jax_detections) > 20 and (iou.max(axis=1) > 0.8).mean() > 0.97
    assert np.abs(jax_detections.scores - default_detections.scores[iou.argmax(axis=1)]).mean() < 0.02


def test_tiled_detection_is_complete_across_tile_boundaries(monkeypatch):
    # Each row moves a car and a bus further over the tile boundary at x = 208.
    boxes = np.array(
        [[160 + 6 * i, 30 + 60 * i + 28 * bus, 22 + 36 * bus, 9.5 + 3 * bus, 0] for i in range(17) for bus in (0, 1)]
    )
    image = draw_on_asphalt(1056, 416, boxes, np.arange(len(boxes)) % 2)
    detector = Detector.load()
    untiled = detector(image, 0.2, min_score=0.3)
    monkeypatch.setattr(detector.engine, "choose_tile_shape", lambda *_: (1056, 256))
    detections = detector(image, 0.2, min_score=0.3)
    assert len(detections) == len(untiled) == len(boxes)
    assert compute_paired_iou(boxes[:, None], detections.boxes).max(axis=1).min() > 0.55
    assert compute_paired_iou(untiled.boxes[:, None], detections.boxes).max(axis=1).min() > 0.85


def test_detector_keeps_thousands_of_detections(detector):
    bays = np.array([[24 + 15 * (i % 15), 24 + 40 * (i // 15), 22, 9.5, np.pi / 2] for i in range(90)])
    block = draw_on_asphalt(256, 256, bays)
    block_count = len(detector(block, 0.2))
    total_count = len(detector(np.tile(block, (5, 10, 1)), 0.2))
    assert block_count > 80 and total_count >= 0.98 * 50 * block_count


def test_jax_engine_reuses_compiled_shapes():
    detector = Detector.load(engine="jax")
    events = []
    rng = np.random.default_rng(0)
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    for height, width in rng.integers(1, 500, (15, 2)):
        detector(np.zeros((height, width, 3), np.uint8), 0.2)
    jax.monitoring.clear_event_listeners()
    assert 1 <= events.count("/jax/core/compile/jaxpr_to_mlir_module_duration") <= 2


def test_tta_is_equivariant_to_transposition(detector):
    image, labels = draw_scene(3, size=(384, 256))
    detections, transposed = (detector(input_image, 0.2, tta=True) for input_image in (image, image.swapaxes(0, 1)))
    assert score([labels], [detections])["ap"] > 0.7
    np.testing.assert_allclose(detections.boxes[:, :4], transposed.boxes[:, [1, 0, 2, 3]], atol=1e-3)
    assert compute_heading_error(detections.boxes[:, 4], np.pi / 2 - transposed.boxes[:, 4]).max() < 1e-3


def test_detector_supports_non_square_pixels(detector, scene):
    image, _ = scene
    wide_image = np.repeat(image, 2, axis=1)
    first_stage = Detector(dataclasses.replace(detector.weights, refiner=None))
    wide, square = first_stage(wide_image, (0.1, 0.2)), first_stage(image, 0.2)
    np.testing.assert_allclose(wide.boxes[:, :2], square.boxes[:, :2] * [2, 1])

    # The refiner samples each image at its own resolution, so its boxes agree only closely.
    refined_wide, refined_square = detector(wide_image, (0.1, 0.2)), detector(image, 0.2)
    offsets = refined_wide.boxes[:, None, :2] / [2, 1] - refined_square.boxes[:, :2]
    assert np.quantile(np.linalg.norm(offsets, axis=-1).min(axis=0), 0.95) < 0.5


@pytest.mark.parametrize("gsd", [0.04, 0.1, 0.3])
def test_estimate_gsd_recovers_the_scene_gsd(detector, gsd):
    image, _ = draw_scene(3, size=(int(70 / gsd), int(70 / gsd)), gsd=gsd)
    assert estimate_gsd(detector, image) == pytest.approx(gsd, rel=0.2)


def test_detector_returns_nothing_for_a_uniform_image(detector):
    uniform = np.full((300, 300, 3), 90, np.uint8)
    assert estimate_gsd(detector, uniform) is None
    with pytest.warns(UndecidedGsdWarning, match="pass gsd"):
        assert detector(uniform).boxes.shape == (0, 5)
    assert detector(uniform[:1, :1], 0.05).boxes.shape == (0, 5)
    assert len(detector(uniform[:0], 0.2)) == len(Labels.empty())


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((9, 9, 3), complex), {"gsd": 0.2}, "integer or floating-point RGB"),
        (np.zeros((9, 9, 3), np.uint8), {"gsd": 2.7e-6}, "is it in degrees"),
        (np.zeros((9, 9, 3), np.uint8), {"gsd": (0.2, 0.2, 0.2)}, "a number or a pair"),
        (np.zeros((9, 9, 3), np.uint8), {"gsd": "fine"}, "a number or a pair"),
        (np.zeros((9, 9), np.uint8), {"gsd": 0.2}, "RGB array of shape"),
        (np.zeros((9, 9, 3), np.uint8), {"gsd": 0.5}, "limit is 0.45 m"),
        (np.zeros((9, 9, 3), np.uint8), {"gsd": float("nan")}, "metres per pixel"),
        (np.zeros((9, 9, 3), np.uint8), {"gsd": 0.2, "min_score": 50}, "from 0 to 1"),
    ],
)
def test_detector_rejects_invalid_arguments(detector, image, options, message):
    with pytest.raises(InputError, match=message):
        detector(image, **options)


def test_warm_start_imports_neither_jax_nor_telemetry(detector):
    if detector.engine.name != "openvino":
        pytest.skip("OpenVINO is not the default engine here")
    program = (
        "import sys, numpy, ossd_jax; ossd_jax.Detector.load()(numpy.zeros((64, 64, 3), 'uint8'), 0.2);"
        "print([name for name in sys.modules if name in ('jax', 'flax') or 'telemetry' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_multiple_devices_match_one_device_and_cache_compilation(tmp_path):
    image = draw_scene(3, size=(400, 240))[0]
    np.save(tmp_path / "image.npy", image)
    program = (
        "import jax, numpy, ossd_jax; assert jax.local_device_count() == 3;"
        "numpy.save('boxes.npy', ossd_jax.Detector.load(engine='jax')(numpy.load('image.npy'), 0.2).boxes)"
    )
    settings = {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu", "OSSD_CACHE": str(tmp_path / "cache")}
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=environment | settings)
    expected = Detector.load(engine="jax")(image, 0.2)
    assert len(expected) > 5
    np.testing.assert_allclose(np.load(tmp_path / "boxes.npy"), expected.boxes, atol=1e-2)
    assert any((tmp_path / "cache" / "jax").iterdir())
