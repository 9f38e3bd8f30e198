"""Exports models to ONNX."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jaxtyping import Float, Int

from ossd_jax.errors import InputError
from ossd_jax.inference.box_voting import get_neighbour_cells, supports_box_voting, vote_boxes
from ossd_jax.inference.export.errors import UnsupportedOperationError
from ossd_jax.inference.export.graph import convert_to_onnx
from ossd_jax.inference.front_calibration import calibrate_front_scores
from ossd_jax.inference.weights import Weights
from ossd_jax.models.box_coder import decode_outputs
from ossd_jax.models.network import Network
from ossd_jax.models.priors import generate_prior_boxes
from ossd_jax.models.registry import BUNDLED_BACKBONES


@jax.jit
def gather_rows(
    x: Float[jax.Array, "batch priors ..."], rows: Int[jax.Array, "priors k"]
) -> Float[jax.Array, "batch priors k ..."]:
    """Returns `x[:, rows]`. It is jitted so that the trace keeps its name, which selects its conversion rule."""
    return x[:, rows]


def _check_shape_independence(weights: Weights, *shapes: tuple[int, int]) -> None:
    """Raises `UnsupportedOperationError` unless a user's network has one graph for all batch sizes and `shapes`.

    A constant that depends on the traced shape, such as the divisor of a mean, would silently give wrong results.
    """
    if weights.config.backbone in BUNDLED_BACKBONES:
        return
    network = Network(weights.config)

    def apply_network(images: Any) -> dict[str, Any]:
        return {"raw": network.apply(weights.network_variables, images)}

    first = convert_to_onnx(apply_network, *shapes[0], dynamic_size=True)
    second = convert_to_onnx(apply_network, *shapes[-1], batch_size=2, dynamic_size=True)
    if first != second:
        raise UnsupportedOperationError(f"the backbone {weights.config.backbone!r} for inputs of any shape")


def add_metadata(model: onnx.ModelProto, header: dict[str, Any]) -> onnx.ModelProto:
    """Stores each value of `header` as JSON in the metadata of `model`, and returns `model`."""
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in header.items()})
    return model


def check_exportable(weights: Weights, size: int) -> None:
    """Raises `InputError` if `weights` cannot be exported for square tiles of `size`."""
    if "classifier" in weights.variables:
        raise InputError("Tang's two-stage baseline cannot be exported")
    _check_shape_independence(weights, (size, size))


def export_network(weights: Weights, *, kernel_bits: int | None) -> onnx.ModelProto:
    """Exports the network of `weights`, `images` -> `raw`, for any tile size. `kernel_bits` None keeps floats."""
    shape = weights.config.input_shape or (128, 128)
    _check_shape_independence(weights, shape, weights.config.input_shape or (160, 224))
    network = Network(weights.config)
    bits = kernel_bits if "peaks" in weights.variables else None
    variables = weights.network_variables | ({"peaks": weights.variables["peaks"]} if bits else {})
    return convert_to_onnx(
        lambda images: {"raw": network.apply(variables, images)}, *shape, dynamic_size=True, kernel_bits=bits
    )


def _export_with_decoding(
    weights: Weights, shape: tuple[int, int], priors: Float[np.ndarray, "priors 4"]
) -> onnx.ModelProto:
    config = weights.config

    def predict_candidates(images: Any) -> dict[str, Any]:
        outputs = Network(config).apply(weights.network_variables, images)
        boxes, scores, classes, front_scores = decode_outputs(outputs, jnp.asarray(priors), config)
        if supports_box_voting(config):
            cells = get_neighbour_cells(np.arange(scores.shape[1]), config, *shape)
            boxes, front_scores = vote_boxes(*(gather_rows(column, cells) for column in (boxes, scores, front_scores)))
        front_scores = calibrate_front_scores(front_scores, classes, weights.front_calibration)
        return {"boxes": boxes, "scores": scores, "classes": classes, "front_scores": front_scores}

    return add_metadata(convert_to_onnx(predict_candidates, *shape), weights.build_header())


def export_detector(weights: Weights, size: int) -> onnx.ModelProto:
    """Exports the network and decoding of `weights` for square tiles of `size`, with the header as metadata."""
    check_exportable(weights, size)
    return _export_with_decoding(weights, (size, size), generate_prior_boxes(weights.config, size, size))


def export_refiner(refiner: Weights) -> onnx.ModelProto:
    """Exports `refiner` with its decoding. Its boxes are in units of the proposal's length and width."""
    assert refiner.config.input_shape
    return _export_with_decoding(refiner, refiner.config.input_shape, np.array([[0, 0, 1, 1]], np.float32))
