"""The jitted train step."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, Float

from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Network, Variables
from ossd_jax.models.priors import generate_prior_boxes
from ossd_jax.training.losses import LossConfig, compute_assigned_losses, compute_detection_losses
from ossd_jax.training.matching import Assignments, Targets

type Batch = dict[str, Any]
"""`image`, and what the loss needs; for the detector, the fields of `Targets`."""
type Losses = dict[str, Array]


class TrainState(NamedTuple):
    """What a checkpoint holds. The field names are its keys."""

    variables: Variables
    optimizer: optax.OptState


type TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Losses]]


def create_train_state(variables: Variables, optimizer: optax.GradientTransformation) -> TrainState:
    """Returns the state in which `optimizer` starts to train `variables`."""
    return TrainState(variables, jax.jit(optimizer.init)(variables["params"]))


def _map_layers(function: Callable[[Array], Array], params: Any, layer_names: Collection[str]) -> Any:
    """Applies `function` to the `params` of the layers in `layer_names`."""
    return traverse_util.path_aware_map(lambda path, x: function(x) if set(path) & set(layer_names) else x, params)


def create_train_step(
    network: nn.Module,
    compute_losses: Callable[[Any, Batch], Losses],
    optimizer: optax.GradientTransformation,
    *,
    frozen_layers: Collection[str] = (),
) -> TrainStep:
    """Returns a jitted function that applies one update to a state, whose buffers it donates.

    Args:
        network: Takes `batch["image"]`.
        compute_losses: Takes the network's outputs and the batch, and returns the terms whose sum is minimized.
        optimizer: Computes the updates.
        frozen_layers: The layers that keep their parameters, and for which no gradient is computed.
    """

    def compute_total_loss(params: Any, variables: Variables, batch: Batch) -> tuple[Array, tuple[Losses, Variables]]:
        params = _map_layers(jax.lax.stop_gradient, params, frozen_layers)
        outputs, updated_collections = network.apply(
            {**variables, "params": params}, batch["image"], train=True, mutable=["batch_stats"]
        )
        terms = compute_losses(outputs, batch)
        total = jnp.sum(jnp.stack(list(terms.values())))
        return total, ({"loss": total, **terms}, dict(updated_collections))

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Losses]:
        params = state.variables["params"]
        compute_gradients = jax.grad(compute_total_loss, has_aux=True)
        gradients, (losses, updated_collections) = compute_gradients(params, state.variables, batch)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
        updates = _map_layers(jnp.zeros_like, updates, frozen_layers)  # Weight decay would still change them.
        variables = {**state.variables, **updated_collections, "params": optax.apply_updates(params, updates)}
        return TrainState(variables, optimizer_state), {**losses, "gradient_norm": optax.tree.norm(gradients)}

    return jax.jit(train_step, donate_argnums=0)


def create_detector_step(
    model: ModelConfig,
    loss: LossConfig,
    optimizer: optax.GradientTransformation,
    *,
    frozen_layers: Collection[str] = (),
    mixed_precision: bool = False,
) -> TrainStep:
    """Returns the train step of a first stage, for batches of `sample_training_crop`.

    Args:
        model: The network.
        loss: Selects and weights the loss terms.
        optimizer: Computes the updates.
        frozen_layers: The layers that keep their parameters.
        mixed_precision: Whether the convolutions run in bfloat16.
    """

    def compute_losses(raw: Float[Array, "batch priors channels"], batch: Batch) -> Losses:
        priors = jnp.asarray(generate_prior_boxes(model, *batch["image"].shape[1:3]))
        targets = Targets(**{name: column for name, column in batch.items() if name != "image"})
        return compute_detection_losses(raw, priors, targets, model, loss)

    return create_train_step(Network(model, mixed_precision), compute_losses, optimizer, frozen_layers=frozen_layers)


def create_refiner_step(
    model: ModelConfig, optimizer: optax.GradientTransformation, *, mixed_precision: bool = False
) -> TrainStep:
    """Returns the train step of the refiner `model`, for batches of `create_roi_batch`, with one prior per crop.

    `optimizer` and `mixed_precision` are as in `create_detector_step`.
    """
    loss = LossConfig(confidence="hit", confidence_weight=2, smooth_below=0.1, box_weight=0.25, front_weight=2)

    def compute_losses(raw: Float[Array, "batch 1 channels"], batch: Batch) -> Losses:
        is_positive = batch["positive"]
        ground_truth = Targets(
            boxes=batch["boxes"],
            classes=batch["classes"],
            front_known=batch["front_known"],
            ignore=~is_positive,
            valid=is_positive,
            class_known=batch["class_known"],
        )
        assignments = Assignments(jnp.arange(len(raw)), is_positive, is_negative=~is_positive)
        return compute_assigned_losses(raw[:, 0], batch["priors"], ground_truth, assignments, model, loss)

    return create_train_step(Network(model, mixed_precision), compute_losses, optimizer)
