import jax
import numpy as np
import pytest

from ossd_jax.inference.second_stage.direction_classifier import extract_vehicle_crop
from ossd_jax.inference.second_stage.factory import create_second_stage
from ossd_jax.inference.weights import Weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.direction_classifier import CROP_SIZE, DirectionClassifier
from ossd_jax.records import Detections


def test_vehicle_crop_is_centred_and_keeps_the_aspect_ratio():
    image = np.zeros((100, 200, 3), np.uint8)
    image[20:60, 140:160] = 255
    rows, columns = np.nonzero(extract_vehicle_crop(image, np.array([150.0, 40, 20, 40, 0]))[..., 0] > 127)
    assert (rows.mean(), columns.mean()) == ((CROP_SIZE - 1) / 2,) * 2
    assert (np.ptp(rows) + 1) / (np.ptp(columns) + 1) == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize("count", [0, 33])
def test_direction_stage_aligns_the_long_edge_with_the_predicted_direction(count):
    crops = np.zeros((1, CROP_SIZE, CROP_SIZE, 3), np.uint8)
    shapes = jax.eval_shape(DirectionClassifier(3).init, jax.random.key(0), crops)
    classifier = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
    classifier["params"]["head"]["bias"][6] = np.log(4)  # The seventh class is -90 degrees, up the screen.
    proposals = Detections(
        np.tile([50.0, 40, 20, 44, 0], (count, 1)), np.ones(count), np.zeros(count, int), np.ones(count)
    )
    stage = create_second_stage(Weights(ModelConfig(gsd=None, input_size=512), {"classifier": classifier}), "jax")
    actual = stage(crops[0], np.ones(2), proposals, tta=False)
    np.testing.assert_allclose(actual.boxes, np.tile([50, 40, 44, 20, -np.pi / 2], (count, 1)))
    np.testing.assert_allclose(actual.front_scores, np.full(count, 0.8), rtol=1e-6)
