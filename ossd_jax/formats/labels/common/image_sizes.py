"""The size of a labelled image, for formats whose coordinates are fractions of it."""

from pathlib import Path

from ossd_jax.errors import InputError
from ossd_jax.formats.image_list import is_file
from ossd_jax.formats.rasters.images import read_image_size
from ossd_jax.records import ImageEntry


def get_image_size(entry: ImageEntry, *, required_by: Path) -> tuple[int, int]:
    """Returns the (width, height) of `entry` from its labels or its file. An error names the path `required_by`."""
    if entry.size:
        return entry.size
    if not is_file(entry.path):
        raise InputError(f"{required_by}: this format needs the size of the image {entry.name}, which was not found")
    return read_image_size(entry.path)


def describe_size_mismatch(entry: ImageEntry, size: tuple[int, int]) -> str | None:
    """Returns a message if the labels of `entry` state a size other than the image's actual `size`, else None."""
    if entry.size is None or entry.size == size:
        return None
    return "is {} x {}, but its labels were drawn on {} x {}; it was resized or rotated".format(*size, *entry.size)
