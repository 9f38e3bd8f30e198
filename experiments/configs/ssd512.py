"""Tang's baseline: SSD512, then a classifier of eight directions. It has not been trained in full.

ossd train --config=ssd512 --config.data=DLR --workdir=DIR
"""

from ml_collections import ConfigDict

from experiments.configs.tang import two_stage_ssd


def get_config() -> ConfigDict:
    return two_stage_ssd(512).lock()
