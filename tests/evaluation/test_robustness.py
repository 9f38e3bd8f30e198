from unittest import mock

import numpy as np
import pytest
from PIL import Image

from ossd_jax.evaluation.robustness import (
    SWEEPS,
    Sample,
    blur_sample,
    evaluate_robustness,
    perturb_gsd,
    rotate_sample,
    scale_brightness,
)
from ossd_jax.formats.rasters.images import read_image
from ossd_jax.records import Detections, ImageEntry, Labels, LabelSet


def make_sample(image, box):
    return Sample(image, Labels(np.array([box], float), np.zeros(1, int), np.ones(1, bool), np.zeros(1, bool)), 0.2)


@pytest.mark.parametrize("right_angle_count", range(4))
@pytest.mark.parametrize("flip", [False, True])
def test_rotate_sample_is_lossless_at_right_angles(right_angle_count, flip):
    image = np.random.default_rng(0).integers(256, size=(20, 31, 3), dtype=np.uint8)
    result = rotate_sample(make_sample(image, [5, 5, 4, 2, 0]), 90 * right_angle_count, flip=flip).image
    np.testing.assert_array_equal(result, np.rot90(image[:, ::-1] if flip else image, -right_angle_count))


@pytest.mark.parametrize(("degrees", "flip"), [(30, False), (210, False), (90, True)])
def test_rotate_sample_keeps_label_on_vehicle_in_corner(degrees, flip):
    image = np.full((80, 120, 3), 128, np.uint8)
    image[2:12, 2:22, 0] = image[2:12, 17:22, 1] = 255  # A red car with a yellow front.
    sample = rotate_sample(make_sample(image, [12, 7, 20, 10, 0]), degrees, flip=flip)
    body, front = (np.argwhere(sample.image[..., channel] > 191).mean(axis=0)[::-1] + 0.5 for channel in (0, 1))
    x, y, length, width, angle = sample.labels.boxes[0]
    assert [x, y, length, width] == pytest.approx([*body, 20, 10], abs=0.3)
    assert front - body == pytest.approx([7.5 * np.cos(angle), 7.5 * np.sin(angle)], abs=0.4)


def test_gsd_brightness_and_blur_perturbations_use_their_parameter():
    image = np.zeros((41, 41, 3), np.uint8)
    image[:, 20] = 200
    sample = make_sample(image, [5, 5, 4, 2, 0])
    assert perturb_gsd(sample, 2).gsd == 0.4
    assert scale_brightness(sample, 0.25).image.max() == 50
    assert blur_sample(sample, 2).image.max() == pytest.approx(200 / (2 * np.sqrt(2 * np.pi)), abs=1.5)


@pytest.mark.parametrize("max_level", [70, 220])
def test_brightness_sweep_sees_the_pixels_that_detection_reads_from_a_darkened_file(tmp_path, max_level):
    image = np.random.default_rng(0).integers(10, max_level, (128, 128, 3), dtype=np.uint8)
    sample = make_sample(image, [50, 50, 20, 10, 0])
    Image.fromarray(image).save(tmp_path / "a.png")
    detector = mock.Mock(class_names=("car",))
    detector.detect_without_validation.return_value = Detections.empty()
    dataset = LabelSet([ImageEntry("a.png", tmp_path / "a.png", 0.2)], [sample.labels], ("car",))
    evaluate_robustness(detector, dataset, min_score=0.05)

    points = [(name, value) for name, sweep in SWEEPS.items() for value in sweep.values]
    calls = detector.detect_without_validation.call_args_list
    inputs = {point: call.args[0] for point, call in zip(points, calls, strict=True)}
    for gain in SWEEPS["brightness"].values:
        path = tmp_path / f"gain_{gain}.png"
        Image.fromarray(scale_brightness(sample, gain).image).save(path)
        np.testing.assert_array_equal(inputs["brightness", gain], read_image(path))
    for point in [("turn", 0), ("gsd", 1), ("blur", 0)]:
        np.testing.assert_array_equal(inputs[point], read_image(tmp_path / "a.png"))
