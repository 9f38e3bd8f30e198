"""What a weights file records about the data that it was trained on."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from ossd_jax.inference.weights import Weights, load_weights
from ossd_jax.training.training_data import TrainingData
from ossd_jax.training.weak_labels import CAR_ASPECT_RATIO, WeakLabels, inscribe_boxes


def compute_typical_widths(data: TrainingData) -> tuple[float, ...]:
    """Returns the median width of each class in the labelled images of `data`, taking each extent to enclose a car."""
    labelled_records = []
    for record in data.training:
        if record.label_kind != "unlabelled":
            labels = WeakLabels.from_labels(record.labels)
            is_extent = labels.is_extent & ~labels.ignore
            boxes = labels.boxes.copy()
            boxes[is_extent] = inscribe_boxes(boxes[is_extent], aspect_ratio=CAR_ASPECT_RATIO, reference_angle=0)
            labelled_records.append(dataclasses.replace(record, labels=labels.to_labels().replace_boxes(boxes)))
    return data._replace(training=labelled_records).compute_median_widths()


def describe_provenance(config: ConfigDict, data: TrainingData, *, teacher: Weights | None) -> dict[str, Any]:
    """Returns the datasets, images and licence terms of `data`, `teacher` and the initial weights of `config`."""
    init_names = (config.init, config.refiner.init if config.refiner.steps else "")
    sources = [load_weights(name).training for name in init_names if name]
    if teacher:
        sources.append(teacher.training)
    inherited_datasets = [name for source in sources for name in source.get("datasets", [])]
    inherited_terms = [source.get("terms", "") for source in sources]
    terms = ""
    for text in [*inherited_terms, *data.licenses, config.terms]:
        if text not in terms:
            terms = f"{terms} {text}".strip()
    datasets = list(dict.fromkeys([*inherited_datasets, *data.datasets]))
    provenance: dict[str, Any] = {"datasets": datasets, "terms": terms}
    for key, fingerprints in data.get_image_fingerprints().items():
        provenance[key] = sorted(set(fingerprints).union(*(source.get(key, []) for source in sources)))
    provenance["images"] = len(data.training)
    provenance["vehicles"] = sum(int((~record.labels.ignore).sum()) for record in data.training)
    return provenance
