"""Trains Tang's direction classifier, on crops around the axis-aligned bounding boxes of the labels."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import grain
import jax
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from ossd_jax.errors import InputError
from ossd_jax.geometry.boxes import compute_axis_aligned_boxes
from ossd_jax.inference.second_stage.direction_classifier import extract_vehicle_crop
from ossd_jax.models.direction_classifier import CROP_SIZE, DIRECTION_ENCODING, DirectionClassifier
from ossd_jax.models.network import Variables
from ossd_jax.training.examples import ExampleRef, sample_records
from ossd_jax.training.loop import LoopConfig, choose_loader_thread_count
from ossd_jax.training.losses import compute_heading_losses
from ossd_jax.training.optimizers import OptimizerConfig, create_optimizer
from ossd_jax.training.second_stage import CROPS_PER_IMAGE
from ossd_jax.training.stage import Stage, train_stage
from ossd_jax.training.step import Batch, Losses, create_train_step
from ossd_jax.training.training_data import TrainingData
from ossd_jax.training.weak_labels import WeakLabels

# As a fraction of the box's sides: about the localization error of the first stage.
_JITTER_STDDEV = 0.06


def validate_direction_config(config: ConfigDict) -> None:
    """Raises InputError if `config.directions` is invalid, so that a run fails before its first stage is trained."""
    directions = config.directions
    if directions.steps and (config.model.heading != "none" or not config.model.input_size):
        raise InputError("directions.steps requires model.heading=none and a model.input_size, as in ssd300")
    for key, minimum in {"steps": 0, "width": 3, "images_per_batch": 1}.items():
        if directions[key] < minimum:
            raise InputError(f"directions.{key} must be at least {minimum}, got {directions[key]}")
    if directions.steps and directions.images_per_batch % jax.device_count() and jax.process_count() > 1:
        raise InputError(
            f"directions.images_per_batch must be a multiple of the {jax.device_count()} devices, "
            f"got {directions.images_per_batch}"
        )


def select_oriented_records(records: Sequence[ExampleRef]) -> list[ExampleRef]:
    """Returns `records` with only the labels that have an orientation, without the records that then have none."""
    oriented = []
    for record in records:
        labels = WeakLabels.from_labels(record.labels)
        labels = labels[~labels.ignore & ~labels.is_extent]
        if len(labels):
            oriented.append(dataclasses.replace(record, labels=labels))
    if not oriented:
        raise InputError("directions.steps requires rotated labels, or axis-aligned ones and a teacher")
    return oriented


def _sample_crops(record: ExampleRef, rng: np.random.Generator) -> Batch:
    labels = record.labels[rng.choice(np.flatnonzero(~record.labels.ignore), CROPS_PER_IMAGE)]
    boxes = compute_axis_aligned_boxes(labels.boxes)
    boxes[:, :4] += np.tile(boxes[:, 2:4], 2) * rng.normal(0, _JITTER_STDDEV, (len(boxes), 4))
    image = record.load().image
    return {
        "image": np.stack([extract_vehicle_crop(image, box) for box in boxes]),
        "angle": labels.boxes[:, 4].astype(np.float32),
        "front_known": labels.front_known,
    }


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _compute_direction_losses(logits: Float[Array, "batch bins"], batch: Batch) -> Losses:
    loss, _ = compute_heading_losses(
        logits, batch["angle"], batch["front_known"], DIRECTION_ENCODING, smooth_l1_beta=1.0
    )
    return {"direction": loss.mean()}


def train_direction_classifier(config: ConfigDict, data: TrainingData, workdir: Path) -> Variables:
    """Trains or resumes the classifier of `config.directions` on `data` in `workdir`, and returns its variables."""
    directions = config.directions
    crops = sample_records(select_oriented_records(data.training), seed=config.seed).random_map(_sample_crops)

    def iterate_batches(start_step: int) -> Iterable[Batch]:
        shard = crops[start_step * directions.images_per_batch + jax.process_index() :: jax.process_count()]
        image_count = directions.images_per_batch // jax.process_count()
        batches = shard.batch(image_count, drop_remainder=True, batch_fn=_concatenate_batches)
        thread_count = choose_loader_thread_count()
        options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=2 * thread_count)
        return batches.to_iter_dataset(options)

    network = DirectionClassifier(directions.width)
    example_images = np.zeros((1, CROP_SIZE, CROP_SIZE, 3), np.uint8)
    initial_variables = jax.jit(network.init)(jax.random.key(config.seed, impl="rbg"), example_images)
    loop = dataclasses.replace(
        LoopConfig.from_config(config), steps=directions.steps, batch_size=CROPS_PER_IMAGE * directions.images_per_batch
    )
    optimizer = create_optimizer(OptimizerConfig(name="adam", learning_rate=directions.learning_rate), loop.steps)
    stage = Stage(
        initial_variables=dict(initial_variables),
        optimizer=optimizer,
        train_step=create_train_step(network, _compute_direction_losses, optimizer),
        iterate_batches=iterate_batches,
        loop=loop,
        workdir=workdir,
    )
    variables, _ = train_stage(stage)
    return variables
