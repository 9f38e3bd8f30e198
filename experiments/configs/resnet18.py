"""An ImageNet ResNet-18 with a feature pyramid. docs/research.md describes it.

    ossd train --config=resnet18 --config.data=PATH --workdir=runs/resnet18

Its schedule is a starting point that has not been run to the end.
"""

from ml_collections import ConfigDict

from experiments.configs.base import base_config


def get_config() -> ConfigDict:
    """Returns the `resnet18` config."""
    config = base_config()
    config.model.backbone = "resnet18"
    config.imagenet = "timm/resnet18.a1_in1k"
    config.steps = 20_000
    config.optimizer.update(name="adam", learning_rate=5e-4, warmup_steps=500)
    return config.lock()
