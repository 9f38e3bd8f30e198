"""Presentation of results. Nothing here computes a metric."""
