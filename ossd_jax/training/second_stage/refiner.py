"""Initializes and trains the refiner of a two-stage model, on RoI crops of the first stage's proposals."""

import dataclasses
import functools
from pathlib import Path

import jax
from ml_collections import ConfigDict

from ossd_jax.errors import InputError
from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.inference.weights import Weights, load_weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.layers.convolution import resolve_mixed_precision
from ossd_jax.models.network import init_variables
from ossd_jax.training.calibration import calibrate_activation_ranges
from ossd_jax.training.loop import LoopConfig, choose_loader_thread_count
from ossd_jax.training.optimizers import OptimizerConfig, create_optimizer
from ossd_jax.training.second_stage import CROPS_PER_IMAGE
from ossd_jax.training.second_stage.pruning import prune_refiner
from ossd_jax.training.second_stage.roi_loader import RoiLoader
from ossd_jax.training.stage import Stage, StageValidation, train_stage
from ossd_jax.training.step import create_refiner_step
from ossd_jax.training.training_data import TrainingData
from ossd_jax.training.transfer import transfer_variables

_CALIBRATION_BATCH_COUNT = 8


def _validate_refiner_config(settings: ConfigDict, model: ModelConfig) -> None:
    if settings.steps < 0:
        raise InputError(f"refiner.steps must be at least 0, got {settings.steps}")
    multiple = CROPS_PER_IMAGE * jax.process_count()
    if settings.batch_size < 1 or settings.batch_size % multiple:
        raise InputError(f"refiner.batch_size must be a positive multiple of {multiple}, got {settings.batch_size}")
    if model.gsd is None or model.heading == "none":
        raise InputError("refiner.steps requires a model.gsd and a model.heading other than none, as in accurate")


def init_refiner(config: ConfigDict, model: ModelConfig) -> Weights | None:
    """Returns the initial refiner of the training `config` for the first stage `model`, or None if it has none.

    Call it before the first stage is trained, so that an invalid setting fails early.
    """
    settings = config.refiner
    if not settings.steps:
        return None
    _validate_refiner_config(settings, model)
    source_name = settings.init or config.init
    source = load_weights(source_name).refiner if source_name else None
    if settings.init and not source:
        raise InputError(f"refiner.init must name weights that have a refiner, got {settings.init}")
    architecture = {
        "class_names": model.class_names,
        "widths": settings.widths,
        "depths": settings.depths,
        "input_size": settings.size,
    }
    overrides = {name: value for name, value in config.cascade.items() if value is not None}
    cascade = dataclasses.replace(source.cascade if source else CascadeConfig(), **overrides)
    if not source:
        refiner = ModelConfig(backbone="closeup", prior_scaling=(0.25, 0.25), gsd=None, **architecture)
        return Weights(refiner, init_variables(refiner, config.seed), cascade=cascade)
    refiner = dataclasses.replace(source.config, **architecture)
    if refiner != dataclasses.replace(source.config, class_names=model.class_names):
        return Weights(refiner, prune_refiner(source, refiner, seed=config.seed), cascade=cascade)
    return Weights(refiner, transfer_variables(source, refiner), training={"steps": 0}, cascade=cascade)


def train_refiner(
    config: ConfigDict, data: TrainingData, workdir: Path, *, initial_refiner: Weights, first_stage: Weights
) -> tuple[Weights, Weights | None]:
    """Trains or resumes a refiner.

    Args:
        config: The training config. A `refiner.init` of the same gsd generates the proposals, so the two stages
            can be trained independently.
        data: The training and validation images.
        workdir: The directory for the refiner's checkpoints and logs.
        initial_refiner: From `init_refiner`.
        first_stage: The detector that generates the proposals, and that the refiner is validated with.

    Returns:
        The best validated refiner, and `initial_refiner` if it is pretrained. Both have their activation ranges.
    """
    settings = config.refiner
    proposer = load_weights(settings.init) if settings.init else first_stage
    if proposer.config.gsd != first_stage.config.gsd:
        proposer = first_stage
    loader = RoiLoader(data.training, config, proposer=proposer, refiner=initial_refiner)
    loop = dataclasses.replace(LoopConfig.from_config(config), steps=settings.steps, batch_size=settings.batch_size)
    optimizer = create_optimizer(OptimizerConfig(learning_rate=settings.learning_rate, decay_share=0.8), loop.steps)
    mixed_precision = resolve_mixed_precision(config.mixed_precision)
    stage = Stage(
        initial_variables=initial_refiner.variables,
        optimizer=optimizer,
        train_step=create_refiner_step(initial_refiner.config, optimizer, mixed_precision=mixed_precision),
        iterate_batches=functools.partial(
            loader.iterate_batches, stop_step=loop.steps, thread_count=choose_loader_thread_count()
        ),
        loop=loop,
        workdir=workdir,
    )
    validation = StageValidation(
        stage_name="refiner",
        records=data.validation,
        initial_weights=initial_refiner,
        is_pretrained=bool(initial_refiner.training),
        init_fraction=config.init_fraction,
        build_detector=lambda refiner: dataclasses.replace(first_stage, refiner=refiner),
    )
    variables, selected_step = train_stage(stage, validation=validation)

    image_batches = [batch["image"] for batch in loader.iterate_batches(0, stop_step=_CALIBRATION_BATCH_COUNT)]
    trained = dataclasses.replace(initial_refiner, variables=variables, training={"steps": selected_step})
    trained = calibrate_activation_ranges(trained, image_batches)
    pretrained = calibrate_activation_ranges(initial_refiner, image_batches) if validation.is_pretrained else None
    return trained, pretrained
