"""The detection table: image,x,y,length,width,angle,score,class,front_score, in image pixel coordinates."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ossd_jax.formats.detections.registry import get_zones_path
from ossd_jax.formats.detections.results import DetectionResults, create_unique_name
from ossd_jax.formats.detections.vehicle_table import (
    COLUMNS,
    GROUND_COLUMNS,
    build_detection_columns,
    build_vehicle_columns,
    format_attribute,
)
from ossd_jax.formats.labels.native_csv import BOX_COLUMNS, group_rows, parse_boxes, parse_classes
from ossd_jax.formats.text.csv_tables import escape_csv_formula, read_table, write_table
from ossd_jax.records import Detections

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class DetectionTable:
    """The content of a detection CSV file."""

    images: Mapping[str, Detections]
    """Keyed by the name in the `image` column."""
    class_names: tuple[str, ...]


def write_detections(
    path: Path,
    images: Mapping[str, Detections],
    class_names: Sequence[str],
    ground_boxes: Mapping[str, Float[np.ndarray, "_ 5"]] | None = None,
) -> None:
    """Writes a detection table.

    Args:
        path: The CSV file.
        images: The detections, keyed by image name.
        class_names: The name of each class index.
        ground_boxes: The results of `Georeference.places`, keyed by image name. They add `GROUND_COLUMNS`, which are
            empty for an image that has no entry.
    """
    header = COLUMNS + GROUND_COLUMNS if ground_boxes else COLUMNS
    escaped_class_names = [escape_csv_formula(name) for name in class_names]

    def generate_rows() -> Iterator[Sequence[object]]:
        for name, detections in images.items():
            columns = build_detection_columns(detections, escaped_class_names, (ground_boxes or {}).get(name))
            columns["image"] = [escape_csv_formula(name)] * len(detections)
            yield from zip(*(columns.get(column, [""] * len(detections)) for column in header), strict=True)

    write_table(path, header, generate_rows())


def read_detections(path: Path) -> DetectionTable:
    """Reads the detection table at `path`. The columns `class` and `front_score` are optional."""
    table = read_table(path, ["image", *BOX_COLUMNS, "score"])
    classes, class_names = parse_classes(table)
    detections = Detections(
        boxes=parse_boxes(table),
        scores=table.parse_numbers("score"),
        classes=classes,
        front_scores=table.parse_numbers("front_score", 0.5),
    )
    rows_by_image = group_rows(table.get_strings("image"))
    return DetectionTable({name: detections[rows] for name, rows in rows_by_image.items()}, class_names)


def _format_cell(value: object) -> object:
    return escape_csv_formula(format_attribute(value)) if isinstance(value, str | list | dict) else value


def _write_zones(path: Path, columns: Mapping[str, Sequence[object]], zone_count: int) -> None:
    header = [create_unique_name("zone", columns), *map(escape_csv_formula, columns)]
    cells = [map(_format_cell, column) for column in columns.values()]
    write_table(path, header, zip(range(1, zone_count + 1), *cells, strict=True))


def _format_column(values: Sequence[object]) -> Iterable[object]:
    is_numeric = set(map(type, values)) <= {float, int, type(None)}
    return values if is_numeric else map(_format_cell, values)


def write_results(path: Path, results: DetectionResults) -> None:
    """Writes the detections of `results` to `path`, with sidecars for the run metadata and any zone counts."""
    columns = build_vehicle_columns(results)
    write_table(path, list(map(escape_csv_formula, columns)), zip(*map(_format_column, columns.values()), strict=True))
    if any(image.has_ground_boxes for image in results.images):
        from ossd_jax.formats.detections.run_metadata import write_metadata_sidecar

        write_metadata_sidecar(path, results)
    if results.zones is not None:
        _write_zones(get_zones_path(path), results.zones.attributes, len(results.zones))
