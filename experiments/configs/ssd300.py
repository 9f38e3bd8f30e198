"""Tang's baseline: SSD300, then a classifier of eight directions. It has not been trained in full.

ossd train --config=ssd300 --config.data=DLR --workdir=DIR
"""

from ml_collections import ConfigDict

from experiments.configs.tang import create_two_stage_ssd_config


def get_config() -> ConfigDict:
    """Returns the `ssd300` config."""
    return create_two_stage_ssd_config(300).lock()
