"""Konen's study at the paper's size, which needs a GPU. docs/rotation-study.md describes the keys.

python -m experiments.rotation_study --config=rotation_full --config.data=MESHES --workdir=runs/rotation_full
"""

import dataclasses

from ml_collections import ConfigDict, config_dict

from ossd_jax.rotation_study.runs import REGIMES, REPRESENTATIONS, StudyConfig


def get_config() -> ConfigDict:
    """Returns the `rotation_full` config."""
    config = ConfigDict()
    config.data = ""
    config.data_dir = config_dict.placeholder(str)
    config.size = 128
    config.seeds = (0,)
    for motion, representations in REPRESENTATIONS.items():
        config[motion] = ConfigDict({"representations": representations, "regimes": REGIMES})
        config[motion].objects = config_dict.placeholder(int)
        config[motion].views = 1000
    # A test view in every gap, since the wrap-around discontinuity can be as narrow as one step.
    config.z.test_views = 1000
    config.so3.test_views = 200
    config.study = ConfigDict({**dataclasses.asdict(StudyConfig()), "mixed_precision": config_dict.placeholder(bool)})
    return config.lock()
