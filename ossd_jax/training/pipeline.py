"""The steps of a training run: label completion, the first stage, the second stage and calibration."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

import jax
from ml_collections import ConfigDict

from ossd_jax.evaluation.metrics import score_matches
from ossd_jax.inference.weights import Weights
from ossd_jax.models.layers.convolution import resolve_mixed_precision
from ossd_jax.models.network import Variables
from ossd_jax.training.augment import AugmentConfig
from ossd_jax.training.calibration import calibrate_activation_ranges, calibrate_scores
from ossd_jax.training.compositing import create_composites
from ossd_jax.training.examples import ExampleRef
from ossd_jax.training.initialization import InitialModels
from ossd_jax.training.label_completion import complete_labels
from ossd_jax.training.loop import LoopConfig, choose_loader_thread_count
from ossd_jax.training.losses import LossConfig
from ossd_jax.training.metadata import compute_typical_widths, describe_provenance
from ossd_jax.training.optimizers import OptimizerConfig, create_optimizer
from ossd_jax.training.second_stage.direction_classifier import train_direction_classifier
from ossd_jax.training.second_stage.refiner import train_refiner
from ossd_jax.training.selection import SELECTION_METRIC, compute_validation_metrics
from ossd_jax.training.stage import Stage, StageValidation, train_stage
from ossd_jax.training.step import Batch, create_detector_step
from ossd_jax.training.training_data import TrainingData
from ossd_jax.training.validation import match_validation_set

_CALIBRATION_CROP_COUNT = 240


class BatchLoader(Protocol):
    """An infinite sequence of training batches that depends only on the seed and the step."""

    def iterate_batches(
        self, step: int, *, process_index: int = 0, process_count: int = 1, thread_count: int = 1
    ) -> Iterable[Batch]:
        """Yields shard `process_index` of `process_count` of each batch from `step` on, in `thread_count` threads."""
        ...


def _train_first_stage(
    config: ConfigDict, data: TrainingData, models: InitialModels, loader: BatchLoader, workdir: Path
) -> tuple[Variables, int]:
    optimizer = create_optimizer(OptimizerConfig(**config.optimizer), config.steps)
    train_step = create_detector_step(
        models.first_stage.config,
        LossConfig(**config.loss),
        optimizer,
        frozen_layers=models.frozen_layers,
        mixed_precision=resolve_mixed_precision(config.mixed_precision),
    )
    iterate_batches = functools.partial(
        loader.iterate_batches,
        process_index=jax.process_index(),
        process_count=jax.process_count(),
        thread_count=choose_loader_thread_count(),
    )
    stage = Stage(
        initial_variables=models.first_stage.variables,
        optimizer=optimizer,
        train_step=train_step,
        iterate_batches=iterate_batches,
        loop=LoopConfig.from_config(config),
        workdir=workdir,
    )
    validation = StageValidation(
        stage_name="detector",
        records=data.validation,
        initial_weights=models.first_stage,
        is_pretrained=models.is_pretrained,
        init_fraction=config.init_fraction,
    )
    return train_stage(stage, validation=validation)


def _choose_better_detector(trained: Weights, initial: Weights, records: Sequence[ExampleRef]) -> Weights:
    """Returns `initial` if it scores higher than `trained` on the validation `records`, and else `trained`."""
    trained_score = compute_validation_metrics(match_validation_set(trained, records))[SELECTION_METRIC]
    initial_score = compute_validation_metrics(match_validation_set(initial, records))[SELECTION_METRIC]
    if initial_score <= trained_score:
        return trained
    print(f"Selected the starting weights of both stages: {SELECTION_METRIC} {initial_score:.4f}")
    return initial


def _calibrate_and_evaluate(weights: Weights, records: Sequence[ExampleRef]) -> Weights:
    """Returns `weights` with the score calibration and the metrics of the validation `records`."""
    matches = match_validation_set(weights, records)
    metrics = {"images": len(records), **score_matches(matches)}
    return dataclasses.replace(calibrate_scores(weights, matches), training={**weights.training, "tuning": metrics})


def train_and_evaluate(
    config: ConfigDict,
    data: TrainingData,
    models: InitialModels,
    workdir: Path,
    *,
    create_loader: Callable[..., BatchLoader],
) -> Weights:
    """Trains or resumes every stage of a detector.

    Args:
        config: The training config, with no unset keys.
        data: The training and validation images.
        models: From `init_models`.
        workdir: The directory for checkpoints, logs and cached detections.
        create_loader: Takes the training records, and `gsd`, `augment`, `batch_size` and `seed` as keywords.

    Returns:
        The best validated weights. Only the primary process calibrates their scores.
    """
    is_primary = jax.process_index() == 0
    student = models.first_stage if models.is_pretrained else None
    records = complete_labels(data, config, teacher=models.teacher, student=student, workdir=workdir)
    data = data._replace(training=records)
    metadata = models.first_stage.training | describe_provenance(config, data, teacher=models.teacher)
    initial = dataclasses.replace(models.first_stage, typical_widths=compute_typical_widths(data))
    models = dataclasses.replace(models, first_stage=initial)
    if is_primary:
        print(f"Training on {len(records)} images, validating on {len(data.validation)}: {', '.join(data.class_names)}")

    records = [*records, *create_composites(records, count=config.composites, seed=config.seed)]
    data = data._replace(training=records)
    augment = AugmentConfig(**config.augment)
    loader = create_loader(
        records, gsd=initial.config.gsd, augment=augment, batch_size=config.batch_size, seed=config.seed
    )

    def build_first_stage(variables: Variables, step: int) -> Weights:
        first_stage = dataclasses.replace(initial, variables=variables, training=metadata | {"steps": step})
        batches = itertools.islice(loader.iterate_batches(0), math.ceil(_CALIBRATION_CROP_COUNT / config.batch_size))
        return calibrate_activation_ranges(first_stage, (batch["image"] for batch in batches))

    variables, selected_step = _train_first_stage(config, data, models, loader, workdir)
    if config.directions.steps:
        variables["classifier"] = train_direction_classifier(config, data, workdir / "directions")
    weights = build_first_stage(variables, selected_step)

    if models.refiner:
        refiner, pretrained_refiner = train_refiner(
            config, data, workdir / "refiner", initial_refiner=models.refiner, first_stage=weights
        )
        weights = dataclasses.replace(weights, refiner=refiner)
        # The stages are selected one after the other, so the pair may still be worse than the starting pair.
        if is_primary and models.is_pretrained and pretrained_refiner and selected_step and data.validation:
            pretrained = dataclasses.replace(build_first_stage(initial.variables, 0), refiner=pretrained_refiner)
            weights = _choose_better_detector(weights, pretrained, data.validation)

    if is_primary and data.validation:
        weights = _calibrate_and_evaluate(weights, data.validation)
    return weights
