"""Fills the keys that a training config leaves None from its starting weights."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from experiments.configs.base import base_config
from ossd_jax.imaging.tiling import round_up
from ossd_jax.inference.weights import load_weights
from ossd_jax.models.config import ModelConfig

_FINETUNING_REFINER_STEPS = 600


def _fill_unset_keys(section: ConfigDict, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key in section and section[key] is None:
            section[key] = tuple(value) if isinstance(value, list) else value


def _fill_model(model: ConfigDict, values: Mapping[str, Any]) -> None:
    # A model has exactly one of gsd and input_size, so setting either overrides both.
    has_resolution = model.gsd is not None or model.input_size is not None
    excluded_keys = ("gsd", "input_size") if has_resolution else ()
    _fill_unset_keys(model, {key: value for key, value in values.items() if key not in excluded_keys})


def resolve_config(config: ConfigDict, *, stored_settings: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a copy of `config` in which `model.*`, `refiner.*` and `augment.crop_size` have values.

    Args:
        config: A detector config. Keys that are None take the value of `init`, or without one the default.
        stored_settings: The config.json of the run being resumed. It takes precedence over `init`, since a bundled
            model may have another architecture in a later release.
    """
    config = copy.deepcopy(config)
    defaults = base_config()
    if stored_settings and "model" in stored_settings:
        _fill_model(config.model, stored_settings["model"])
        _fill_unset_keys(config.augment, stored_settings["augment"])
        if config.refiner.steps is None or stored_settings.get("refiner", {}).get("steps"):
            _fill_unset_keys(config.refiner, stored_settings.get("refiner", {"steps": 0}))

    init = load_weights(config.init) if config.init else None
    _fill_model(config.model, dataclasses.asdict(init.config) if init else defaults.model.to_dict())
    model = ModelConfig.from_dict(config.model.to_dict())
    crop_size = model.input_size or round_up(defaults.augment.crop_size, model.coarsest_stride)
    _fill_unset_keys(config.augment, {"crop_size": crop_size})

    refiner_source = load_weights(config.refiner.init) if config.refiner.init else init
    if refiner_source and refiner_source.refiner:
        refiner = refiner_source.refiner.config
        architecture = {"size": refiner.input_size, "widths": refiner.widths, "depths": refiner.depths}
        has_default_architecture = all(config.refiner[key] == defaults.refiner[key] for key in architecture)
        if has_default_architecture and not config.refiner.init:
            # The refiner of `init` may be smaller than the default one, and can only be pruned.
            config.refiner.update(architecture)
        _fill_unset_keys(config.refiner, architecture | {"steps": _FINETUNING_REFINER_STEPS})
    _fill_unset_keys(config.refiner, defaults.refiner.to_dict() | {"steps": 0})
    return config
