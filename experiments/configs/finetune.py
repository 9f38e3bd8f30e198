"""A trained model, adapted to your own labels and classes. The network is that of `init`, with its refiner if any.

ossd train --config=finetune --config.data=PATH --workdir=DIR
"""

from ml_collections import ConfigDict

from experiments.configs.base import base_config


def get_config() -> ConfigDict:
    """Returns the `finetune` config."""
    config = base_config()
    config.init = "fast"
    config.init_fraction = 0.5
    config.tuning_share = 0.2
    config.steps = 1500
    config.evaluate_every = 250
    config.optimizer.learning_rate = 1.5e-3
    config.optimizer.warmup_steps = 50
    config.optimizer.decay_share = 0.8
    config.refiner.update(batch_size=96, learning_rate=1.5e-3)

    # None means the value of `init`.
    for key in set(config.model) - {"class_names"}:
        _unset_key(config.model, key)
    for key in ("size", "widths", "depths"):
        _unset_key(config.refiner, key)
    _unset_key(config.augment, "crop_size")
    return config.lock()


def _unset_key(section: ConfigDict, key: str) -> None:
    """Sets `key` to None through its reference, which keeps the type that command-line overrides are parsed as."""
    section.get_ref(key).set(None)
