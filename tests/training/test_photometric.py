import numpy as np

from ossd_jax.training.photometric import add_shadow


def test_add_shadow_darkens_or_brightens_only_a_region():
    rng = np.random.default_rng(0)
    greens = np.array([add_shadow(np.full((48, 64, 3), 120, np.uint8), rng)[..., 1] for _ in range(30)])
    assert (greens.min(axis=(1, 2)) < 75).sum() > 10 and (greens.max(axis=(1, 2)) > 150).any()
    assert 0.3 < (greens == 120).mean() < 0.7
