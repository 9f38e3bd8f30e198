"""Rotated boxes, angle encodings, IoU, non-maximum suppression (NMS) and geographic polygons."""
