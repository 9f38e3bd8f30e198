"""The default network from random weights, and the first step to the bundled ones.

    ossd train --config=fast --config.data=TRAIN:BACKGROUND --workdir=runs/fast

It takes about 75 minutes on two Zen 5 cores, and should end near AP 0.94 on its validation split. docs/model-card.md
describes the data, and lists the runs that follow.
"""

from ml_collections import ConfigDict

from experiments.configs.base import base_config


def get_config() -> ConfigDict:
    """Returns the `fast` config."""
    config = base_config()
    config.model.class_names = ("small_vehicle", "large_vehicle")
    config.steps = 40_000
    return config.lock()
