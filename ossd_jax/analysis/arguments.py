"""The arguments that `count_vehicles` and `compare_vehicles` share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.detections.zone_counts import get_zone_capacities
from ossd_jax.formats.vector_layers import Polygons, read_zones
from ossd_jax.geometry.geographic import normalize_polygons

if TYPE_CHECKING:
    import geopandas

type PathArgument = str | os.PathLike[str]
type PolygonArgument = PathArgument | geopandas.GeoDataFrame | geopandas.GeoSeries


def list_paths(*arguments: object) -> list[Path]:
    """Returns those of `arguments` that are paths, with `~` expanded."""
    return [Path(argument).expanduser() for argument in arguments if isinstance(argument, str | os.PathLike)]


def validate_min_score(min_score: float | None) -> None:
    """Raises InputError unless `min_score` is None or from 0 to 1."""
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"min_score must be from 0 to 1, got {min_score:g}")


def _load_polygons(polygons: PolygonArgument, *, name: str) -> Polygons:
    if isinstance(polygons, str | os.PathLike):
        return read_zones(Path(polygons).expanduser())
    from ossd_jax.formats.detections.dataframes import convert_to_polygons

    return convert_to_polygons(polygons, name=name)


def load_zones(zones: PolygonArgument | None, *, capacity_field: str | None = None) -> Polygons | None:
    """Returns `zones` in longitude and latitude. They must have the field `capacity_field`, if it is given."""
    if zones is None:
        if capacity_field:
            raise InputError("capacity_field names a field of the zones, so it requires zones")
        return None
    polygons = _load_polygons(zones, name="zones")
    get_zone_capacities(polygons, capacity_field)
    return polygons


def load_area(area: PolygonArgument | None) -> shapely.Geometry | None:
    """Returns the normalized union of the polygons `area`."""
    return None if area is None else shapely.union_all(normalize_polygons(_load_polygons(area, name="area").shapes))
