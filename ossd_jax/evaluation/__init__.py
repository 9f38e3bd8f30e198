"""Matching of detections to ground truth, and metrics. `ossd_jax.reports` presents them."""
