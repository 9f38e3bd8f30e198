"""The bundled `accurate`.

    ossd train --config=accurate --config.data=TRAIN:BACKGROUND --workdir=runs/accurate

It takes about 100 minutes on one Zen 5 core, and should end near AP 0.964 on its validation split.
"""

from ml_collections import ConfigDict

from experiments.configs import fast_taught


def get_config() -> ConfigDict:
    """Returns the `accurate` config."""
    config = fast_taught.get_config()
    config.init = "runs/fast_taught"
    config.frozen = ""
    config.model.gsd = 0.15
    config.steps = 2400
    config.batch_size = 16
    config.augment.crop_size = 192
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50)
    config.refiner.update(steps=12_000, init="runs/teacher", learning_rate=5e-3)
    return config
