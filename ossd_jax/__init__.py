"""Vehicle detection in aerial images, as rotated boxes with headings."""

import importlib
from typing import TYPE_CHECKING, Any

from ossd_jax.version import __version__

if TYPE_CHECKING:
    from ossd_jax.analysis.counting import count_vehicles
    from ossd_jax.analysis.vehicle_results import VehicleResults
    from ossd_jax.errors import InputError
    from ossd_jax.geometry.iou_loss import paired_rotated_iou, rotated_diou_loss
    from ossd_jax.geometry.jax_ops import rotated_iou, rotated_nms
    from ossd_jax.inference.detector import Detector
    from ossd_jax.inference.scanning.api import detect_vehicles
    from ossd_jax.inference.scanning.comparison import compare_vehicles
    from ossd_jax.models.registry import register_backbone
    from ossd_jax.records import Detections
    from ossd_jax.tracking.pipeline import Tracks, track_vehicles

__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "Tracks",
    "VehicleResults",
    "__version__",
    "compare_vehicles",
    "count_vehicles",
    "detect_vehicles",
    "paired_rotated_iou",
    "register_backbone",
    "rotated_diou_loss",
    "rotated_iou",
    "rotated_nms",
    "track_vehicles",
]

# Loaded on first use, so that a command that needs no JAX does not wait for it.
_MODULE_BY_NAME = {
    "Detections": "records",
    "Detector": "inference.detector",
    "InputError": "errors",
    "Tracks": "tracking.pipeline",
    "VehicleResults": "analysis.vehicle_results",
    "compare_vehicles": "inference.scanning.comparison",
    "count_vehicles": "analysis.counting",
    "detect_vehicles": "inference.scanning.api",
    "paired_rotated_iou": "geometry.iou_loss",
    "register_backbone": "models.registry",
    "rotated_diou_loss": "geometry.iou_loss",
    "rotated_iou": "geometry.jax_ops",
    "rotated_nms": "geometry.jax_ops",
    "track_vehicles": "tracking.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
