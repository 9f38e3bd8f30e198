import json

import numpy as np
import pytest
import shapely
from PIL import Image


@pytest.fixture
def write_file(tmp_path):
    """Writes text, JSON, or for a (width, height) an image, and returns the path."""

    def write_content(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", content).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return path

    return write_content


@pytest.fixture
def get_rows():
    """Returns every box of a dataset as (x, y, length, width, degrees, class, front known, ignore).

    An angle with no known front is given from 0 to 180.
    """

    def get_dataset_rows(dataset):
        return [
            (
                *box[:4].round(1),
                np.degrees(box[4]).round(1) % (360 if front_known else 180),
                names[class_index],
                front_known,
                ignore,
            )
            for names in [dataset.class_names]
            for labels in dataset.labels
            for box, class_index, front_known, ignore in zip(*vars(labels).values(), strict=True)
        ]

    return get_dataset_rows


@pytest.fixture
def compute_corners():
    """Computes a box's corners from the front left, rotated clockwise on screen, with Shapely as an oracle."""

    def compute_box_corners(x, y, length, width, degrees):
        aligned_box = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
        return shapely.get_coordinates(shapely.affinity.rotate(aligned_box, degrees))[:4]

    return compute_box_corners
