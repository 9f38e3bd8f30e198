"""The overwrite and resume policy of a training run's workdir."""

import shutil
from pathlib import Path

from ml_collections import ConfigDict

from experiments.common.config_loading import SETTINGS_FILE, validate_and_save_config
from ossd_jax.errors import InputError
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.inference.weights import WORKDIR_FILE
from ossd_jax.training.checkpoints import has_checkpoint

_SECOND_STAGES = ("refiner", "directions")
_MUTABLE_KEYS = (
    "data",
    "data_dir",
    "terms",
    "init_fraction",
    "imagenet",
    "mixed_precision",
    "steps",
    "directions/steps",
    "refiner/steps",
    "log_every",
    "checkpoint_every",
    "evaluate_every",
)


def create_output_policy(config: ConfigDict, *, overwrite: bool) -> OutputPolicy:
    """Returns the policy of a run, which never replaces the weights that `config` reads."""
    paths = [Path(name) for name in (config.init, config.teacher, config.refiner.init) if name]
    inputs = [path / WORKDIR_FILE if path.is_dir() else path for path in paths]
    return OutputPolicy("train", inputs=inputs, overwrite=overwrite)


def check_workdir(workdir: Path, policy: OutputPolicy) -> None:
    """Raises InputError if a run in `workdir` would replace a file that `policy` protects, or another run's result."""
    if not (has_checkpoint(workdir) or policy.overwrite):
        for path in [workdir / WORKDIR_FILE, *(workdir / stage / "checkpoints" for stage in _SECOND_STAGES)]:
            if path.exists():
                raise InputError(
                    f"{path}: already exists, and {workdir} has no checkpoint to resume; "
                    "choose another --workdir, or pass --overwrite"
                )
    policy.check([workdir / SETTINGS_FILE, workdir / WORKDIR_FILE])


def prepare_workdir(workdir: Path, config: ConfigDict, *, labels_fingerprint: str, policy: OutputPolicy) -> None:
    """Records `config` and `labels_fingerprint` in `workdir`, after checking them against the run that it holds."""
    mutable_keys = set(_MUTABLE_KEYS)
    if not has_checkpoint(workdir / "refiner"):
        mutable_keys |= {f"refiner/{key}" for key in config.refiner}
    validate_and_save_config(
        workdir, {**config.to_dict(), "labels": labels_fingerprint}, mutable_keys=mutable_keys, policy=policy
    )
    if policy.overwrite and not has_checkpoint(workdir):
        # A new first stage must not resume the second stage of the run that it replaces.
        for stage in _SECOND_STAGES:
            if has_checkpoint(workdir / stage):
                shutil.rmtree(workdir / stage / "checkpoints")
