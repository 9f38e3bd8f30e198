"""KML output for Google Earth, in longitude and latitude.

It is serialized by lxml. GDAL's LIBKML driver does not escape text that contains a CDATA marker, and turns a field
named `description` into HTML.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from lxml import etree
from lxml.builder import E

from ossd_jax.files import write_atomically
from ossd_jax.formats.detections.ogr_layers import Fields, build_fields, build_vehicle_fields
from ossd_jax.formats.detections.registry import VEHICLE_LAYER, ZONE_LAYER, get_zones_path
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.detections.run_metadata import write_metadata_sidecar
from ossd_jax.formats.detections.vehicle_table import compute_vehicle_corners
from ossd_jax.formats.detections.zone_counts import get_zone_names
from ossd_jax.formats.georeference import LONLAT
from ossd_jax.formats.vector_layers import Polygons
from ossd_jax.imaging.drawing import CLASS_COLOURS, Colour

_NAMESPACE = "http://www.opengis.net/kml/2.2"
_INVALID_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ZONE_COLOUR = (255, 255, 255)
_SCHEMA_ID = "fields"


def _format_text(value: object) -> str:
    return _INVALID_XML.sub("\ufffd", value) if isinstance(value, str) else str(value).lower()


def _get_field_type(field: np.ndarray) -> str:
    if field.dtype.kind == "i" and np.abs(field).max() < 2**31:
        return "int"
    return {"f": "double", "b": "bool"}.get(field.dtype.kind, "string")


def _create_style(index: int, colour: Colour) -> Any:
    """Returns an outline with a faint fill. With no style, a polygon is opaque and hides the imagery."""
    bgr = bytes(reversed(colour)).hex()
    outline = E.LineStyle(E.color(f"ff{bgr}"), E.width("2"))
    return E.Style(outline, E.PolyStyle(E.color(f"20{bgr}")), id=f"style{index}")


def _create_polygon(rings: Sequence[Iterable[Sequence[float]]]) -> Any:
    """Returns the element for `rings`, of which all but the first are holes."""
    polygon = etree.Element("Polygon")
    for index, ring in enumerate(rings):
        boundary = etree.SubElement(polygon, "innerBoundaryIs" if index else "outerBoundaryIs")
        coordinates = etree.SubElement(etree.SubElement(boundary, "LinearRing"), "coordinates")
        coordinates.text = " ".join(f"{longitude:.8f},{latitude:.8f}" for longitude, latitude in ring)
    return polygon


def _generate_data_elements(fields: Fields) -> Iterator[Any]:
    names = list(map(_format_text, fields))
    for values in zip(*(field.tolist() for field in fields.values()), strict=True):
        extended_data = etree.Element("ExtendedData")
        schema_data = etree.SubElement(extended_data, "SchemaData", schemaUrl=f"#{_SCHEMA_ID}")
        for name, value in zip(names, values, strict=True):
            if value is not None:
                etree.SubElement(schema_data, "SimpleData", name=name).text = _format_text(value)
        yield extended_data


def _write_document(
    path: Path, layer: str, placemarks: Iterable[Any], fields: Fields, colours: Sequence[Colour]
) -> None:
    schema_fields = [
        E.SimpleField(name=_format_text(name), type=_get_field_type(field)) for name, field in fields.items()
    ]
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        etree.xmlfile(file, encoding="utf-8") as writer,
    ):
        writer.write_declaration()
        with writer.element("kml", xmlns=_NAMESPACE), writer.element("Document"):
            writer.write(*(_create_style(index, colour) for index, colour in enumerate(colours)))
            writer.write(E.Schema(*schema_fields, name=layer, id=_SCHEMA_ID))
            with writer.element("Folder"):
                writer.write(E.name(layer))
                for placemark in placemarks:
                    writer.write("\n", placemark)


def _write_vehicles(path: Path, results: DetectionResults) -> None:
    fields = build_vehicle_fields(results)
    style_indices = np.concatenate([image.detections.classes for image in results.images]) % len(CLASS_COLOURS)
    rings = compute_vehicle_corners(results, LONLAT)[:, [0, 1, 2, 3, 0]]
    placemarks = (
        E.Placemark(E.styleUrl(f"#style{style_index}"), data, _create_polygon([ring.tolist()]))
        for style_index, data, ring in zip(style_indices, _generate_data_elements(fields), rings, strict=True)
    )
    _write_document(path, VEHICLE_LAYER, placemarks, fields, CLASS_COLOURS)


def _create_zone_geometry(shape: shapely.Geometry) -> Any:
    parts = shapely.get_parts(shapely.orient_polygons(shape))
    return E.MultiGeometry(*(_create_polygon([ring.coords for ring in shapely.get_rings(part)]) for part in parts))


def _write_zones(path: Path, zones: Polygons) -> None:
    fields = build_fields(zones.attributes)
    placemarks = (
        E.Placemark(E.name(_format_text(name)), E.styleUrl("#style0"), data, _create_zone_geometry(shape))
        for name, data, shape in zip(get_zone_names(zones), _generate_data_elements(fields), zones.shapes, strict=True)
    )
    _write_document(path, ZONE_LAYER, placemarks, fields, [_ZONE_COLOUR])


def write_results(path: Path, results: DetectionResults) -> None:
    """Writes the vehicles of `results` to `path`, with sidecars for the run metadata and any zone counts."""
    _write_vehicles(path, results)
    write_metadata_sidecar(path, results)
    if results.zones is not None:
        _write_zones(get_zones_path(path), results.zones)
