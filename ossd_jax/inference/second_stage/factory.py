"""Selects and creates a model's second stage."""

from ossd_jax.inference.second_stage.base import SecondStage
from ossd_jax.inference.second_stage.refiner import Refiner
from ossd_jax.inference.weights import Weights


def create_second_stage(weights: Weights, engine: str) -> SecondStage | None:
    """Returns the second stage stored in `weights`, or None. A refiner runs on the engine named `engine`."""
    if weights.config.gsd is not None:
        return Refiner(weights.refiner, engine) if weights.refiner else None
    if "classifier" not in weights.variables:
        return None
    from ossd_jax.inference.second_stage.direction_classifier import DirectionStage  # Imports JAX.

    return DirectionStage(weights)
