"""The zones of the page: their outlines, their attributes, and which vehicles each one counts."""

from collections.abc import Sequence
from typing import Any

import shapely

from ossd_jax.formats.detections.results import DetectionResults, create_unique_name
from ossd_jax.formats.detections.vehicle_table import concatenate_ground_boxes
from ossd_jax.formats.detections.webmap.plane import DECIMALS, GroundPlane, encode_rings
from ossd_jax.formats.detections.zone_counts import (
    ZoneCounts,
    get_source_fields,
    get_zone_capacities,
    get_zone_names,
)
from ossd_jax.formats.vector_layers import Polygons, Shapes
from ossd_jax.geometry.geographic import normalize_polygons, wrap_longitudes

_COMPARISON_FIELDS = ("before", "after", "arrived", "departed", "stayed")


def _find_computed_fields(zones: Polygons, names: Sequence[str]) -> list[str | None]:
    """Returns the computed attribute for each of `names`, which `create_unique_name` may have extended."""
    source_fields = get_source_fields(zones) if isinstance(zones, ZoneCounts) else ()
    candidates = [field for field in zones.attributes if field not in source_fields]
    fields = []
    for name in names:
        field = next((field for field in candidates if field.rstrip("_") == name.rstrip("_")), None)
        candidates = [candidate for candidate in candidates if candidate != field]
        fields.append(field)
    return fields


def _get_computed_values(zones: Polygons, name: str) -> list[Any]:
    (field,) = _find_computed_fields(zones, [name])
    return [None] * len(zones) if field is None else zones.attributes[field]


def _encode_table(
    zones: Polygons, class_names: Sequence[str], *, is_comparison: bool, has_capacity: bool
) -> dict[str, Any]:
    """Returns the columns of the zone CSV file, and which of them the page shows or recomputes."""
    fields = {create_unique_name("zone", zones.attributes): list(range(1, len(zones) + 1)), **zones.attributes}
    table = {"fields": fields, "fieldNames": list(fields), "sourceFields": get_source_fields(zones)}
    if is_comparison:
        pairs = zip(_COMPARISON_FIELDS, _find_computed_fields(zones, _COMPARISON_FIELDS), strict=True)
        return table | {"comparisonFields": {name: field for name, field in pairs if field}}
    names = ["vehicles", *class_names, "vehicles_per_ha", "occupancy"]
    vehicles, *classes, density, occupancy = _find_computed_fields(zones, names)
    if has_capacity and occupancy is None:
        occupancy = create_unique_name("occupancy", fields)
        table["fieldNames"] = [*fields, occupancy]
    live_fields = {"vehicles": vehicles, "classes": classes, "density": density, "occupancy": occupancy}
    return table | {"liveFields": live_fields}


def _get_image_indices(results: DetectionResults, zones: Polygons) -> list[int | None]:
    """Returns the one image that each of `zones` counts: None for all images, and -1 for no image."""
    if not isinstance(zones, ZoneCounts) or zones.image_names is None:
        return [None] * len(zones)
    indices: dict[str | None, int] = {image.entry.name: index for index, image in enumerate(results.images)}
    return [indices.get(name, -1) for name in zones.image_names]


def _assign_vehicles(results: DetectionResults, shapes: Shapes, image_indices: Sequence[int | None]) -> list[list[int]]:
    """Returns the zones that count each vehicle, by the same test as the other output formats."""
    longitudes, latitudes = concatenate_ground_boxes(results)[:, :2].T
    vehicle_images = [index for index, image in enumerate(results.images) for _ in range(len(image.detections))]
    pairs = shapely.STRtree(shapely.points(wrap_longitudes(longitudes), latitudes)).query(shapes, "intersects")
    zone_indices: list[list[int]] = [[] for _ in vehicle_images]
    for zone_index, vehicle_index in zip(*pairs.tolist(), strict=True):
        if image_indices[zone_index] in (None, vehicle_images[vehicle_index]):
            zone_indices[vehicle_index].append(zone_index)
    return zone_indices


def _encode_shape(shape: shapely.Geometry) -> dict[str, Any]:
    if shape is None or shape.is_empty:
        return {"rings": [], "bounds": None, "labelPoint": None}
    label_point = shapely.get_coordinates(shapely.point_on_surface(shape))[0]
    return {
        "rings": encode_rings(shape),
        "bounds": shapely.bounds(shape).round(DECIMALS).tolist(),
        "labelPoint": label_point.round(DECIMALS).tolist(),
    }


def encode_zones(results: DetectionResults, plane: GroundPlane, *, is_comparison: bool) -> dict[str, Any]:
    """Returns the page's data for `results.zones` on `plane`. If `is_comparison`, the page does not recount them."""
    zones = results.zones
    assert zones is not None
    shapes = normalize_polygons(zones.shapes)
    image_indices = _get_image_indices(results, zones)
    columns: dict[str, Sequence[Any]] = {
        "name": get_zone_names(zones),
        "capacity": get_zone_capacities(zones, results.capacity_field),
        "searchedM2": zones.searched_m2.tolist() if isinstance(zones, ZoneCounts) else [0] * len(zones),
        "searchedFraction": _get_computed_values(zones, "searched_share"),
        "isSearched": [count is not None for count in _get_computed_values(zones, "vehicles")],
        "imageIndex": image_indices,
    }
    records = [
        {name: values[index] for name, values in columns.items()} | _encode_shape(shape)
        for index, shape in enumerate(plane.project_shapes(shapes))
    ]
    has_capacity = any(columns["capacity"])
    return {
        "zones": records,
        "zoneTable": _encode_table(zones, results.class_names, is_comparison=is_comparison, has_capacity=has_capacity),
        "vehicleZones": _assign_vehicles(results, shapes, image_indices),
    }
