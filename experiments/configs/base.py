"""The keys that every detector config has. docs/training.md describes them."""

import dataclasses

from ml_collections import ConfigDict, config_dict

from ossd_jax.inference.cascade import CascadeConfig
from ossd_jax.models.config import ModelConfig
from ossd_jax.training.augment import AugmentConfig
from ossd_jax.training.losses import LossConfig
from ossd_jax.training.optimizers import OptimizerConfig


def base_config() -> ConfigDict:
    """Returns an unlocked config with the default of every key."""
    config = ConfigDict()
    config.dataset = "labelled_folder"
    config.data = ""
    config.data_weights = ()
    config.data_dir = config_dict.placeholder(str)
    config.tuning_share = 0.05
    config.terms = ""
    config.init = ""
    config.init_fraction = 0.0
    config.teacher = ""
    config.teacher_boxes = False
    config.composites = 0
    config.imagenet = ""
    config.frozen = ""
    config.mixed_precision = config_dict.placeholder(bool)
    config.seed = 0
    config.steps = 1000
    config.batch_size = 24
    config.log_every = 50
    config.checkpoint_every = 500
    config.evaluate_every = 4000
    config.model = ConfigDict(dataclasses.asdict(ModelConfig(class_names=())))
    config.model.input_size = config_dict.placeholder(int)
    config.augment = ConfigDict(dataclasses.asdict(AugmentConfig()))
    config.loss = ConfigDict(dataclasses.asdict(LossConfig()))
    config.optimizer = ConfigDict(dataclasses.asdict(OptimizerConfig()))
    config.directions = ConfigDict({"steps": 0, "images_per_batch": 16, "width": 96, "learning_rate": 3e-4})
    config.refiner = ConfigDict({"init": "", "batch_size": 160, "learning_rate": 6e-3, "restyle": 0.6})
    config.refiner.steps = config_dict.placeholder(int)
    config.refiner.update(size=80, widths=(64, 128, 192), depths=(1, 2, 1))
    config.cascade = ConfigDict(
        {name: config_dict.placeholder(type(value)) for name, value in dataclasses.asdict(CascadeConfig()).items()}
    )
    return config
