"""GeoJSON output (RFC 7946): longitude and latitude, with anticlockwise exterior rings."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ossd_jax.files import write_atomically
from ossd_jax.formats.detections.qgis import write_style_sidecars
from ossd_jax.formats.detections.registry import get_zones_path
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.detections.run_metadata import encode_run_metadata
from ossd_jax.formats.detections.vehicle_table import build_vehicle_columns, compute_vehicle_corners
from ossd_jax.formats.geojson_features import ID_FIELDS
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.run_document import METADATA_KEY

Feature = dict[str, Any]
"""The members of a GeoJSON Feature, except `type`."""


def _generate_vehicle_features(results: DetectionResults) -> Iterator[Feature]:
    columns = build_vehicle_columns(results)
    rings = compute_vehicle_corners(results, LONLAT)[:, [0, 1, 2, 3, 0]].round(8)
    for ring, *values in zip(rings, *columns.values(), strict=True):
        properties = dict(zip(columns, values, strict=True))
        yield {"properties": properties, "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]}}


def _find_id_field(columns: dict[str, list[Any]]) -> str | None:
    """Returns the attribute that holds feature ids, if they are unique strings or integers."""
    field = next((name for name in reversed(ID_FIELDS) if name in columns), None)
    ids = [value for value in columns[field] if value is not None] if field else []
    return field if all(type(value) in (str, int) for value in ids) and len(set(ids)) == len(ids) else None


def _generate_zone_features(results: DetectionResults) -> Iterator[Feature]:
    import shapely

    assert results.zones is not None
    columns = results.zones.attributes
    id_field = _find_id_field(columns)
    for shape, *values in zip(shapely.orient_polygons(results.zones.shapes), *columns.values(), strict=True):
        properties = dict(zip(columns, values, strict=True))
        feature_id = properties[id_field] if id_field else None
        id_member = {} if feature_id is None else {"id": feature_id}
        yield {**id_member, "properties": properties, "geometry": shape.__geo_interface__}


def _convert_value(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def write_features(path: Path, features: Iterable[Feature], *, metadata: str | None = None) -> None:
    """Writes `features` to `path` atomically, one per line. `metadata` is the JSON text of the run metadata."""
    encode = msgspec.json.Encoder(enc_hook=_convert_value).encode
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        for index, feature in enumerate(features):
            file.write((b",\n" if index else b"\n") + encode({"type": "Feature", **feature}))
        metadata_member = f',"{METADATA_KEY}":{metadata}' if metadata else ""
        file.write(f"\n]{metadata_member}}}\n".encode())


def write_results(path: Path, results: DetectionResults) -> None:
    """Writes the vehicles of `results` to `path`, with sidecars for the QGIS style and any zone counts."""
    write_features(path, _generate_vehicle_features(results), metadata=encode_run_metadata(results, path))
    write_style_sidecars(path, results)
    if results.zones is not None:
        write_features(get_zones_path(path), _generate_zone_features(results))
