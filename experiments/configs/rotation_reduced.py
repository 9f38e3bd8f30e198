"""Konen's study reduced for a CPU: fewer objects, fewer and smaller views, and half as many channels.

python -m experiments.rotation_study --config=rotation_reduced --config.data=MESHES --workdir=runs/rotation

docs/rotation-study.md gives its time and results.
"""

from ml_collections import ConfigDict

from experiments.configs import rotation_full


def get_config() -> ConfigDict:
    """Returns the `rotation_reduced` config."""
    config = rotation_full.get_config()
    # At 64 or less the last feature map is smaller than a kernel, for which XLA's CPU convolution is very slow.
    config.size = 72
    # Steps of 4 degrees put no view on the edge between two bins.
    config.z.update(objects=10, views=90, test_views=90)
    config.so3.update(objects=4, views=540, test_views=100, regimes=("rotation",))
    config.study.update(epochs=20, batch_size=32, width=32)
    return config
