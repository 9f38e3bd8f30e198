"""The predictions.json of Ultralytics' validator: a list of detections in pixels, with class numbers and no names."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from ossd_jax.errors import InputError
from ossd_jax.formats.class_names import normalize_class_name
from ossd_jax.formats.labels.common.label_set_builder import build_label_set
from ossd_jax.formats.labels.common.polygons import normalize_to_long_edge
from ossd_jax.formats.labels.common.result_images import find_result_images
from ossd_jax.formats.labels.common.source import LabelSource
from ossd_jax.formats.labels.dota import DOTA_CLASS_NAMES
from ossd_jax.formats.text.json_files import Number, Size, read_json
from ossd_jax.records import LabelSet

_DOTA_V1_CLASS_COUNT = 15


class _Prediction(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    score: Number
    file_name: str | None = None
    rbox: tuple[Number, Number, Size, Size, Number] | None = None
    """Centre, size, and radians clockwise."""
    bbox: tuple[Number, Number, Size, Size] | None = None
    """Top-left corner and size."""


def _get_box(file: Path, index: int, prediction: _Prediction) -> tuple[float, ...]:
    if prediction.rbox:
        return prediction.rbox
    if not prediction.bbox:
        raise InputError(f"{file}: a detection needs rbox or bbox - at `$[{index}]`")
    left, top, width, height = prediction.bbox
    return left + width / 2, top + height / 2, width, height, 0


def _get_model_class_names(label_class_names: Sequence[str], max_class_index: int) -> Sequence[str]:
    """DOTA's label files do not number their classes, so a model trained on DOTA has another order than theirs."""
    dota_keys = {normalize_class_name(name) for name in DOTA_CLASS_NAMES}
    is_dota = {normalize_class_name(name) for name in label_class_names} <= dota_keys
    is_incomplete = max_class_index >= len(label_class_names)
    is_sorted = len(label_class_names) >= _DOTA_V1_CLASS_COUNT and list(label_class_names) == sorted(label_class_names)
    return DOTA_CLASS_NAMES if is_dota and (is_incomplete or is_sorted) else label_class_names


def _map_category_ids(source: LabelSource, category_ids: Sequence[int]) -> dict[int, str]:
    """Current releases number the classes from 1, and older ones from 0."""
    first_id = 0 if 0 in category_ids else 1
    if not source.reference or not category_ids:
        return {category_id: str(category_id - first_id) for category_id in category_ids}
    class_names = _get_model_class_names(source.reference.class_names, max(category_ids) - first_id)
    for category_id in category_ids:
        if not 0 <= category_id - first_id < len(class_names):
            raise InputError(
                f"{source.files[0]}: category_id is {category_id}, but the labels have {len(class_names)} classes; "
                "give the labels as the data.yaml that the model was validated with"
            )
    return {category_id: class_names[category_id - first_id] for category_id in category_ids}


def read_ultralytics(source: LabelSource) -> LabelSet:
    """Reads one predictions.json. Class names come from `source.reference`, and are class indices without it."""
    file, *other_files = source.files
    if other_files:
        raise InputError(f"{source.path}: contains both {file} and {other_files[0]}; pass one of them")
    predictions = read_json(file, list[_Prediction])
    boxes = np.reshape([_get_box(file, index, prediction) for index, prediction in enumerate(predictions)], (-1, 5))
    image_ids = [prediction.file_name or str(prediction.image_id) for prediction in predictions]
    image_indices = {image_id: index for index, image_id in enumerate(dict.fromkeys(image_ids))}
    class_names = _map_category_ids(source, sorted({prediction.category_id for prediction in predictions}))
    mapping = ", ".join(f"{category_id} as {name}" for category_id, name in class_names.items())
    return build_label_set(
        find_result_images(source, list(image_indices), default_suffix=".jpg"),
        [image_indices[image_id] for image_id in image_ids],
        normalize_to_long_edge(boxes.astype(float)),
        [class_names[prediction.category_id] for prediction in predictions],
        declared=list(class_names.values()),
        scores=np.array([prediction.score for prediction in predictions]),
        warnings=[f"{file}: read category_id {mapping}"] if class_names else [],
        has_rotated_format=any(prediction.rbox for prediction in predictions),
    )
