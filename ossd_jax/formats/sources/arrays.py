"""Arrays as in-memory GDAL datasets, so that bands, masks and georeferences work as they do for files."""

import warnings
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import ColorInterp

from ossd_jax.errors import InputError

_RGBA = (ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha)


def create_dataset(array: Any, *, transform: Any = None, crs: Any = None) -> rasterio.DatasetReader:
    """Returns an in-memory dataset that holds a copy of `array`.

    Args:
        array: Integers or floats of shape (height, width), (height, width, bands) or (bands, height, width). The
            shorter of the first and last axes is the band axis. A pixel that is masked in all bands is nodata.
        transform: The affine transform from pixels to `crs`, if the array is georeferenced.
        crs: The coordinate system, in any form that rasterio accepts.
    """
    planes = np.asanyarray(array)
    if planes.dtype.kind not in "iuf" or planes.ndim not in (2, 3) or not planes.size:
        raise InputError(
            "an image array must hold integers or floats, with shape (height, width), (height, width, bands) or "
            f"(bands, height, width), got {planes.dtype} {planes.shape}"
        )
    if planes.ndim == 2:
        planes = planes[None]
    elif planes.shape[2] <= planes.shape[0]:
        planes = planes.transpose(2, 0, 1)
    dtype = np.dtype(np.float32) if planes.dtype == np.float16 else planes.dtype.newbyteorder("=")
    band_count, height, width = planes.shape
    profile = {"width": width, "height": height, "count": band_count, "dtype": dtype.name}
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        dataset = rasterio.open("array", "w+", driver="MEM", transform=transform, crs=crs, **profile)
    for band, plane in enumerate(np.ma.getdata(planes), start=1):
        dataset.write(np.asarray(plane, dtype), band)
    if band_count == len(_RGBA):
        dataset.colorinterp = _RGBA  # The reader tells alpha from infrared by its values.
    if np.ma.is_masked(planes):
        dataset.write_mask(~np.ma.getmaskarray(planes).all(axis=0))
    return dataset
