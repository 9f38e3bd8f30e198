"""Raster readers, which return any image file as 8-bit RGB."""
