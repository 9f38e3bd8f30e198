"""The settings of the four models of Tang et al. (2017). docs/oriented-ssd.md gives the source of each choice."""

from ml_collections import ConfigDict

from experiments.configs.base import base_config
from ossd_jax.models.backbones import vgg


def create_oriented_ssd_config(input_size: int) -> ConfigDict:
    """Returns the config of Oriented_SSD for images of `input_size` pixels."""
    config = base_config()
    config.dataset = "dlr_munich/blocks"
    config.tuning_share = 0.0
    config.imagenet = vgg.HUB_NAME
    config.steps = 20_000
    config.batch_size = 16
    config.model.update(
        backbone="vgg16",
        widths=vgg.WIDTHS,
        depths=vgg.DEPTHS,
        head_kernel=3,
        priors="ssd_cells",
        prior_scaling=(0.1, 0.2),
        heading="raw",
        scoring="softmax",
        gsd=None,
        input_size=input_size,
    )
    config.augment.crop_size = config.model.get_ref("input_size")
    config.augment.update(zoom=1.0, turn=False, restyle=0.0, max_labels=128)
    config.loss.update(
        matching="tang",
        confidence="mined",
        negatives_per_positive=3,
        smooth_below=1.0,
        confidence_weight=1.0,
        box_weight=1.0,
        heading_weight=1.0,
        class_weight=1.0,
        overlap_weight=0.0,
    )
    config.optimizer.update(name="sgd", learning_rate=1e-3, weight_decay=5e-4, warmup_steps=500, decay_share=0.3)
    return config


def create_two_stage_ssd_config(input_size: int) -> ConfigDict:
    """Returns the config of SSD and its direction classifier for images of `input_size` pixels."""
    config = create_oriented_ssd_config(input_size)
    config.model.heading = "none"
    # The axis-aligned boxes of cars parked at an angle overlap, although the cars do not.
    config.model.nms_threshold = 0.45
    config.loss.matching = "overlap"
    config.directions.steps = 10_000
    return config
