"""Backbones, detection heads, prior boxes and the box coder."""
