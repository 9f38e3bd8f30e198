"""What `detect_vehicles` returns: vehicles and zone counts, as tables, files and images."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from ossd_jax.errors import InputError
from ossd_jax.formats.detections import crops, overlay
from ossd_jax.formats.detections.registry import write_result_files
from ossd_jax.formats.detections.results import DetectionResults, ImageResult
from ossd_jax.formats.overwrite import OutputPolicy

if TYPE_CHECKING:
    import geopandas
    import numpy as np
    from jaxtyping import UInt8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class VehicleResults:
    """The vehicles of one run. `len` gives their number.

    Attributes:
        detection_results: Each vehicle once, by image, and the zone counts.
        unmerged_results: Every vehicle that each image shows, if that differs because images overlap.
        producer: The command whose unmodified outputs `to_file` may replace.
        input_paths: The files that were read, which `to_file` never replaces.
        output_paths: The files and directories that the run wrote.
        warnings: One line for each assumption that was made, such as an estimated GSD.
        errors: One line for each input that was skipped.
        resumed_window_count: How many windows came from the journal of an interrupted run.
    """

    detection_results: DetectionResults
    _: dataclasses.KW_ONLY
    unmerged_results: DetectionResults | None = None
    producer: str = "detect"
    input_paths: Sequence[Path] = ()
    output_paths: Sequence[Path] = ()
    warnings: Sequence[str] = ()
    errors: Sequence[str] = ()
    resumed_window_count: int = 0

    def __len__(self) -> int:
        return sum(len(image.detections) for image in self.detection_results.images)

    def __repr__(self) -> str:
        zone_count = len(self.detection_results.zones or ())
        counts = f"vehicles={len(self)}, images={len(self.image_names)}, zones={zone_count}, errors={len(self.errors)}"
        return f"{type(self).__name__}({counts})"

    @property
    def image_names(self) -> list[str]:
        """The name of each image that was searched, as in the column `image`."""
        return [image.entry.name for image in self.detection_results.images]

    def to_geodataframe(self) -> geopandas.GeoDataFrame:
        """Returns one row per vehicle, with the columns of the detection table and its box as a polygon.

        The CRS is that of the first georeferenced image. If there is none, the polygons are in pixels.
        """
        from ossd_jax.formats.detections.dataframes import create_vehicle_geodataframe

        return create_vehicle_geodataframe(self.detection_results)

    def to_zone_table(self) -> geopandas.GeoDataFrame:
        """Returns one row per zone, with its own fields, its counts and its density, in the CRS of the vehicles."""
        from ossd_jax.formats.detections.dataframes import create_zone_geodataframe
        from ossd_jax.formats.detections.vehicle_table import get_layer_crs

        if self.detection_results.zones is None:
            raise InputError("the results have no zone table, because zones was not given")
        return create_zone_geodataframe(self.detection_results.zones, get_layer_crs(self.detection_results))

    def to_file(
        self, path: str | os.PathLike[str], *, format: str | None = None, overwrite: bool = False
    ) -> list[Path]:
        """Writes the results as `ossd detect` does, and returns the paths of the vehicles and of any zone sidecar.

        Args:
            path: The output. Its extension selects the format.
            format: The name of a label format to write instead. Labels hold no zone counts.
            overwrite: Whether to replace a file that ossd did not write, or that was edited since.
        """
        output_path = Path(path).expanduser()
        policy = OutputPolicy(self.producer, inputs=self.input_paths, overwrite=overwrite)
        if format is None:
            return write_result_files([output_path], self.detection_results, policy)
        from ossd_jax.formats.detections.prelabels import write_prelabels

        write_prelabels(output_path, self.unmerged_results or self.detection_results, format=format, policy=policy)
        return [output_path]

    def _select_image(self, image: int | str) -> ImageResult:
        images = (self.unmerged_results or self.detection_results).images
        if isinstance(image, int) and -len(images) <= image < len(images):
            return images[image]
        if str(image) in self.image_names:
            return images[self.image_names.index(str(image))]
        raise InputError(f"image must be one of image_names or an index below {len(images)}, got {image!r}")

    def plot_overlay(self, image: int | str = 0, *, max_size: int = 2048) -> Image.Image:
        """Returns an image with its vehicles drawn on it. A notebook displays it; it also has `show` and `save`.

        Args:
            image: An index into `image_names`, or one of them.
            max_size: The limit on the width and height in pixels. A larger image is downsampled by a power of two.
        """
        if max_size < 1:
            raise InputError(f"max_size must be a positive number of pixels, got {max_size}")
        return Image.fromarray(overlay.draw_overlay(self._select_image(image), max_size=max_size))

    def extract_crops(self, *, margin: float = crops.DEFAULT_MARGIN) -> list[UInt8[np.ndarray, "height width 3"]]:
        """Returns an RGB crop for each row of `to_geodataframe`, at full resolution, with the front to the right.

        Args:
            margin: The context on each side of a vehicle, as a fraction of its width.
        """
        if not 0 <= margin <= crops.MAX_MARGIN:
            raise InputError(f"margin must be from 0 to {crops.MAX_MARGIN}, got {margin:g}")
        images = self.detection_results.images
        ordered_crops = []
        for image in images:
            crop_by_index = dict(crops.generate_crops(image, images, margin=margin))
            ordered_crops += [crop_by_index[index] for index in range(len(crop_by_index))]
        return ordered_crops
