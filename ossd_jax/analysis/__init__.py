"""Answers computed from detection results, independent of how the images were scanned."""
