"""The training loop: data-parallel over all devices, logged, and resumable."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict
from tensorboardX import SummaryWriter
from tqdm import tqdm

from ossd_jax.errors import InputError
from ossd_jax.models.network import Variables
from ossd_jax.training.checkpoints import Checkpoints
from ossd_jax.training.step import Batch, Losses, TrainState, TrainStep

_MAX_LOADER_THREADS = 16

type ValidationCallback = Callable[[int, Variables], Mapping[str, float]]
"""Returns the validation metrics of the variables after a step."""


class DivergedError(ArithmeticError):
    """The loss or its gradient stopped being finite."""


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    """The length of a run, and its intervals in steps."""

    steps: int
    batch_size: int
    """Over all devices and processes."""
    log_every: int = 50
    checkpoint_every: int = 500
    evaluate_every: int = 4000

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise InputError(f"{name} must be at least 1, got {value}")

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        """Returns the loop's keys of the training `config`."""
        return cls(**{field.name: config[field.name] for field in dataclasses.fields(cls)})


def choose_loader_thread_count() -> int:
    """Returns the number of threads for loading batches: one on a CPU backend, whose cores the train step needs."""
    return 1 if jax.default_backend() == "cpu" else min(os.cpu_count() or 1, _MAX_LOADER_THREADS)


def _create_mesh(batch_size: int) -> Mesh:
    """Returns a mesh of the most devices that divide `batch_size`. With several processes that must be all devices."""
    devices = jax.devices()
    device_count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    if jax.process_count() > 1 and device_count < len(devices):
        raise InputError(f"batch_size must be a multiple of the {len(devices)} devices, got {batch_size}")
    return Mesh(np.array(devices[:device_count]), ("batch",))


def _average_losses(loss_history: list[Losses], *, last_step: int) -> dict[str, float]:
    """Returns the mean of each loss over the steps up to `last_step`. Raises DivergedError if one is not finite."""
    history = jax.device_get(loss_history)
    for step, losses in enumerate(history, start=last_step - len(history) + 1):
        if not all(map(math.isfinite, losses.values())):
            raise DivergedError(f"the loss is not finite at step {step}; the last finite checkpoint is kept")
    return {name: float(np.mean([losses[name] for losses in history])) for name in history[0]}


def run_training_loop(
    state: TrainState,
    train_step: TrainStep,
    iterate_batches: Callable[[int], Iterable[Batch]],
    config: LoopConfig,
    workdir: Path,
    *,
    evaluate: ValidationCallback | None = None,
) -> Variables:
    """Trains up to `config.steps`, and returns the final variables as host arrays.

    Args:
        state: The initial state. The newest checkpoint in `workdir` replaces it.
        train_step: From `create_train_step`.
        iterate_batches: Yields this process's shard of each batch from the given step on. If the batches depend only
            on the step, a resumed run ends with the same weights as an uninterrupted one.
        config: The step count, the batch size and the intervals.
        workdir: The directory for checkpoints and TensorBoard logs.
        evaluate: Called in the primary process every `config.evaluate_every` steps, and after the last one.
    """
    mesh = _create_mesh(config.batch_size)
    batch_sharding = NamedSharding(mesh, PartitionSpec("batch"))
    state = jax.device_put(jax.device_get(state), NamedSharding(mesh, PartitionSpec()))
    checkpoints = Checkpoints(workdir / "checkpoints")
    start_step, state = checkpoints.restore(state)
    if start_step > config.steps:
        raise InputError(f"{workdir}: the run is already at step {start_step}, beyond steps={config.steps}")

    is_primary = jax.process_index() == 0
    writer = SummaryWriter(str(workdir / "tensorboard"), purge_step=start_step + 1, write_to_disk=is_primary)
    progress = tqdm(
        total=config.steps, initial=start_step, unit="step", smoothing=0.02, mininterval=1, disable=not is_primary
    )
    loss_history: list[Losses] = []
    last_log_time = time.perf_counter()
    with contextlib.closing(writer), progress:
        for step, batch in zip(range(start_step + 1, config.steps + 1), iterate_batches(start_step), strict=False):
            sharded_batch = {
                name: jax.make_array_from_process_local_data(batch_sharding, rows) for name, rows in batch.items()
            }
            state, losses = train_step(state, sharded_batch)
            loss_history.append(losses)
            progress.update()

            is_last_step = step == config.steps
            should_save = is_last_step or step % config.checkpoint_every == 0
            should_evaluate = is_last_step or step % config.evaluate_every == 0
            if not (should_save or should_evaluate or step % config.log_every == 0):
                continue
            scalars = {f"train/{name}": mean for name, mean in _average_losses(loss_history, last_step=step).items()}
            scalars["train/steps_per_second"] = len(loss_history) / (time.perf_counter() - last_log_time)
            progress.set_postfix(loss=f"{scalars['train/loss']:.3f}", refresh=False)
            if should_evaluate and evaluate and is_primary:
                metrics = evaluate(step, jax.tree.map(np.array, jax.device_get(state.variables)))
                progress.write(f"step {step}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
                scalars |= {f"tuning/{name}": value for name, value in metrics.items()}
            # After the validation, so that a resumed run cannot skip it.
            if should_save:
                checkpoints.save(step, state)
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            loss_history = []
            last_log_time = time.perf_counter()
    variables: Variables = jax.device_get(state.variables)
    return variables
