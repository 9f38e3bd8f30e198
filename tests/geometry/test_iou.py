import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ossd_jax import rotated_iou
from ossd_jax.geometry.iou import compute_paired_iou


def make_box(x, y, length, width, degrees):
    return [x, y, length, width, np.radians(degrees)]


LARGE_BOX = [0, 0, 180.6422271729, 136.3633728027, 0.9559648633]
# Bugs reported against other detectors. The expected values are Shapely's, in float64.
EDGE_CASES = [
    (LARGE_BOX, LARGE_BOX, 1),
    (
        make_box(2563.74462890625, 1436.7901611328125, 2174.703369140625, 214.09500122070312, 115.11834716796875),
        make_box(2563.74462890625, 1436.790283203125, 2174.702880859375, 214.09495544433594, 115.11835479736328),
        0.999999,
    ),
    ([46.83, 44.03, 3.9, 1.63, 0], [46.83, 44.03, 1.63, 3.9, 1.45], 0.854834),
    (
        make_box(1010.5, 860.00012207, 12.20655537, 48.82622528, 55.00798035),
        make_box(1022, 870.49993896, 10.81665134, 43.26660919, 56.30992889),
        0,
    ),
    (
        make_box(246805.033, 4002326.94, 26.40587, 6.20026, -62.10156),
        make_box(246805.122, 4002326.59, 27.4821, 8.5361, -56.33761),
        0.695326,
    ),
    (make_box(0, 0, 0, 0, 0), make_box(0, 0, 40, 20, 10), 0),
    (make_box(0, 0, 40, 0, 0), make_box(0, 0, 40, 20, 0), 0),
    (make_box(0, 0, 0, 0, 0), make_box(0, 0, 0, 0, 0), 0),
    (make_box(160, 153, 230, 23, -37), make_box(-1.1174e17, 1.3858e18, 1000, 1000, 1612), 0),
    (make_box(0, 0, 40, 20, 0), make_box(16, 0, 40, 20, 0), 3 / 7),
    (make_box(5, 5, 40, 20, 10), make_box(5, 5, 40, 20, 190), 1),
]


@pytest.mark.parametrize(("a", "b", "expected"), EDGE_CASES)
def test_iou_matches_known_edge_cases(a, b, expected):
    assert rotated_iou([a], [b])[0, 0] == pytest.approx(expected, abs=1e-5)
    assert rotated_iou([b], [a])[0, 0] == pytest.approx(expected, abs=1e-5)
    assert compute_paired_iou(np.array(a, float), np.array(b, float)) == pytest.approx(expected, abs=1e-5)


def sample_boxes(rng, distribution, count=120):
    if distribution == "grid":  # Shared edges and corners, and right angles.
        return np.column_stack([rng.integers([0, 0, 1, 1], 7, (count, 4)), rng.integers(-4, 5, count) * np.pi / 2])
    boxes = rng.uniform([0, 0, 2, 2, -7], [60, 60, 50, 20, 7], (count, 5))
    if distribution == "near_duplicates":
        boxes = boxes[0] + rng.normal(size=(count, 5)) * 10 ** rng.uniform(-7, -1, (count, 1))
    if distribution == "mixed":
        boxes[:, 2:4] = 10 ** rng.uniform(-1, 3, (count, 2))
    if distribution == "map":
        boxes[:, :2] += np.where(rng.random((count, 1)) < 0.5, [5e5, 5.3e6], [-2e7, 9e6])
    return boxes * np.array([1e-6] * 4 + [1]) if distribution == "tiny" else boxes


@pytest.mark.parametrize("distribution", ["uniform", "grid", "near_duplicates", "mixed", "map", "tiny"])
def test_rotated_iou_matches_shapely(distribution, shapely_iou):
    boxes = sample_boxes(np.random.default_rng(1), distribution)
    # A small jitter keeps Shapely itself from failing on edges that coincide up to rounding.
    expected = shapely_iou(boxes, boxes + (1e-9 if distribution == "grid" else 0) * np.array([1, 2, 0, 0, 0]))
    assert (expected > 0.01).sum() > 2 * len(boxes)
    np.testing.assert_allclose(rotated_iou(boxes, boxes), expected, atol=1e-4)


@pytest.mark.parametrize(("extent", "oversized_count"), [(3000, 0), (900, 0), (3000, 3), (150, 0)])
def test_rotated_iou_matches_shapely_at_any_density(extent, oversized_count, shapely_iou):
    rng = np.random.default_rng(3)
    a, b = (rng.uniform([0, 0, 15, 6, -4], [extent, extent, 30, 12, 4], (count, 5)) for count in (260, 1024))
    a[:100, :2] = b[:100, :2] + 3
    b[:oversized_count, 2:4] *= 40
    b[-1, 2], a[-1, 3] = 0, 0
    expected = shapely_iou(a, b)
    for compute_iou in (rotated_iou, jax.jit(rotated_iou)):
        np.testing.assert_allclose(compute_iou(a, b), expected, atol=1e-4)


def test_rotated_iou_reuses_kernels_across_input_sizes(compilations):
    rng = np.random.default_rng(0)
    for row_count, column_count, extent in [
        (1, 40_000, 20),
        (300, 520, 20),
        (700, 3, 20),
        (257, 90, 20),
        (90, 700, 900),
    ]:
        a, b = (rng.uniform([0, 0, 15, 6, -4], [extent, extent, 30, 12, 4], (n, 5)) for n in (row_count, column_count))
        np.testing.assert_allclose(rotated_iou(a, b), compute_paired_iou(a[:, None], b), atol=1e-4)
    assert len(compilations) <= 1


def test_sparse_iou_gradient_matches_paired_iou():
    a = jnp.array([[80 * (i % 23), 80 * (i // 23), 24, 10, i] for i in range(512)], float)
    b = a + jnp.array([3, 2, 1, 0.5, 0.2])
    actual = jax.jit(jax.grad(lambda b: rotated_iou(a, b).sum()))(b)
    np.testing.assert_allclose(actual, jax.jit(jax.grad(lambda b: compute_paired_iou(a, b).sum()))(b), atol=1e-5)


def test_rotated_iou_works_under_jit_and_vmap(shapely_iou):
    batch = sample_boxes(np.random.default_rng(2), "uniform").reshape(3, 40, 5).astype(np.float32)
    actual = jax.jit(jax.vmap(rotated_iou))(batch, batch[::-1])
    np.testing.assert_allclose(actual, [shapely_iou(a, b) for a, b in zip(batch, batch[::-1], strict=True)], atol=1e-4)


def test_iou_gradient_matches_finite_differences_and_is_finite(shapely_iou):
    a, b = np.array([make_box(3, 2, 40, 18, 25)]), np.array([make_box(0, 0, 36, 20, -10)])
    compute_gradients = jax.jit(jax.grad(lambda a, b: rotated_iou(a, b).sum(), argnums=(0, 1)))
    expected = [(shapely_iou(a + step, b) - shapely_iou(a - step, b)).item() / 2e-5 for step in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(compute_gradients(a, b)[0][0], expected, atol=1e-4)
    for first, second, _ in EDGE_CASES:
        assert np.isfinite(compute_gradients(np.array([first], float), np.array([second], float))).all()


def test_rotated_iou_uses_no_matrix_product():
    # A GPU would round its inputs.
    assert "dot_general" not in str(jax.make_jaxpr(rotated_iou)(jnp.ones((2, 5)), jnp.ones((3, 5))))


def test_rotated_iou_accepts_empty_input_and_rejects_wrong_shape():
    assert rotated_iou([], np.ones((3, 5))).shape == (0, 3)
    with pytest.raises(ValueError, match=r"shape \[n, 5\]"):
        rotated_iou(np.ones((3, 4)), np.ones((3, 5)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_box_does_not_affect_other_gradients(value):
    generator = np.random.default_rng(0)
    boxes = generator.uniform([0, 0, 20, 8, 0], [3, 3, 30, 12, 3], (3, 5))
    others = boxes + generator.normal(0, 0.5, boxes.shape)
    compute_gradients = jax.grad(lambda first, second: rotated_iou(first, second).sum(), argnums=(0, 1))
    empty = boxes.copy()
    empty[1] = 0
    expected = compute_gradients(jnp.asarray(empty), jnp.asarray(others))
    assert np.abs(expected[1]).max() > 0
    for column in range(5):
        corrupt = boxes.copy()
        corrupt[1, column] = value
        actual = compute_gradients(jnp.asarray(corrupt), jnp.asarray(others))
        np.testing.assert_allclose(actual, expected, equal_nan=False)
