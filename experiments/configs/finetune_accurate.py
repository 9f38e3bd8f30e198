"""`finetune`, for both stages of `accurate`.

ossd train --config=finetune_accurate --config.data=PATH --workdir=DIR
"""

from ml_collections import ConfigDict

from experiments.configs import finetune


def get_config() -> ConfigDict:
    """Returns the `finetune_accurate` config."""
    config = finetune.get_config()
    config.init = "accurate"
    return config
