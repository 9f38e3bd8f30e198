"""Connects a rotation study config to the `Turntable` datasets and to `ossd_jax.rotation_study`."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from experiments.common.config_loading import validate_and_save_config
from ossd_datasets.turntable import MOTIONS, Turntable
from ossd_jax.errors import InputError
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.inference.engines.xla import enable_compilation_cache
from ossd_jax.rotation_study.rendered_dataset import RenderedDataset
from ossd_jax.rotation_study.report import check_report
from ossd_jax.rotation_study.runs import RunSpec, StudyConfig, plan_runs
from ossd_jax.rotation_study.study import run_study
from ossd_jax.training.optimizers import OptimizerConfig

# These keys locate the data or select runs. None of them changes the result of a run.
_MUTABLE_KEYS = ("data", "data_dir", "seeds", "z/representations", "z/regimes", "so3/representations", "so3/regimes")


def _check_prerequisites(config: ConfigDict) -> None:
    if "study" not in config:
        raise InputError("--config is not a config of the rotation study; use rotation_reduced or rotation_full")
    if not config.data:
        raise InputError("--config.data=MESHES is required")
    if not all(map(importlib.util.find_spec, ("trimesh", "embreex"))):
        raise InputError("rendering the meshes requires trimesh and embreex: pip install trimesh embreex")


def _plan_all_runs(config: ConfigDict) -> list[RunSpec]:
    runs = []
    for motion in MOTIONS:
        settings = config[motion]
        runs += plan_runs(
            motion, representations=settings.representations, regimes=settings.regimes, seeds=config.seeds
        )
    if not runs:
        raise InputError("no runs: z or so3 must have at least one entry in both representations and regimes")
    return runs


def _create_builder(config: ConfigDict, motion: str) -> Turntable:
    counts = {key: config[motion][key] for key in ("objects", "views", "test_views")}
    mesh_path = Path(config.data).expanduser()
    builder = Turntable(path=mesh_path, motion=motion, size=config.size, data_dir=config.data_dir, **counts)
    view_count = config[motion].views * builder.info.features["label"].num_classes
    if view_count < config.study.batch_size:
        raise InputError(
            f"study.batch_size must not exceed the {view_count} training views of {motion}, "
            f"got {config.study.batch_size}"
        )
    return builder


def _load_split(builder: Turntable, split: str) -> RenderedDataset:
    examples = sorted(builder.as_data_source(split), key=lambda example: example["image_id"])
    return RenderedDataset(
        images=np.stack([example["image"] for example in examples]),
        rotations=np.stack([example["rotation"] for example in examples]),
        labels=np.stack([example["label"] for example in examples]),
    )


def run_configured_study(config: ConfigDict, workdir: Path, *, overwrite: bool = False) -> str:
    """Runs or resumes the study that `config` describes in `workdir`, and returns its summary table as Markdown.

    `overwrite` allows replacing output files that the study did not write.
    """
    _check_prerequisites(config)
    study_config = StudyConfig(**{**config.study.to_dict(), "optimizer": OptimizerConfig(**config.study.optimizer)})
    runs = _plan_all_runs(config)
    builders = {motion: _create_builder(config, motion) for motion in dict.fromkeys(run.motion for run in runs)}

    report_policy = OutputPolicy("study", overwrite=overwrite)
    check_report(workdir, report_policy)
    dataset_names = {motion: builder.info.full_name for motion, builder in builders.items()}
    validate_and_save_config(
        workdir,
        {**config.to_dict(), "dataset": dataset_names},
        mutable_keys=_MUTABLE_KEYS,
        policy=OutputPolicy("train", overwrite=overwrite),
    )
    enable_compilation_cache()

    def load_datasets(motion: str) -> tuple[RenderedDataset, RenderedDataset]:
        builder = builders[motion]
        builder.download_and_prepare()
        return _load_split(builder, "train"), _load_split(builder, "test")

    return run_study(
        runs,
        study_config,
        workdir,
        load_datasets=load_datasets,
        policy=report_policy,
        report_progress=functools.partial(print, flush=True),
    )
