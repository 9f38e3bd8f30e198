"""The HTML map: one offline file with the imagery, the vehicles, the zones and a review tool."""

from ossd_jax.formats.detections.webmap.page import write_results

__all__ = ["write_results"]
