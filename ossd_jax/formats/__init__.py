"""Rasters, label files and detection files: one module per format."""
