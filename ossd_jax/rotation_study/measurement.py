"""Evaluation of a study network on the test views."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from jaxtyping import Bool, Float, Int, UInt8

from ossd_jax.files import write_atomically
from ossd_jax.models.network import Variables
from ossd_jax.rotation_study.codebook import Codebook
from ossd_jax.rotation_study.network import RotationNetwork
from ossd_jax.rotation_study.rendered_dataset import RenderedDataset
from ossd_jax.rotation_study.rotations import RotationEncoding, compute_rotation_error
from ossd_jax.rotation_study.runs import RunSpec, StudyConfig, create_rotation_encoding

_DISCONTINUITY_MARGIN_DEGREES = 10
"""A view within this angle of 0 or 360 degrees counts towards `error_at_seam`."""


class Measurement(NamedTuple):
    """Results for each test view. The fields of a head that the run does not train are empty.

    The field names are the keys of the saved .npz file.
    """

    degrees: Float[np.ndarray, " views"]
    """The true rotation about z."""
    labels: Int[np.ndarray, " views"]
    hidden: Float[np.ndarray, "views features"]
    """The activations of the hidden layer."""
    error: Float[np.ndarray, " _views"]
    """The rotation error in degrees."""
    class_loss: Float[np.ndarray, " _views"]
    class_right: Bool[np.ndarray, " _views"]
    """Whether the predicted class is correct."""

    def save(self, path: Path) -> None:
        """Writes the fields to the .npz file `path`."""
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **self._asdict())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads the .npz file `path`."""
        with np.load(path) as arrays:
            return cls(**arrays)

    def compute_metrics(self, *, has_discontinuity: bool) -> dict[str, float]:
        """Returns each metric that has at least one view. `has_discontinuity` adds the errors near and away from 0."""
        metrics = {}
        values_by_metric: dict[str, np.ndarray] = {}
        if len(self.error):
            metrics["median_error"] = float(np.median(self.error))
            values_by_metric["mean_error"] = self.error
            if has_discontinuity:
                is_near_zero = np.minimum(self.degrees, 360 - self.degrees) <= _DISCONTINUITY_MARGIN_DEGREES
                values_by_metric["error_at_seam"] = self.error[is_near_zero]
                values_by_metric["error_elsewhere"] = self.error[~is_near_zero]
        values_by_metric["class_accuracy"] = self.class_right
        values_by_metric["class_loss"] = self.class_loss
        return metrics | {name: float(values.mean()) for name, values in values_by_metric.items() if len(values)}


@functools.partial(jax.jit, static_argnums=0)
def _apply_network(
    network: RotationNetwork, variables: Variables, images: UInt8[jax.Array, "batch height width 3"]
) -> Any:
    return network.apply(variables, images)


def _compute_outputs(
    network: RotationNetwork, variables: Variables, dataset: RenderedDataset, *, batch_size: int
) -> dict[str, Float[np.ndarray, "views _features"]]:
    batch_count = math.ceil(len(dataset) / batch_size)
    # The last batch is padded with the first views, so that only one shape is compiled.
    batch_indices = np.resize(np.arange(len(dataset)), (batch_count, batch_size))
    outputs = [_apply_network(network, variables, dataset.images[indices]) for indices in batch_indices]
    return {name: np.concatenate([output[name] for output in outputs])[: len(dataset)] for name in outputs[0]}


def measure_network(
    network: RotationNetwork,
    variables: Variables,
    *,
    run: RunSpec,
    config: StudyConfig,
    train: RenderedDataset,
    test: RenderedDataset,
) -> Measurement:
    """Evaluates the heads that `run` trains.

    Args:
        network: The network of `run`.
        variables: Its weights.
        run: Selects the heads and the rotation representation.
        config: The study settings.
        train: The reference views of a codebook. It holds all objects, so like the other heads it gets no class label.
        test: The views to evaluate.
    """
    variables = jax.device_put(variables)
    outputs = _compute_outputs(network, variables, test, batch_size=config.batch_size)
    error = np.zeros(0)
    class_loss = np.zeros(0)
    is_class_correct = np.zeros(0, bool)
    if run.learns_rotation:
        decoder: Codebook | RotationEncoding
        if run.representation == "codebook":
            embeddings = _compute_outputs(network, variables, train, batch_size=config.batch_size)["rotation"]
            decoder = Codebook(embeddings, train.rotations)
        else:
            decoder = create_rotation_encoding(run.representation, config)
        error = np.degrees(compute_rotation_error(decoder.decode(outputs["rotation"]), test.rotations))
    if run.learns_class:
        class_loss = np.asarray(optax.softmax_cross_entropy_with_integer_labels(outputs["class"], test.labels))
        is_class_correct = outputs["class"].argmax(axis=1) == test.labels
    return Measurement(test.degrees, test.labels, outputs["hidden"], error, class_loss, is_class_correct)
