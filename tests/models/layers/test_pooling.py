import jax
import numpy as np
import pytest

from ossd_jax.models.layers.pooling import max_pool


@pytest.mark.parametrize(("window", "stride", "padding"), [(2, 2, None), (3, 1, None), (3, 2, None), (3, 2, 1)])
def test_training_max_pool_matches_xla_values_and_gradient(window, stride, padding):
    x = np.random.default_rng(0).normal(size=(2, 9, 12, 3)).astype(np.float32)

    def compute_value_and_gradient(train):
        y, pullback = jax.vjp(lambda x: max_pool(x, window=window, stride=stride, padding=padding, train=train), x)
        return y, *pullback(np.random.default_rng(1).normal(size=y.shape).astype(np.float32))

    for actual, expected in zip(
        *map(jax.jit(compute_value_and_gradient, static_argnums=0), (True, False)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_max_pool_gradient_is_not_duplicated_for_ties():
    gradient = jax.grad(lambda x: max_pool(x, window=3, stride=2, train=True).sum())(np.ones((1, 8, 8, 1), np.float32))
    assert gradient.sum() == 16
