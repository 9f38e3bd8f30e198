"""Trains one network of a detector: the first stage, the refiner or the direction classifier."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from ossd_jax.inference.weights import Weights
from ossd_jax.models.network import Variables
from ossd_jax.training.checkpoints import has_checkpoint
from ossd_jax.training.examples import ExampleRef
from ossd_jax.training.loop import LoopConfig, ValidationCallback, run_training_loop
from ossd_jax.training.selection import BEST_WEIGHTS_FILE, SELECTION_METRIC, ModelSelector, compute_validation_metrics
from ossd_jax.training.step import Batch, TrainStep, create_train_state
from ossd_jax.training.validation import match_validation_set


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """The arguments of the training loop for one network."""

    initial_variables: Variables
    optimizer: optax.GradientTransformation
    train_step: TrainStep
    iterate_batches: Callable[[int], Iterable[Batch]]
    """Yields this process's shard of each batch from the given step on."""
    loop: LoopConfig
    workdir: Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageValidation:
    """How the variables of a `Stage` are validated for model selection."""

    stage_name: str
    records: Sequence[ExampleRef]
    """The validation split."""
    initial_weights: Weights
    is_pretrained: bool
    """Whether `initial_weights` are a candidate for the result."""
    init_fraction: float
    """The weight of pretrained `initial_weights` in the averaged candidate; 0 for no such candidate."""
    build_detector: Callable[[Weights], Weights] = lambda weights: weights
    """Returns the detector that is validated, given this network's weights."""

    def evaluate_variables(self, variables: Variables) -> Mapping[str, float]:
        """Returns the validation metrics of the detector in which this network has `variables`."""
        detector = self.build_detector(dataclasses.replace(self.initial_weights, variables=variables))
        return compute_validation_metrics(match_validation_set(detector, self.records))


def _run_stage(stage: Stage, *, evaluate: ValidationCallback | None = None) -> Variables:
    state = create_train_state(stage.initial_variables, stage.optimizer)
    return run_training_loop(
        state, stage.train_step, stage.iterate_batches, stage.loop, stage.workdir, evaluate=evaluate
    )


def _run_stage_with_selection(stage: Stage, validation: StageValidation) -> tuple[Variables, int]:
    final_step = stage.loop.steps
    selector = ModelSelector(stage.workdir, validation.initial_weights.config, validation.evaluate_variables)
    if validation.is_pretrained:
        metrics = selector.evaluate_step(0, stage.initial_variables)
        summary = f"validation AP {metrics['ap']:.4f}, {SELECTION_METRIC} {metrics[SELECTION_METRIC]:.4f}"
        print(f"Before training the {validation.stage_name}: {summary}", flush=True)

    final_variables = _run_stage(stage, evaluate=selector.evaluate_step)
    # A run that had already finished calls no callback, so its final variables are evaluated here.
    selector.evaluate_step(final_step, final_variables)

    origin = f"step {selector.best_step}" if selector.best_step else "the starting weights, which no step improved on"
    can_average = validation.is_pretrained and validation.init_fraction > 0
    if can_average and selector.select_average(
        stage.initial_variables, final_variables, step=final_step, initial_fraction=validation.init_fraction
    ):
        origin = f"step {final_step}, averaged with the starting weights"
    print(f"Selected the {validation.stage_name} of {origin}: {SELECTION_METRIC} {selector.best_score:.4f}", flush=True)
    return selector.best_variables, selector.best_step


def train_stage(stage: Stage, *, validation: StageValidation | None = None) -> tuple[Variables, int]:
    """Trains or resumes `stage`, and returns the selected variables and their step in every process.

    Args:
        stage: The network to train.
        validation: Selects the best variables. If it is None or has no labels, the final variables are selected.
    """
    is_primary = jax.process_index() == 0
    if is_primary and not has_checkpoint(stage.workdir):
        (stage.workdir / BEST_WEIGHTS_FILE).unlink(missing_ok=True)  # Left by a run that is not being resumed.
    if validation is None or all(record.labels.ignore.all() for record in validation.records):
        return _run_stage(stage), stage.loop.steps
    if is_primary:
        variables, step = _run_stage_with_selection(stage, validation)
    else:
        variables = _run_stage(stage)
        step = stage.loop.steps
    variables, selected_step = multihost_utils.broadcast_one_to_all((variables, np.int32(step)))
    return variables, int(selected_step)
