import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ossd_jax import Detector
from ossd_jax.inference.candidates import decode_candidates
from ossd_jax.models.layers.convolution import (
    CHANNELS_LAST,
    convolve_float32,
    convolve_mixed_precision,
    resolve_mixed_precision,
)
from ossd_jax.models.network import Network
from ossd_jax.scenes import draw_scene

CASES = [
    (3, 1, "SAME", 1),
    (3, 2, "SAME", 1),
    (3, 2, [(1, 1), (1, 1)], 1),
    (3, 1, [(0, 0), (0, 0)], 1),
    (3, 1, "SAME", 6),
    (1, 2, "SAME", 1),
]


@pytest.fixture(params=["cpu", "gpu"])
def backend(request, monkeypatch):
    """Selects the code path of each backend. Both run on the available device."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    return request.param


@pytest.mark.parametrize(("size", "stride", "padding", "dilation"), CASES)
def test_mixed_precision_values_and_gradients_match_float32(backend, size, stride, padding, dilation):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 10, 7, 5), (size, size, 5, 96)])

    def compute_value_and_gradients(convolution):
        def convolve(x, kernel):
            options = {"rhs_dilation": (dilation,) * 2, "dimension_numbers": CHANNELS_LAST}
            return convolution(x, kernel, (stride,) * 2, padding, **options)

        y, pullback = jax.vjp(jax.jit(convolve), x, kernel)
        return y, *pullback(np.random.default_rng(1).normal(size=y.shape).astype(np.float32))

    for actual, expected in zip(
        compute_value_and_gradients(convolve_mixed_precision),
        compute_value_and_gradients(jax.lax.conv_general_dilated),
        strict=True,
    ):
        assert (actual.dtype, actual.shape) == (jnp.float32, expected.shape)
        assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 6e-3


def test_mixed_precision_defaults_to_accelerators_only(backend):
    assert resolve_mixed_precision() == (backend == "gpu")
    assert (resolve_mixed_precision(True), resolve_mixed_precision(False)) == (True, False)


def test_mixed_precision_preserves_pretrained_detections(backend):
    weights = Detector.load().weights
    image = draw_scene(3, size=(256, 256), gsd=0.2)[0]
    raw_outputs = [
        np.asarray(jax.jit(Network(weights.config, mixed).apply)(weights.network_variables, image[None]))[0]
        for mixed in (False, True)
    ]
    exact, rounded = (decode_candidates(raw, (256, 256), weights.config, 0).detections for raw in raw_outputs)
    is_confident = exact.scores > 0.5
    assert is_confident.sum() > 20
    assert 0 < np.abs(exact.scores - rounded.scores).max() < 0.04
    np.testing.assert_allclose(rounded.boxes[is_confident, :4], exact.boxes[is_confident, :4], atol=0.25, rtol=0.01)


@pytest.mark.parametrize("stride", [1, 2])
def test_float32_convolution_of_a_feature_map_smaller_than_its_kernel_matches_xla(stride):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 2, 4, 5), (3, 3, 5, 6)])
    arguments = (x, kernel, (stride, stride), "SAME")

    expected = jax.lax.conv_general_dilated(*arguments, dimension_numbers=CHANNELS_LAST)

    np.testing.assert_allclose(convolve_float32(*arguments, dimension_numbers=CHANNELS_LAST), expected, atol=1e-5)
