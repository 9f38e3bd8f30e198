"""Rotation estimation by nearest-neighbour lookup of an embedding (Sundermeyer et al., as cited by Konen)."""

import numpy as np
from jaxtyping import Float

from ossd_jax.rotation_study.rotations import normalize_vectors

_MAX_QUERY_BATCH_SIZE = 256


class Codebook:
    """The `embeddings` of reference views, and their `rotations` in any representation."""

    def __init__(self, embeddings: Float[np.ndarray, "n size"], rotations: Float[np.ndarray, "n ..."]) -> None:
        # float64, because the cosine similarities of neighbouring views differ by less than float32 resolves.
        self._keys = normalize_vectors(embeddings.astype(float))
        self._rotations = rotations

    def decode(self, embeddings: Float[np.ndarray, "m size"]) -> Float[np.ndarray, "m ..."]:
        """Returns the rotation of the reference view with the highest cosine similarity to each of `embeddings`."""
        batches = np.array_split(embeddings, len(embeddings) // _MAX_QUERY_BATCH_SIZE + 1)
        nearest_indices = np.concatenate([(batch @ self._keys.T).argmax(axis=1) for batch in batches])
        return self._rotations[nearest_indices]
