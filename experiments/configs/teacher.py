"""A short run with a refiner, which is the teacher of the longer configs.

    ossd train --config=teacher --config.data=TRAIN:BACKGROUND --config.init=fast --workdir=runs/teacher

It takes about 20 minutes on one Zen 5 core, and should end near AP 0.955 on its validation split.
"""

from ml_collections import ConfigDict

from experiments.configs import fast


def get_config() -> ConfigDict:
    """Returns the `teacher` config."""
    config = fast.get_config()
    config.init = "runs/fast"
    config.mixed_precision = True
    config.model.gsd = 0.15
    config.steps = 600
    config.batch_size = 16
    config.augment.update(crop_size=192, shade=0.1, restyle=0.7)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=50, decay_share=0.9)
    config.refiner.steps = 2600
    return config
