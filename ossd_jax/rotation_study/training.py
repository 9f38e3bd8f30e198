"""Training of one study run, with the detector's training loop."""

import functools
import shutil
from pathlib import Path

import safetensors.numpy

from ossd_jax.files import write_atomically
from ossd_jax.inference.weights import flatten_tree, unflatten_tree
from ossd_jax.models.network import Variables
from ossd_jax.rotation_study.measurement import Measurement, measure_network
from ossd_jax.rotation_study.network import compute_study_losses, create_network, init_variables
from ossd_jax.rotation_study.rendered_dataset import RenderedDataset
from ossd_jax.rotation_study.runs import RunSpec, StudyConfig
from ossd_jax.training.loop import LoopConfig, run_training_loop
from ossd_jax.training.optimizers import create_optimizer
from ossd_jax.training.step import create_train_state, create_train_step


def _get_weights_path(runs_directory: Path, run: RunSpec, epoch: int) -> Path:
    return runs_directory / run.name / f"epoch_{epoch:03}.safetensors"


def _get_measurement_path(runs_directory: Path, run: RunSpec, epoch: int) -> Path:
    return _get_weights_path(runs_directory, run, epoch).with_suffix(".npz")


def load_saved_variables(runs_directory: Path, run: RunSpec, epoch: int) -> Variables:
    """Loads the weights that `run` saved in `runs_directory` after `epoch`."""
    return unflatten_tree(safetensors.numpy.load(_get_weights_path(runs_directory, run, epoch).read_bytes()))


def load_measurements(runs_directory: Path, run: RunSpec, config: StudyConfig) -> dict[int, Measurement]:
    """Loads the measurement of the finished `run` in `runs_directory` for each of `config.saved_epochs`."""
    return {epoch: Measurement.load(_get_measurement_path(runs_directory, run, epoch)) for epoch in config.saved_epochs}


def train_run(
    run: RunSpec, config: StudyConfig, *, train: RenderedDataset, test: RenderedDataset, runs_directory: Path
) -> None:
    """Trains or resumes one run, saving its weights and a measurement at each of `config.saved_epochs`.

    Args:
        run: The run. Its parent, if it has one, must be finished.
        config: The study settings.
        train: The training views.
        test: The views to measure on.
        runs_directory: The directory that has a subdirectory for each run.
    """
    pending_epochs = [
        epoch for epoch in config.saved_epochs if not _get_measurement_path(runs_directory, run, epoch).exists()
    ]
    if not pending_epochs:
        return
    run_directory = runs_directory / run.name
    steps_per_epoch = len(train) // config.batch_size
    network = create_network(run, config, class_count=int(train.labels.max()) + 1)
    if run.parent:
        initial_variables = load_saved_variables(runs_directory, run.parent, config.epochs)
    else:
        initial_variables = init_variables(network, run.seed, pretrained=config.pretrained)
    optimizer = create_optimizer(config.optimizer, config.epochs * steps_per_epoch)
    initial_state = create_train_state(initial_variables, optimizer)
    compute_losses = functools.partial(compute_study_losses, run=run, config=config)
    train_step = create_train_step(network, compute_losses, optimizer)
    iterate_batches = functools.partial(train.iterate_batches, batch_size=config.batch_size, seed=run.seed)

    for epoch in pending_epochs:
        if epoch == 0:
            variables = initial_variables
        else:
            # Each call resumes from the checkpoint of the previous call.
            loop_config = LoopConfig(epoch * steps_per_epoch, config.batch_size, log_every=steps_per_epoch)
            variables = run_training_loop(initial_state, train_step, iterate_batches, loop_config, run_directory)
        with write_atomically(_get_weights_path(runs_directory, run, epoch)) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(flatten_tree(variables)))
        measurement = measure_network(network, variables, run=run, config=config, train=train, test=test)
        measurement.save(_get_measurement_path(runs_directory, run, epoch))
    # A finished run needs no checkpoints, and Adam's moments make them three times the size of the weights.
    shutil.rmtree(run_directory / "checkpoints", ignore_errors=True)
