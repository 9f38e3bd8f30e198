"""Tiled inference on image files of any size: from input paths to detection results."""

from ossd_jax.inference.scanning.scanner import detect_in_file

__all__ = ["detect_in_file"]
