"""Validates a training config, and creates or loads the weights that its run starts from."""

import dataclasses
from pathlib import Path

from ml_collections import ConfigDict

from ossd_jax.errors import InputError
from ossd_jax.inference.weights import Weights, load_weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import init_variables
from ossd_jax.training.augment import AugmentConfig
from ossd_jax.training.checkpoints import has_checkpoint
from ossd_jax.training.label_completion import choose_teacher
from ossd_jax.training.loop import LoopConfig
from ossd_jax.training.losses import LossConfig
from ossd_jax.training.optimizers import OptimizerConfig, create_optimizer
from ossd_jax.training.second_stage.direction_classifier import validate_direction_config
from ossd_jax.training.second_stage.refiner import init_refiner
from ossd_jax.training.training_data import TrainingData
from ossd_jax.training.transfer import (
    find_dropped_classes,
    load_imagenet_weights,
    select_frozen_layers,
    transfer_variables,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InitialModels:
    """The networks of a run before its first step."""

    first_stage: Weights
    is_pretrained: bool
    """Whether `first_stage` comes from `config.init`."""
    frozen_layers: list[str]
    refiner: Weights | None
    teacher: Weights | None


def validate_training_config(config: ConfigDict) -> None:
    """Raises InputError for the errors in `config` that can be found without reading its data."""
    # Each constructor validates its own keys.
    LoopConfig.from_config(config)
    LossConfig(**config.loss)
    AugmentConfig(**config.augment)
    create_optimizer(OptimizerConfig(**config.optimizer), config.steps)
    validate_direction_config(config)
    if config.composites < 0:
        raise InputError(f"composites must be at least 0, got {config.composites}")
    if not 0 <= config.init_fraction < 1:
        raise InputError(f"init_fraction must be at least 0 and below 1, got {config.init_fraction:g}")


def _create_model_config(config: ConfigDict, data: TrainingData) -> ModelConfig:
    model = ModelConfig.from_dict({**config.model.to_dict(), "class_names": data.class_names})
    crop_size = config.augment.crop_size
    if model.input_size is None and crop_size % model.coarsest_stride:
        raise InputError(f"augment.crop_size must be a multiple of {model.coarsest_stride}, got {crop_size}")
    if model.input_size not in (None, crop_size):
        raise InputError(f"augment.crop_size must equal model.input_size={model.input_size}, got {crop_size}")
    return model


def _load_teacher(config: ConfigDict, data: TrainingData) -> Weights | None:
    name = choose_teacher(config, data.training)
    teacher = load_weights(name) if name else None
    if teacher and config.teacher and None in (teacher.config.gsd, config.model.gsd):
        raise InputError(f"teacher={name} requires that both the teacher and the student have a model.gsd")
    return teacher


def _load_pretrained_weights(config: ConfigDict, model: ModelConfig, workdir: Path) -> Weights | None:
    """Returns the first stage of `config.init`, adapted to the classes of `model`, and reports what that drops."""
    if not config.init:
        return None
    source = load_weights(config.init)
    try:
        variables = transfer_variables(source, model)
    except InputError:
        # A bundled model may have changed its architecture since the run began. The checkpoint replaces it.
        if has_checkpoint(workdir):
            return None
        raise
    dropped_classes = find_dropped_classes(source.config, model)
    if dropped_classes:
        print(f"Dropping the classes of {config.init} that the labels lack: {', '.join(dropped_classes)}")
    if source.refiner and not config.refiner.steps:
        print(f"Dropping the refiner of {config.init}, because refiner.steps is 0")
    return Weights(model, variables, score_threshold=source.score_threshold)


def _create_random_weights(config: ConfigDict, model: ModelConfig) -> Weights:
    variables = init_variables(model, config.seed)
    if config.imagenet:
        variables = load_imagenet_weights(variables, model, config.imagenet)
    return Weights(model, variables)


def init_models(config: ConfigDict, data: TrainingData, workdir: Path) -> InitialModels:
    """Returns the networks with which `config` starts to train on `data`. It writes nothing to `workdir`."""
    model = _create_model_config(config, data)
    teacher = _load_teacher(config, data)
    pretrained = _load_pretrained_weights(config, model, workdir)
    metadata = {"block_size": data.compute_block_size(model.input_size)} if model.input_size else {}
    first_stage = dataclasses.replace(pretrained or _create_random_weights(config, model), training=metadata)
    return InitialModels(
        first_stage=first_stage,
        is_pretrained=pretrained is not None,
        frozen_layers=select_frozen_layers(first_stage.variables, config.frozen),
        refiner=init_refiner(config, model),
        teacher=teacher,
    )
