import numpy as np

from ossd_jax.formats.labels import read_labels
from ossd_jax.geometry.boxes import compute_heading_error

CORNERS = "95 105 105 95 40 40 60 60"


def test_vedai_layouts_agree_and_are_not_counted_twice(write_file, get_rows, tmp_path):
    image = write_file("Vehicules512/00000007_co.png", (8, 8))
    combined_file = write_file("Annotations512/annotation512.txt", f"00000007 100 50 1.5708 {CORNERS} 011 0 5\n")
    per_image_file = write_file("Annotations512/00000007.txt", f"100 50 1.5708 11 0 5 {CORNERS}\n")
    write_file("Annotations512/fold01.txt", "00000007\n")
    for path in (combined_file, per_image_file, tmp_path):
        dataset = read_labels(path)
        assert get_rows(dataset) == [(100, 50, 20, 10, 90, "pickup", True, True)]
        assert [(entry.path, entry.gsd, entry.scene) for entry in dataset.images] == [(image, 0.25, "00000007")]


def test_vedai_real_labels_match_independent_table(shared):
    dataset = read_labels(shared / "data/vedai/Annotations512")
    assert sum(map(len, dataset.labels)) == 3755
    actual_boxes = {entry.scene: labels.boxes for entry, labels in zip(dataset.images, dataset.labels, strict=True)}
    table = read_labels(shared / "data/vehicles/vedai")
    ratios = []
    for entry, labels in zip(table.images, table.labels, strict=True):
        for box in labels.boxes:
            nearest_box = min(actual_boxes[entry.scene], key=lambda other, box=box: np.abs(other[:2] - box[:2]).sum())
            assert compute_heading_error(nearest_box[4], box[4]) < 0.01
            ratios.append(nearest_box[2:4] / box[2:4])
    np.testing.assert_allclose(np.median(ratios, axis=0), 1, atol=0.05)
