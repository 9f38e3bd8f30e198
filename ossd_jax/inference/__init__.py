"""Weights files, tiling, the Detector and export."""
