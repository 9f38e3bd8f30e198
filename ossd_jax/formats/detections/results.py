"""Detection results, the input of every output writer."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ossd_jax.formats.georeference import Georeference
from ossd_jax.formats.rasters.base import Bands
from ossd_jax.imaging.radiometry import Normalization
from ossd_jax.imaging.windows import Window
from ossd_jax.records import Detections, ImageEntry

if TYPE_CHECKING:
    from jaxtyping import Float
    from shapely import Geometry

    from ossd_jax.formats.vector_layers import Polygons


@dataclasses.dataclass(frozen=True, eq=False)
class ImageResult:
    """The detections of one image, and how the image was read."""

    entry: ImageEntry
    detections: Detections
    searched_window: Window
    """The full image, or the bounds of the area of interest."""
    georeference: Georeference | None = None
    bands: Bands | None = None
    normalize: Normalization = True
    """Selects the tone curve of the detector's input, for overlays and maps."""
    searched_area: Geometry | None = None
    """For a georeferenced image, the ground that was searched: its extent within `--area`, less nodata and fill. It is
    in longitude and latitude, normalized by `geometry.geographic.normalize_polygons`."""
    attributes: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    """Further columns of the vehicle layer, such as `zone`: one built-in Python value, or None, per detection."""
    known_ground_boxes: Float[np.ndarray, "n 5"] | None = None
    """Replaces the computed `ground_boxes`, for vehicles that were read from a layer."""
    has_imagery: bool = True
    """False if the pixels cannot be read, as for a layer whose raster is elsewhere."""
    date: str | None = None
    """In a comparison, `before` or `after`."""

    def replace_attributes(self, attributes: Mapping[str, Sequence[Any]]) -> ImageResult:
        """Returns a copy that has `attributes`. Unlike `dataclasses.replace`, it keeps the cached `ground_boxes`."""
        image = copy.copy(self)
        object.__setattr__(image, "attributes", attributes)
        return image

    @property
    def has_ground_boxes(self) -> bool:
        """Whether the vehicles have a position on the ground."""
        return self.georeference is not None or self.known_ground_boxes is not None

    @functools.cached_property
    def ground_boxes(self) -> Float[np.ndarray, "n 5"]:
        """The boxes as (lon, lat, bearing, length_m, width_m); see `Georeference.places`."""
        if self.known_ground_boxes is not None:
            return self.known_ground_boxes
        assert self.georeference, "ground_boxes requires a georeference"
        return self.georeference.places(self.detections.boxes)


@dataclasses.dataclass(frozen=True, eq=False)
class DetectionResults:
    """The results of one run. `min_score` is the threshold that filtered the detections."""

    images: Sequence[ImageResult]
    class_names: tuple[str, ...]
    min_score: float = 0.0
    zones: Polygons | None = None
    """In longitude and latitude, with their counts among the attributes."""
    score_threshold: float | None = None
    """The model's default for `min_score`."""
    is_mosaic: bool = True
    """Whether a vehicle in the overlap of two images is reported once."""
    capacity_field: str | None = None
    """The field of `zones` that holds the number of parking spaces."""
    title: str | None = None
    """The heading of a map."""


def create_unique_name(name: str, existing_names: Iterable[str]) -> str:
    """Appends underscores to `name` until it is not in `existing_names`, ignoring letter case as GIS formats do."""
    lowercase_names = {text.lower() for text in existing_names}
    while name.lower() in lowercase_names:
        name += "_"
    return name
