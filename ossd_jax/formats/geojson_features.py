"""A GeoJSON file's properties and feature ids, exactly as stored.

OGR's reader drops numeric ids, coerces a property to one type, reformats text that looks like a date, and skips
features whose `type` is not spelt `Feature`. It is also slow. So it is given only the geometries that are not
quadrilaterals.
"""

import contextlib
import itertools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ossd_jax.errors import InputError
from ossd_jax.formats.text.text_files import read_bytes

ID_FIELDS = ("id", "feature_id")
"""The attribute that holds feature ids: the first, or the second if a property named `id` has other values."""


class GeoJsonContent(NamedTuple):
    """A GeoJSON file, split for OGR."""

    geometry_document: bytes
    """A FeatureCollection with the file's CRS, the geometries that are not `is_quad`, and no properties."""
    is_quad: NDArray[np.bool_]
    quad_rings: NDArray[np.float64]
    """[quads, 5, 2]"""
    attributes: dict[str, list[Any]]


def _decode_json(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # The slower parser accepts a byte-order mark, NaN and control characters, which GIS programs write.
        return json.loads(data, strict=False, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)


def _parse_finite_float(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None


def _parse_features(path: Path) -> tuple[dict[str, Any], list[Any]] | None:
    try:
        document = _decode_json(read_bytes(path))
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict):
        return None
    document = _lowercase_keys(document)
    match str(document.get("type")).lower():
        case "feature":
            return document, [document]
        case "featurecollection" if isinstance(document.get("features"), list):
            return document, document["features"]
    return None


def _lowercase_keys(members: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in members.items()}


def _collect_attributes(features: list[dict[str, Any]]) -> dict[str, list[Any]]:
    rows = [feature.get("properties") or {} for feature in features]
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    values = [value for row in rows for value in map(row.get, names)]
    attributes = {name: values[index :: len(names)] for index, name in enumerate(names)}
    ids = [feature.get("id") for feature in features]
    if all(value is None for value in ids):
        return attributes
    id_field = next((name for name in ID_FIELDS if attributes.get(name, ids) == ids), f"{ID_FIELDS[-1]}_")
    return {id_field: ids, **attributes}


def _get_quad_ring(geometry: Any) -> list[Any] | None:
    match geometry:
        case {"type": "Polygon", "coordinates": [[first, _, _, _, last] as ring]} if first == last:
            return ring
    return None


def _extract_quads(geometries: list[Any]) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Returns `GeoJsonContent.is_quad` and `quad_rings`. If any ring is malformed, OGR reads them all."""
    rings = [_get_quad_ring(geometry) for geometry in geometries]
    with contextlib.suppress(ValueError):
        points = np.array([ring for ring in rings if ring])
        if points.dtype.kind in "fi" and points.ndim == 3 and points.shape[2] >= 2:
            return np.array([bool(ring) for ring in rings]), points[..., :2].astype(float)
    return np.zeros(len(rings), bool), np.zeros((0, 5, 2))


def read_geojson_content(path: Path) -> GeoJsonContent | None:
    """Returns the features of `path`, or None if it is not a GeoJSON Feature or FeatureCollection."""
    if path.suffix.lower() not in (".geojson", ".json"):
        return None
    parsed = _parse_features(path)
    if parsed is None:
        return None
    document, members = parsed
    features = []
    for number, member in enumerate(members, start=1):
        feature = _lowercase_keys(member) if isinstance(member, dict) else None
        if feature is None or not isinstance(feature.get("properties") or {}, dict):
            raise InputError(f"{path}: feature {number} and its properties must be JSON objects")
        features.append(feature)
    is_quad, quad_rings = _extract_quads([feature.get("geometry") for feature in features])
    geometries = [{"type": "Feature", "geometry": features[row].get("geometry")} for row in np.flatnonzero(~is_quad)]
    crs = {"crs": document["crs"]} if "crs" in document else {}
    geometry_document = json.dumps({"type": "FeatureCollection", **crs, "features": geometries})
    return GeoJsonContent(geometry_document.encode(), is_quad, quad_rings, _collect_attributes(features))
