"""Detection of a label file's format from its first bytes."""

import re
from collections import Counter
from pathlib import Path

from ossd_jax.formats.labels.common.text_parser import is_box_line, is_header, is_number, split_fields
from ossd_jax.formats.labels.dota_task1 import PREFIX
from ossd_jax.formats.labels.yolo import YAML_SUFFIXES
from ossd_jax.formats.labels.yolo_shapes import MAX_COORDINATE
from ossd_jax.formats.text.csv_tables import parse_float

LAYER_SUFFIXES = (".geojson", ".gpkg", ".shp", ".fgb", ".kml", ".parquet", ".geoparquet")
_DIRECTORY_LAYER_SUFFIXES = LAYER_SUFFIXES[:4]
"""Image datasets often include flight plans as KML and metadata as Parquet, so those are read only if named."""
SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".samp", ".xml", ".json", *YAML_SUFFIXES, *_DIRECTORY_LAYER_SUFFIXES})
EMPTY = "empty"
"""An empty .txt file, which several formats use for an image with no vehicle."""
CORRUPT = "corrupt"
"""A .txt file with lines of numbers that fit no format."""

_HEAD_BYTE_COUNT = 2**16
_HEAD_LINE_COUNT = 30
_NATIVE_COLUMNS = {"image", "x", "y"}
_ZONE_SIDECAR_SUFFIX = ".zones"
_JSON_SIGNATURES = {
    "gis": re.compile(r'"type"\s*:\s*"Feature(Collection)?"'),
    "labelme": re.compile(r'^\s*\{.*?"(shapes"\s*:\s*\[|imagePath"\s*:|imageData"\s*:)', re.DOTALL),
    "label_studio": re.compile(r'"(from_name|was_cancelled|rectanglelabels)"\s*:|"data"\s*:\s*\{|"result"\s*:\s*\['),
    "coco": re.compile(r'^\s*\{.*?"(file_name|category_id|images|annotations)"\s*:', re.DOTALL),
    "ultralytics": re.compile(r'^\s*\[\s*\{(?=.*?"image_id"\s*:)(?=.*?"score"\s*:)', re.DOTALL),
}


def _detect_line_format(line: str) -> str | None:
    if is_header(line):
        return {"@": "dlr", "i": "dota", "g": "dota"}.get(line.strip()[0].lower())
    fields = split_fields(line)
    if not is_box_line(fields):
        return None
    if all(map(is_number, fields)):
        if all(abs(parse_float(field)) <= MAX_COORDINATE for field in fields[1:]):
            return "yolo_obb"
        return {9: "yolo_obb", 10: "dota", 14: "vedai", 15: "vedai"}.get(len(fields), CORRUPT)
    # A YOLO line with a trailing character must not be read as pixel coordinates and a class name.
    is_dota = len(fields) > 8 and all(map(is_number, fields[:8])) and not re.match(r"-?\d*[.,]\d", fields[8])
    return "dota" if is_dota and any(abs(parse_float(field)) > 1 for field in fields[1:8]) else CORRUPT


def _read_head(path: Path) -> str:
    with path.open("rb") as file:
        # Decoding is lenient so that a file in another encoding reaches its reader, which reports the encoding.
        return file.read(_HEAD_BYTE_COUNT).replace(b"\0", b"").decode("ascii", errors="ignore")


def _has_header(head: str, required_columns: set[str]) -> bool:
    return any(
        required_columns <= set(re.split(r"[\s,;|\"]+", line.lower())) for line in head.splitlines()[:_HEAD_LINE_COUNT]
    )


def _detect_text_format(path: Path, head: str) -> str | None:
    if path.name.lower().startswith(PREFIX.lower()):
        return "dota_task1"
    if not head.strip():
        return EMPTY
    line_counts: Counter[str] = Counter()
    for line in head.splitlines()[:_HEAD_LINE_COUNT]:
        format = _detect_line_format(line)
        if format:
            line_counts[format] += 1
            if format != CORRUPT and line_counts[format] == 2:
                return format
    if _has_header(head, _NATIVE_COLUMNS):
        return "csv"
    return next((format for format in line_counts if format != CORRUPT), CORRUPT if line_counts else None)


def detect_format(path: Path) -> str | None:
    """Returns the format of `path`: a key of `registry.FORMATS`, `EMPTY`, `CORRUPT`, or None if it has no labels."""
    suffix = path.suffix.lower()
    if path.stem.endswith(_ZONE_SIDECAR_SUFFIX) or path.name.endswith(".ossd.json"):  # Side files of `ossd detect`.
        return None
    if suffix in LAYER_SUFFIXES or ".gpkg:" in path.name:
        return "gis"
    if suffix == ".samp":
        return "dlr"
    head = _read_head(path)
    if suffix in YAML_SUFFIXES:
        keys = {line.partition(":")[0].strip(" \t\"'{") for line in head.lower().splitlines()}
        return "yolo_obb" if "names" in keys or ("train" in keys and keys & {"nc", "val"}) else None
    if suffix == ".xml":
        root = re.search(r"<annotation(s?)[\s>/]", head)
        return ("cvat" if root[1] else "rolabelimg") if root else None
    if suffix == ".json":
        # Label Studio's YOLO export has a notes.json with only categories. In COCO, they may fill the head.
        default = "coco" if '"categories"' in head and path.stat().st_size > _HEAD_BYTE_COUNT else None
        return next((name for name, signature in _JSON_SIGNATURES.items() if signature.search(head)), default)
    if suffix in (".csv", ".tsv"):
        return "csv" if _has_header(head, _NATIVE_COLUMNS) else None
    return _detect_text_format(path, head)


def is_vehicle_layer(path: Path) -> bool:
    """Returns whether `path` is named like a layer or is a table of vehicles, rather than imagery or an image list."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv") and path.is_file():
        return any(_has_header(_read_head(path), columns) for columns in (_NATIVE_COLUMNS, {"lon", "lat"}))
    return (suffix in (*LAYER_SUFFIXES, ".json") or ".gpkg:" in path.name.lower()) and not path.is_dir()
