"""Tang's Oriented_SSD512, on the DLR training blocks. It has not been trained in full, so it has no expected score.

ossd train --config=oriented_ssd512 --config.data=DLR --workdir=DIR
"""

from ml_collections import ConfigDict

from experiments.configs.tang import create_oriented_ssd_config


def get_config() -> ConfigDict:
    """Returns the `oriented_ssd512` config."""
    return create_oriented_ssd_config(512).lock()
