"""Recognizes the outputs of release 0.1.0, which recorded no checksums, by their exact serialization.

A spreadsheet or GIS that saves a file changes the serialization. A deleted line does not, so `OutputPolicy` keeps a
backup of what is recognized here. The patterns must keep matching that release. They also allow the `zone` column and
the run metadata, so that current outputs stay replaceable after they were copied without their manifest.
"""

import mmap
import re
from pathlib import Path

from ossd_jax.formats import geopackage_tables

_TEXT = rb'(?:"(?:[^"]|"")*+"|[^",\r\n]*+)'
_FLOAT = rb"-?\d++(?:\.\d++|(?:\.\d++)?e-\d++)"
_DETECTION_CSV = (
    rb"image,x,y,length,width,angle,score,class,front_score(?:,lon,lat,bearing,length_m,width_m(,zone)?)?\n"
    rb"(?:%b(?:,%b){6},%b,%b(?:(?:,%b){5}|,{5})?(?(1),%b)\n)*+\Z" % (_TEXT, _FLOAT, _TEXT, _FLOAT, _FLOAT, _TEXT)
)
_ZONE_CSV = rb"zone_*,[^\r]*?,area_m2_*,searched_share_*,vehicles_per_ha_*\n"
_GEOJSON = (
    rb'\{"type":"FeatureCollection","features":\[\n'
    rb'(?:\{"type":"Feature","properties":\{(?=[^\n]*"(?:front_score|vehicles_per_ha)":)[^\n]*+\n)*+'
    rb'\](?:,"ossd_run":\{[^\n]*)?\}\n\Z'
)
_HTML = rb'<!doctype html>\r?\n<html lang="en">.{0,600}?'
# JFIF with no other metadata, then the start of the luminance quantization table at quality 90.
_OVERLAY_JPEG = rb"\xff\xd8\xff\xe0\x00\x10JFIF.{10}\xff\xdb\x00\x43\x00\x03\x02\x02\x03\x02\x02\x03\x03"
_PNG = rb"\x89PNG"

_PATTERNS = {
    "detect": {
        "*.csv": _DETECTION_CSV,
        "*.zones.csv": _ZONE_CSV,
        "*.geojson": _GEOJSON,
        "*.ossd.json": rb'\{"version":1,"class_names":',
        "*.html": _HTML + rb"img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'",
        "*.overlay.jpg": _OVERLAY_JPEG,
    },
    "demo": {"drawn_scene.png": _PNG + rb".{8}IHDR\x00\x00\x03\xc0\x00\x00\x02\x80"},
    "inspect": {"*.htm*": _HTML + rb"<title>Labels in "},
    "evaluate": {
        "*.html": _HTML + rb"<title>Evaluation</title>",
        "report.json": rb'\{\r?\n "(?=.*\n "models": \[)(?=.*\n "notes": \[)',
    },
    "export": {"*.onnx": rb'.{0,8}ossd-jax.*"?class_names'},
    "study": {
        "report.md": rb"# (?:Rotation study|Detector comparison)\r?\n",
        "results.csv": rb"(?:motion,representation|variant,seed),",
        "*.png": _PNG + rb".{0,80}Matplotlib",
    },
    "train": {"config.json": rb'\{\r?\n  "(?=.*\n  "dataset": )'},
}
_LAYER_FIELDS = {
    "vehicles": (
        r"fid,geom,image,x,y,length,width,angle,score,class,front_score,lon,lat,bearing,length_m,width_m(,zone)?"
    ),
    "vehicle_counts": r"fid_*,geom_*,.*,area_m2_*,searched_share_*,vehicles_per_ha_*",
}


def _is_legacy_layer(path: Path, layer: str) -> bool:
    if layer not in _LAYER_FIELDS or not geopackage_tables.is_geopackage(path):
        return False
    with geopackage_tables.open_read_only(path) as database:
        fields = [name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", [layer])]
        if not re.fullmatch(_LAYER_FIELDS[layer], ",".join(fields), re.DOTALL):
            return False
        # A deleted feature leaves a gap in the feature ids, and a drawn one has no score.
        counted = "score" if layer == "vehicles" else "*"
        (row_count,) = database.execute(f"SELECT count({counted}) FROM {layer}").fetchone()
        sequence = database.execute("SELECT seq FROM sqlite_sequence WHERE name = ?", [layer]).fetchone()
        return bool(row_count == (sequence[0] if sequence else 0))


def is_legacy_output(producer: str, path: Path, layer: str | None) -> bool:
    """Returns whether the non-empty file `path`, or its `layer`, is as `producer` serialized it in 0.1.0."""
    if layer:
        return producer == "detect" and _is_legacy_layer(path, layer)
    if producer == "train" and path.suffix == ".safetensors":
        return any(path.parent.glob("checkpoints/*[0-9]"))
    patterns = [regex for name, regex in _PATTERNS.get(producer, {}).items() if path.match(name, case_sensitive=False)]
    if not patterns:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(re.match(pattern, content, re.DOTALL) for pattern in patterns)
