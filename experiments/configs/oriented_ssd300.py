"""Tang's Oriented_SSD300, on the DLR training blocks. It has not been trained in full, so it has no expected score.

ossd train --config=oriented_ssd300 --config.data=DLR --workdir=DIR
"""

from ml_collections import ConfigDict

from experiments.configs.tang import oriented_ssd


def get_config() -> ConfigDict:
    return oriented_ssd(300).lock()
