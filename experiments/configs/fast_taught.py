"""`fast`, trained further with a teacher. Both bundled models start from it.

    ossd train --config=fast_taught --config.data=TRAIN:BACKGROUND --workdir=runs/fast_taught

It takes about 90 minutes on one Zen 5 core.
"""

from ml_collections import ConfigDict

from experiments.configs import fast


def get_config() -> ConfigDict:
    """Returns the `fast_taught` config."""
    config = fast.get_config()
    config.init = "runs/fast"
    config.teacher = "runs/teacher"
    config.frozen = "stem,block0_0"
    config.steps = 23_000
    config.batch_size = 32
    config.loss.front_weight = 1.5
    config.augment.update(shade=0.1, restyle=0.75)
    config.optimizer.update(learning_rate=4e-3, decay_share=0.9)
    return config
