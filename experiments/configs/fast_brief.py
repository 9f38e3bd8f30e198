"""`fast` on a small budget, for comparing choices. It is the default of `python -m experiments.heading_study`."""

from ml_collections import ConfigDict

from experiments.configs import fast


def get_config() -> ConfigDict:
    """Returns the `fast_brief` config."""
    config = fast.get_config()
    config.steps = config.evaluate_every = config.checkpoint_every = 4000
    config.batch_size = 16
    config.augment.update(crop_size=128, max_labels=48)
    return config
