"""The `resnet18` config with an ImageNet ResNet-50.

ossd train --config=resnet50 --config.data=PATH --workdir=runs/resnet50
"""

from ml_collections import ConfigDict

from experiments.configs import resnet18


def get_config() -> ConfigDict:
    """Returns the `resnet50` config."""
    config = resnet18.get_config()
    config.model.backbone = "resnet50"
    config.imagenet = "timm/resnet50.a1_in1k"
    return config
