"""`fast_taught`, on labels that `accurate` has corrected.

    ossd train --config=fast_final --config.data=TRAIN:BACKGROUND --workdir=runs/fast_final

It takes about 38 minutes on one Zen 5 core, and should end near AP 0.945 on its validation split. docs/model-card.md
lists the runs that come before it.
"""

from ml_collections import ConfigDict

from experiments.configs import fast_taught


def get_config() -> ConfigDict:
    """Returns the `fast_final` config."""
    config = fast_taught.get_config()
    config.update(init="runs/fast_taught", teacher="runs/accurate", teacher_boxes=True, frozen="", seed=1)
    config.update(steps=9000, evaluate_every=3000)
    config.loss.update(box_weight=1.5, overlap_weight=2.0)
    config.optimizer.learning_rate = 2e-3
    return config
