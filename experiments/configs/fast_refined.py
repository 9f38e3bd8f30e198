"""The bundled `fast`: `fast_final` and a small refiner, which is pruned from that of `accurate`.

    ossd train --config=fast_refined --config.data=TRAIN:BACKGROUND:AXIS_ALIGNED:UNLABELLED --workdir=runs/fast_refined

It takes about 70 minutes on one Zen 3 core. docs/model-card.md describes the data, and lists the runs that come before.
"""

from ml_collections import ConfigDict

from experiments.configs import fast_final


def get_config() -> ConfigDict:
    """Returns the `fast_refined` config."""
    config = fast_final.get_config()
    # The first stage is already trained, and a run needs at least one step.
    config.update(init="runs/fast_final", frozen="*", seed=2)
    config.update(data_weights=(1.0, 1.0, 2.5, 0.7), composites=800, steps=1, evaluate_every=5600)
    config.refiner.update(init="runs/accurate", size=64, widths=(48, 96, 128), depths=(1, 1, 1))
    config.refiner.update(steps=5600, learning_rate=5e-3)
    config.cascade.update(first_stage_transforms=(), refiner_transforms=(0,), refinement_score=0.22)
    config.cascade.update(roi_margins=(24, 18), finest_source=0.5, coarsest_source=0.76)
    return config
