import numpy as np
from scipy.spatial.distance import cdist

from ossd_jax.rotation_study.codebook import Codebook


def test_codebook_selects_highest_cosine_similarity():
    rng = np.random.default_rng(0)
    keys = rng.normal(size=(80, 6)) * rng.uniform(0.1, 10, (80, 1))
    queries = rng.normal(size=(600, 6))
    angles = rng.uniform(-3, 3, 80)
    np.testing.assert_array_equal(
        Codebook(keys, angles).decode(queries), angles[cdist(queries, keys, "cosine").argmin(1)]
    )


def test_codebook_distinguishes_nearly_equal_float32_embeddings():
    keys = np.column_stack([np.ones(5), np.arange(5) * 1e-5]).astype(np.float32)
    np.testing.assert_array_equal(Codebook(keys, np.arange(5.0)).decode(keys), np.arange(5))
