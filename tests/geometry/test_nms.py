import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ossd_jax import rotated_nms
from ossd_jax.geometry.iou import prepare_boxes
from ossd_jax.geometry.jax_backend import JaxBackend
from ossd_jax.geometry.nms import compute_nms_mask, compute_nms_mask_numpy

BOX_COUNT = 700


def run_jitted_nms(boxes, scores, threshold):
    return jax.jit(rotated_nms)(boxes, scores, threshold)


def run_reference_nms(iou, scores, threshold, valid=None):
    kept = np.zeros(len(scores), bool)
    for index in np.argsort(-scores, kind="stable"):
        kept[index] = (valid is None or valid[index]) and not (iou[index, kept] > threshold).any()
    return kept


def sample_detections(distribution, count=BOX_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    extent = {"sparse": 60, "dense": 0.3}.get(distribution, 8) * np.sqrt(count)
    boxes = rng.uniform([0, 0, 15, 6, -4], [extent, extent, 30, 12, 4], (count, 5))
    scores = rng.random(count)
    if distribution == "clusters":
        boxes = boxes[rng.integers(count // 10, size=count)] + rng.normal(0, [2, 2, 1, 0.5, 0.1], (count, 5))
    if distribution == "mixed":
        boxes[:, 2:4] *= 10 ** rng.uniform(-1, 1, (count, 1))
    if distribution == "oversized":
        boxes[:6, 2:4] *= 30
    if distribution == "distant_clusters":
        boxes[:, :2] += np.where(rng.random((count, 1)) < 0.5, [5e5, 5.3e6], [-2e7, 9e6])
    if distribution == "narrow_strip":
        boxes[:, :2] = boxes[:, :2] * [0.02, 30]
    if distribution == "ties":
        scores = np.round(scores, 1)
    if distribution == "zero_area":
        boxes[::3, 2] = 0
    return boxes, scores


@pytest.mark.parametrize(
    "distribution",
    [
        "uniform",
        "sparse",
        "dense",
        "clusters",
        "mixed",
        "oversized",
        "distant_clusters",
        "narrow_strip",
        "ties",
        "zero_area",
    ],
)
def test_nms_matches_greedy_reference(distribution, shapely_iou):
    boxes, scores = sample_detections(distribution, 250 if distribution == "dense" else BOX_COUNT)
    iou = shapely_iou(boxes, boxes)
    for threshold in (0.0, 0.15, 0.3, 0.45, 0.6):
        for nms in (rotated_nms, compute_nms_mask_numpy):
            np.testing.assert_array_equal(nms(boxes, scores, threshold), run_reference_nms(iou, scores, threshold))


@pytest.mark.parametrize("nms", [rotated_nms, run_jitted_nms, compute_nms_mask_numpy])
def test_nms_matches_known_edge_cases(nms):
    row = np.array([[x, 0, 40, 20, 0] for x in (0, 16, 32)], float)
    assert nms(row, np.array([0.9, 0.8, 0.7]), 0.3).tolist() == [True, False, True]
    assert nms(row[[0, 0, 0]], np.full(3, 0.5), 0.3).tolist() == [True, False, False]
    diagonal = np.array([[0, 0, 40, 16, np.pi / 4], [-12.728, 12.728, 40, 16, np.pi / 4], [-1e17, 1e18, 9, 9, 28]])
    assert nms(diagonal, np.array([0.9, 0.8, 1.0]), 0.0).all()


@pytest.mark.parametrize("nms", [rotated_nms, compute_nms_mask_numpy])
def test_nms_keeps_every_second_box_of_chain(nms):
    boxes = np.array([[16 * i, 0, 40, 20, 0] for i in range(BOX_COUNT)], float)
    np.testing.assert_array_equal(nms(boxes, -np.arange(BOX_COUNT), 0.3), np.arange(BOX_COUNT) % 2 == 0)


@pytest.mark.parametrize("nms", [rotated_nms, compute_nms_mask_numpy])
def test_nms_handles_more_candidates_than_block_size(nms):
    boxes = np.tile([5.0, 5, 40, 20, 0], (20_000, 1))
    boxes[1::2, 4] = np.pi / 2  # Perpendicular boxes have an IoU of 1/3.
    assert np.flatnonzero(nms(boxes, np.ones(len(boxes)), 0.5)).tolist() == [0, 1]


def test_rotated_nms_applies_valid_mask_under_jit_and_vmap(shapely_iou):
    boxes, scores = (
        np.stack(part).astype(np.float32)
        for part in zip(sample_detections("uniform", 90), sample_detections("dense", 90), strict=True)
    )
    valid = np.random.default_rng(0).random(scores.shape) < 0.7
    expected = [run_reference_nms(shapely_iou(b, b), s, 0.2, v) for b, s, v in zip(boxes, scores, valid, strict=True)]
    boxes[~valid] = np.nan
    actual = jax.jit(jax.vmap(lambda b, s, v: rotated_nms(b, s, 0.2, v)))(boxes, scores, valid)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(rotated_nms(boxes[0], scores[0], 0.2, valid[0]), expected[0])


@pytest.mark.parametrize("nms", [rotated_nms, jax.jit(rotated_nms)], ids=["eager", "jitted"])
def test_rotated_nms_suppresses_only_within_classes(nms, shapely_iou):
    boxes, scores = sample_detections("clusters")
    classes = np.random.default_rng(0).integers(-1, 2, BOX_COUNT)
    iou = shapely_iou(boxes, boxes)
    expected = run_reference_nms(iou * (classes[:, None] == classes), scores, 0.3)
    assert expected.sum() > 2 * run_reference_nms(iou, scores, 0.3).sum()
    np.testing.assert_array_equal(nms(boxes, scores, 0.3, classes=classes), expected)
    with pytest.raises(ValueError, match="classes must be integers"):
        nms(boxes, scores, 0.3, classes=scores)


@pytest.mark.parametrize("threshold", [0.05, 0.2, 0.35, 0.5, 0.8])
def test_nms_finds_small_box_at_far_end_of_long_box(threshold):
    # The centres are as far apart as an IoU just above the threshold allows.
    short_length = 100 * threshold * 1.01
    starts = 1000.0 * np.arange(200) + np.random.default_rng(0).uniform(0, 200, 200)
    long_boxes = np.array([[start + 50, 0, 100, 10, 0] for start in starts])
    short_boxes = np.array([[start + short_length / 2, 0, short_length, 10, 0] for start in starts])
    keep = compute_nms_mask_numpy(np.concatenate([short_boxes, long_boxes]), -np.arange(400), threshold)
    np.testing.assert_array_equal(keep, np.arange(400) < 200)


def test_nms_with_accelerator_rounds_matches_host():
    boxes, scores = (part.astype(np.float32) for part in sample_detections("clusters", 3000))
    scores = np.sort(scores)[::-1]
    options = {"valid": jnp.ones(3000, bool), "iou_threshold": 0.3, "backend": JaxBackend.from_platform("gpu")}
    keep = jax.jit(lambda boxes: compute_nms_mask(prepare_boxes(boxes), **options))(boxes)
    np.testing.assert_array_equal(keep, compute_nms_mask_numpy(boxes, scores, 0.3))


def test_rotated_nms_reuses_kernels_across_input_sizes(compilations):
    for count in range(1, 4000, 201):
        boxes, scores = sample_detections("uniform", count)
        np.testing.assert_array_equal(rotated_nms(boxes, scores, 0.3), compute_nms_mask_numpy(boxes, scores, 0.3))
    assert len(compilations) <= 1


def test_rotated_nms_accepts_constants_under_jit():
    boxes, scores = sample_detections("uniform")
    actual = jax.jit(lambda: rotated_nms(boxes, scores, 0.3))()
    np.testing.assert_array_equal(actual, compute_nms_mask_numpy(boxes, scores, 0.3))


def test_rotated_nms_handles_100000_boxes_in_bounded_memory():
    cars = np.array([[30 * (i % 250), 14 * (i // 250), 24, 10, 0] for i in range(50_000)], np.float32)
    boxes = jnp.concatenate([cars + 1, cars])
    scores = jnp.repeat(jnp.array([0.5, 0.9]), len(cars))
    boxes = boxes.at[:, 4].set(0)
    compiled = jax.jit(rotated_nms).lower(boxes, scores, 0.3).compile()
    np.testing.assert_array_equal(compiled(boxes, scores, 0.3), scores > 0.7)
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 2**20


def test_rotated_nms_handles_trivial_input_and_rejects_wrong_shape():
    assert rotated_nms(np.zeros((0, 5)), np.zeros(0), 0.5).shape == (0,)
    assert rotated_nms(jnp.ones((1, 5)), jnp.ones(1), 0.5).tolist() == [True]
    with pytest.raises(ValueError, match=r"scores must have shape \[3\], got \[2\]"):
        rotated_nms(np.ones((3, 5)), np.ones(2), 0.5)


@pytest.mark.parametrize("iou_threshold", [np.nan, 30, -0.1, [0.1, 0.2]])
def test_rotated_nms_rejects_invalid_threshold(iou_threshold):
    with pytest.raises(ValueError, match="iou_threshold must be one number from 0 to 1"):
        rotated_nms(np.ones((2, 5)), np.ones(2), iou_threshold)
