"""Loads written labels with the libraries of the tools that they are for."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from ossd_jax.formats.labels import write_labels
from ossd_jax.records import ImageEntry, Labels, LabelSet

LABEL_STUDIO_CONFIG = """<View><Image name="image" value="$image"/><RectangleLabels name="label" toName="image">
<Label value="small_vehicle"/><Label value="large_vehicle"/></RectangleLabels></View>"""


@pytest.fixture
def dataset(tmp_path):
    """Two images of 200 boxes, many of which cross the image edge."""
    rng = np.random.default_rng(0)
    images, labels = [], []
    for split in ("train", "validation"):
        path = tmp_path / "images" / "default" / f"{split} image.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (300, 200)).save(path)
        images.append(ImageEntry(path.name, path, split=split))
        boxes = rng.uniform([0, 0, 30, 12, -np.pi], [300, 200, 60, 20, np.pi], (200, 5))
        labels.append(Labels(boxes, rng.integers(2, size=200), *(rng.random((2, 200)) < 0.2)))
    return LabelSet(images, labels, ("small_vehicle", "large_vehicle"))


def test_pycocotools_loads_coco_output(dataset, tmp_path):
    write_labels(dataset, tmp_path / "out.json")
    coco = COCO(tmp_path / "out.json")
    labels = Labels.concatenate(dataset.labels)
    annotations = coco.loadAnns(coco.getAnnIds())
    is_inside = ((labels.boxes[:, :2] > 35) & (labels.boxes[:, :2] < [265, 165])).all(axis=1)
    masks = [coco.annToRLE(annotation) for annotation, inside in zip(annotations, is_inside, strict=True) if inside]
    extents, boxes = coco_mask.toBbox(masks), labels.boxes[is_inside]
    np.testing.assert_allclose(extents[:, :2] + extents[:, 2:] / 2, boxes[:, :2], atol=1)
    np.testing.assert_allclose([coco_mask.area(mask) for mask in masks], boxes[:, 2] * boxes[:, 3], rtol=0.07)
    assert len(coco.getAnnIds(iscrowd=False)) == (~labels.ignore).sum()
    assert len(coco.loadRes([annotations[0] | {"score": 1.0}]).anns) == 1


@pytest.mark.parametrize("has_scores", [False, True])
def test_label_studio_sdk_validates_output(dataset, tmp_path, has_scores):
    sdk = pytest.importorskip("label_studio_sdk.label_interface")
    scores = [np.full(len(labels), 0.5) for labels in dataset.labels] if has_scores else None
    write_labels(dataset, tmp_path / "out.json", format="label_studio", scores=scores)
    interface = sdk.LabelInterface(LABEL_STUDIO_CONFIG)
    for task in json.loads((tmp_path / "out.json").read_text()):
        (annotation,) = task["predictions" if has_scores else "annotations"]
        assert interface.validate_prediction(annotation) if has_scores else interface.validate_annotation(annotation)
        assert [interface.validate_region(region) for region in annotation["result"]] == [True] * 200


@pytest.mark.parametrize(
    ("format", "output", "importer"),
    [("coco", "annotations/instances_default.json", "coco_instances"), ("dota", "out", "dota")],
)
def test_datumaro_loads_output(dataset, tmp_path, format, output, importer):
    datumaro = pytest.importorskip("datumaro")
    write_labels(dataset, tmp_path / output, format=format)
    items = sorted(datumaro.Dataset.import_from(str(tmp_path / output), importer), key=lambda item: item.id)
    for item, labels in zip(items, dataset.labels, strict=True):
        shapes = sorted(item.annotations, key=lambda shape: shape.id)
        outlines = [shape.as_polygon() for shape in shapes if shape.type.name != "bbox"]
        np.testing.assert_allclose(np.reshape(outlines, (-1, 4, 2)).mean(axis=1), labels.boxes[:, :2], atol=1)
