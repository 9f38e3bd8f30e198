"""Orbax checkpoints. The data order and all randomness depend only on the step, so they need no further state."""

from pathlib import Path

import jax
import orbax.checkpoint as ocp

from ossd_jax.errors import InputError
from ossd_jax.training.step import TrainState

FORMAT_VERSION = 1


def has_checkpoint(workdir: Path) -> bool:
    """Returns whether `workdir` holds a complete checkpoint."""
    return any(path.name.isdecimal() for path in workdir.glob("checkpoints/*"))


class Checkpoints:
    """Stores the newest `max_to_keep` states in `directory`. An interrupted save is never restored."""

    def __init__(self, directory: Path, *, max_to_keep: int | None = 2) -> None:
        self._directory = directory
        options = ocp.CheckpointManagerOptions(
            max_to_keep=max_to_keep, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(directory.resolve(), options=options)

    def save(self, step: int, state: TrainState) -> None:
        """Writes the `state` after `step`."""
        metadata = {"format_version": FORMAT_VERSION}
        self._manager.save(step, args=ocp.args.StandardSave(state), custom_metadata=metadata)

    def restore(self, initial_state: TrainState) -> tuple[int, TrainState]:
        """Returns the newest step and its state, sharded like `initial_state`; or (0, `initial_state`) if none."""
        step = self._manager.latest_step()
        if step is None:
            return 0, initial_state
        version = (self._manager.metadata(step).custom_metadata or {}).get("format_version")
        if version != FORMAT_VERSION:
            raise InputError(f"{self._directory}: checkpoint format_version must be {FORMAT_VERSION}, got {version}")
        abstract_state = jax.tree.map(ocp.utils.to_shape_dtype_struct, initial_state)
        return step, self._manager.restore(step, args=ocp.args.StandardRestore(abstract_state))
