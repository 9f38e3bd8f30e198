import csv
import re

import numpy as np
from PIL import Image

from ossd_jax.scenes import draw_scene


def test_demo_detects_the_synthetic_vehicles(ossd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = ossd("demo")
    assert status == 0 and "is synthetic" in out
    detected_count, ground_truth_count, correct_heading_count = map(
        int, re.search(r"Detected (\d+) of the (\d+) .* (\d+) of them", out).groups()
    )
    assert detected_count > 0.9 * ground_truth_count and correct_heading_count > 0.7 * detected_count

    image, labels = draw_scene(0, size=(960, 640), gsd=0.15)
    with (tmp_path / "demo/drawn_scene.csv").open() as file:
        centres = np.array([(row["x"], row["y"]) for row in csv.DictReader(file)], float)
    distances = np.linalg.norm(labels.boxes[~labels.ignore, None, :2] - centres, axis=-1).min(axis=1)
    assert ground_truth_count == len(distances) and abs(detected_count - (distances < 6).sum()) <= 3
    with Image.open("demo/drawn_scene.png") as scene, Image.open("demo/drawn_scene.overlay.jpg") as overlay:
        np.testing.assert_array_equal(scene, image)
        assert (np.abs(np.asarray(overlay, int) - image).max(axis=-1) > 60).sum() > 30 * detected_count


def test_demo_rejects_a_file_as_output_directory(ossd, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("mine")
    assert ossd("demo", f"--output={path}") == (1, "", f"ossd: --output must be a directory, got the file {path}\n")
    assert path.read_text() == "mine"
