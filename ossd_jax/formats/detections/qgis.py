"""QGIS styles: vehicles as outlines with an arrowhead at the front, and zones coloured by density."""

import html
import itertools
import re
import string
from pathlib import Path

from ossd_jax.files import write_atomically
from ossd_jax.formats.detections.registry import get_zones_path
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.vector_layers import Polygons
from ossd_jax.imaging.drawing import MIN_ARROWHEAD_FRONT_SCORE

DENSITY_BREAKS = (0, 10, 25, 50, 100, 200)
"""The lower limit of each class, in vehicles per hectare. They are fixed, so that two maps can be compared."""
DENSITY_COLOURS = ("255,255,178", "254,217,118", "254,178,76", "253,141,60", "240,59,32", "189,0,38")
"""ColorBrewer's YlOrRd."""
_UNSEARCHED_COLOUR = "150,150,150"
_ASSETS = Path(__file__).with_name("assets")


def _fill_template(name: str, /, **values: object) -> str:
    # safe_substitute keeps QGIS's own variables, such as $geometry.
    return string.Template((_ASSETS / name).read_text(encoding="utf-8")).safe_substitute(values)


def create_vehicle_style() -> str:
    """Returns the QML document for a vehicle layer in any format."""
    return _fill_template("vehicles.qml", min_front_score=MIN_ARROWHEAD_FRONT_SCORE)


def _find_computed_field(zones: Polygons, name: str) -> str | None:
    """Returns the field that holds `name`, which has trailing underscores if the zones had such a field already."""
    return next((field for field in reversed(zones.attributes) if re.fullmatch(f"{name}_*", field)), None)


def create_zone_style(zones: Polygons) -> str | None:
    """Returns the QML document for `zones` in any format, or None if they have no density."""
    density_field = _find_computed_field(zones, "vehicles_per_ha")
    if density_field is None:
        return None
    # Outputs with one stem share a style, and a shapefile's field names have ten characters.
    density = f"coalesce(attribute('{density_field}'), attribute('{density_field[:10]}'))"
    classes = [
        (f"{density} >= {low} AND {density} < {high}", f"{low} to {high} vehicles per ha")
        for low, high in itertools.pairwise(DENSITY_BREAKS)
    ]
    classes.append((f"{density} >= {DENSITY_BREAKS[-1]}", f"{DENSITY_BREAKS[-1]} or more vehicles per ha"))
    classes.append((f"{density} IS NULL", "not searched"))
    rules = [
        f'<rule key="{index}" symbol="{index}" filter="{html.escape(condition)}" label="{label}"/>'
        for index, (condition, label) in enumerate(classes)
    ]
    symbols = [
        _fill_template("zone_symbol.xml", name=index, colour=colour)
        for index, colour in enumerate((*DENSITY_COLOURS, _UNSEARCHED_COLOUR))
    ]
    count_field = _find_computed_field(zones, "vehicles")
    return _fill_template("zones.qml", rules="\n".join(rules), symbols="".join(symbols), count_field=count_field)


def _write_style_sidecar(layer_path: Path, style: str) -> None:
    style_path = layer_path.with_suffix(".qml")
    if not style_path.exists():
        with write_atomically(style_path) as temporary_path:
            temporary_path.write_text(style, encoding="utf-8")


def write_style_sidecars(path: Path, results: DetectionResults) -> None:
    """Writes the `.qml` files that QGIS loads with the output `path` and with its zone sidecar, if `results` has zones.

    An existing style may be the user's, so it is kept.
    """
    _write_style_sidecar(path, create_vehicle_style())
    if results.zones is not None and (style := create_zone_style(results.zones)):
        _write_style_sidecar(get_zones_path(path), style)
