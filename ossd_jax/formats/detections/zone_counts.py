"""Counted zones, and the attributes of a zone that have a meaning: its name and its capacity."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.vector_layers import Polygons

if TYPE_CHECKING:
    from jaxtyping import Float

_NAME_FIELDS = ("name", "zone", "zone_name", "label", "title")


@dataclasses.dataclass(frozen=True, eq=False)
class ZoneCounts(Polygons):
    """Zones with their counts among the attributes, and what a writer needs to count them again."""

    source_fields: tuple[str, ...]
    """The attributes that came from the zone layer. The others were computed."""
    searched_m2: Float[np.ndarray, " zones"]
    """The searched area of each zone, or 0 if its counts are undefined."""
    image_names: Sequence[str | None] | None = None
    """If images overlap and were not deduplicated, the one image whose vehicles each row counts."""


def get_source_fields(zones: Polygons) -> Sequence[str]:
    """Returns the names of the attributes of `zones` that came from the zone layer."""
    return zones.source_fields if isinstance(zones, ZoneCounts) else list(zones.attributes)


def _find_field(zones: Polygons, names: Sequence[str]) -> str | None:
    """Returns the source field that equals the earliest of `names`, ignoring letter case."""
    fields = {field.strip().lower(): field for field in get_source_fields(zones)}
    return next((fields[name.lower()] for name in names if name.lower() in fields), None)


def get_zone_names(zones: Polygons) -> list[str]:
    """Returns the name of each of `zones`: a name field, else the first text field, else `id`, else its number."""
    text_fields = [name for name in get_source_fields(zones) if any(type(v) is str for v in zones.attributes[name])]
    text_fields.sort(key=lambda name: "name" not in name.lower())
    field = _find_field(zones, [*_NAME_FIELDS, *(name.strip() for name in text_fields), "id"])
    values = [None] * len(zones) if field is None else zones.attributes[field]
    return [str(number if value in (None, "") else value) for number, value in enumerate(values, start=1)]


def _parse_capacity(value: object) -> float | None:
    try:
        capacity = float(str(value))
    except ValueError:
        return None
    return capacity if 0 < capacity < math.inf else None


def get_zone_capacities(zones: Polygons, field: str | None = None) -> list[float | None]:
    """Returns the capacity of each of `zones`, or None where it is not a positive number.

    `field` names the attribute, in any letter case, and must exist. By default it is `capacity`, if that exists.
    """
    capacity_field = _find_field(zones, [field or "capacity"])
    if capacity_field is not None:
        return [_parse_capacity(value) for value in zones.attributes[capacity_field]]
    if field:
        available = ", ".join(get_source_fields(zones)) or "none"
        raise InputError(f"capacity_field={field} is not a field of the zones; their fields are: {available}")
    return [None] * len(zones)
