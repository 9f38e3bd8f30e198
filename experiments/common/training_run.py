"""Connects the library's training pipeline to the TFDS datasets and to the files of a workdir."""

from pathlib import Path

import jax
from ml_collections import ConfigDict

from experiments.common.config_inheritance import resolve_config
from experiments.common.config_loading import read_stored_settings
from experiments.common.workdir import check_workdir, create_output_policy, prepare_workdir
from ossd_datasets.loaders import CropLoader
from ossd_datasets.training_data import load_training_data
from ossd_jax.errors import InputError
from ossd_jax.inference.engines.xla import enable_compilation_cache
from ossd_jax.inference.weights import WORKDIR_FILE, Weights, save_weights
from ossd_jax.models.registry import get_backbone
from ossd_jax.training.initialization import init_models, validate_training_config
from ossd_jax.training.pipeline import train_and_evaluate


def train_detector(config: ConfigDict, workdir: Path, *, overwrite: bool = False) -> Weights:
    """Runs or resumes the training of `config` in `workdir`, and writes and returns the best validated weights.

    With `overwrite`, weights in `workdir` are replaced even if they were edited or have no checkpoint to resume.
    """
    is_primary = jax.process_index() == 0
    policy = create_output_policy(config, overwrite=overwrite)
    if is_primary:
        check_workdir(workdir, policy)
    if config.model.backbone == "closeup":
        raise InputError("model.backbone=closeup is only for a refiner; set refiner.steps to add one")
    config = resolve_config(config, stored_settings=read_stored_settings(workdir))
    get_backbone(config.model.backbone)  # An unknown name is reported before the data is prepared.
    validate_training_config(config)
    enable_compilation_cache()

    data = load_training_data(config, workdir=workdir)
    models = init_models(config, data, workdir)
    if is_primary:
        prepare_workdir(workdir, config, labels_fingerprint=data.compute_fingerprint(), policy=policy)
        print(data.split_description)

    weights = train_and_evaluate(config, data, models, workdir, create_loader=CropLoader)

    if is_primary:
        weights_path = workdir / WORKDIR_FILE
        with policy.protect([weights_path]):
            save_weights(weights, weights_path)
        print(f"Wrote {weights_path}, with the score threshold {weights.score_threshold:g}")
    return weights
