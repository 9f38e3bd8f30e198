"""Synthetic aerial scenes with exact labels, drawn with NumPy and OpenCV.

The order of the random draws defines the scene of a seed. Changing it needs a new `SyntheticScenes` dataset version.
"""

from ossd_jax.scenes.layout import CLASS_NAMES
from ossd_jax.scenes.scene import draw_scene
from ossd_jax.scenes.vehicles import draw_vehicles
from ossd_jax.scenes.video import SyntheticVideo

__all__ = ["CLASS_NAMES", "SyntheticVideo", "draw_scene", "draw_vehicles"]
