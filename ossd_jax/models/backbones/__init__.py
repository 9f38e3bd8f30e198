"""Backbone networks, which map images to feature maps."""

from jax import Array
from jaxtyping import Float

type FeatureMap = Float[Array, "batch _rows _columns _features"]
