"""Builds the data of the map, which `assets/payload.js` loads, and writes the page."""

from __future__ import annotations

import collections
import hashlib
import itertools
import json
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from ossd_jax.formats import webpage
from ossd_jax.formats.detections.results import DetectionResults
from ossd_jax.formats.detections.run_metadata import encode_run_metadata
from ossd_jax.formats.detections.vehicle_table import build_vehicle_columns
from ossd_jax.formats.detections.webmap.imagery import encode_tiles
from ossd_jax.formats.detections.webmap.plane import (
    DECIMALS,
    GroundPlane,
    Plane,
    compute_display_areas,
    create_plane,
    encode_rings,
    fit_pixel_polynomial,
    has_pixel_grid,
    project_searched_area,
)
from ossd_jax.formats.run_document import METADATA_KEY
from ossd_jax.imaging.drawing import CLASS_COLOURS, MIN_ARROWHEAD_FRONT_SCORE

if TYPE_CHECKING:
    from jaxtyping import Float

_ASSETS = Path(__file__).with_name("assets")
_CHANGE_COLOURS = {"arrived": (0, 229, 255), "departed": (255, 109, 0), "stayed": (240, 240, 240)}
_CHANGES_BY_DATE = {"before": ("departed", "stayed"), "after": ("arrived", "stayed")}


def _encode_categories(results: DetectionResults, *, is_comparison: bool) -> dict[str, Any]:
    """Returns the field that colours the vehicles, and its values."""
    colours = _CHANGE_COLOURS if is_comparison else dict(zip(results.class_names, itertools.cycle(CLASS_COLOURS)))
    return {
        "categoryField": "change" if is_comparison else "class",
        "categories": [{"name": name, "colour": f"rgb{colour}"} for name, colour in colours.items()],
    }


def _encode_vehicles(
    results: DetectionResults,
    boxes: Float[np.ndarray, "n 5"],
    columns: dict[str, list[Any]],
    *,
    is_comparison: bool,
) -> dict[str, Any]:
    """Returns the `boxes` in map coordinates, and the `columns` that the downloads reproduce."""
    categories = _encode_categories(results, is_comparison=is_comparison)
    category_field = categories["categoryField"]
    category_indices = {category["name"]: index for index, category in enumerate(categories["categories"])}
    vehicles = dict(zip(("x", "y", "length", "width"), boxes[:, :4].round(DECIMALS).T.tolist(), strict=True))
    vehicles["angle"] = boxes[:, 4].round(5).tolist()
    vehicles["category"] = [category_indices[name] for name in columns[category_field]]
    vehicle_counts = [len(image.detections) for image in results.images]
    vehicles["imageIndex"] = np.repeat(np.arange(len(vehicle_counts)), vehicle_counts).tolist()
    return categories | {
        "vehicles": vehicles,
        "fieldNames": list(columns),
        "fields": {name: values for name, values in columns.items() if name not in ("image", category_field)},
        # Rounding can put a score just below the threshold that it passed.
        "minScore": min([float(results.min_score), *(score for score in columns["score"] if score is not None)]),
        "minFrontScore": MIN_ARROWHEAD_FRONT_SCORE,
    }


def _encode_images(results: DetectionResults, plane: Plane, boxes: Float[np.ndarray, "n 5"]) -> dict[str, Any]:
    """Returns where each image was searched, and the bounds of those areas and of `boxes`."""
    areas = np.array([project_searched_area(plane, image) for image in results.images])
    display_areas = np.full(len(areas), None)
    for date in {image.date for image in results.images}:
        has_date = np.array([image.date == date for image in results.images])
        display_areas[has_date] = compute_display_areas(areas[has_date])
    radii = boxes[:, 2:3]
    points = np.concatenate([shapely.get_coordinates(areas), boxes[:, :2] - radii, boxes[:, :2] + radii])
    images = [
        {
            "name": image.entry.name,
            "date": image.date,
            "isOnGround": image.has_ground_boxes,
            "rings": None if area is None else encode_rings(area),
            "displayRings": None if display_area is None else encode_rings(display_area),
            "pixelPolynomial": fit_pixel_polynomial(plane, image) if has_pixel_grid(image) else None,
        }
        for image, area, display_area in zip(results.images, areas, display_areas, strict=True)
    ]
    bounds = np.concatenate([points.min(axis=0), points.max(axis=0)]).tolist() if len(points) else [0, 0, 100, 100]
    return {"images": images, "bounds": bounds}


def _encode_dates(results: DetectionResults, changes: list[str]) -> dict[str, Any]:
    """Returns a label and a vehicle count for each date of a comparison."""
    change_counts = collections.Counter(changes)
    dates = {}
    for date, date_changes in _CHANGES_BY_DATE.items():
        names = [PurePath(image.entry.name).name for image in results.images if image.date == date]
        label = names[0] if len(names) == 1 else f"{len(names)} images"
        dates[date] = {"label": label, "count": sum(change_counts[change] for change in date_changes)}
    return dates


def _build_data(path: Path, results: DetectionResults) -> dict[str, Any]:
    plane = create_plane(results.images)
    boxes = np.concatenate([plane.project_boxes(image) for image in results.images])
    columns = build_vehicle_columns(results)
    has_changes = "change" in columns and set(columns["change"]) <= _CHANGE_COLOURS.keys()
    is_comparison = has_changes and any(image.date for image in results.images)
    data: dict[str, Any] = {"fileStem": path.stem, "zones": [], "tiles": encode_tiles(results.images, plane)}
    data |= _encode_images(results, plane, boxes)
    data |= _encode_vehicles(results, boxes, columns, is_comparison=is_comparison)
    if is_comparison:
        data["dates"] = _encode_dates(results, columns["change"])
    if isinstance(plane, GroundPlane):
        data["origin"] = plane.origin
        data["metadata"] = {"member": METADATA_KEY, "value": json.loads(encode_run_metadata(results, path))}
        if results.zones is not None:
            from ossd_jax.formats.detections.webmap.zones import encode_zones  # OGR is slow to load.

            data |= encode_zones(results, plane, is_comparison=is_comparison)
    return data


def write_results(path: Path, results: DetectionResults) -> None:
    """Writes the map of `results` to `path`. It is a comparison if the images have dates and `change` attributes."""
    title = results.title or path.stem
    data = _build_data(path, results)
    # The browser stores edits under this id, so they can only be applied to the content that they were made on.
    data["id"] = hashlib.sha256(json.dumps([title, data], default=str).encode()).hexdigest()
    entry_point = _ASSETS / "main.js"
    modules = [webpage.ASSETS / "dom.js", *sorted(set(_ASSETS.glob("*.js")) - {entry_point}), entry_point]
    webpage.write_page(
        path, title=title, body=_ASSETS / "map.html", styles=[_ASSETS / "map.css"], modules=modules, data=data
    )
