import cv2
import numpy as np
import pytest

from ossd_jax.imaging import registration
from ossd_jax.imaging.warping import warp_image


def make_texture(seed, size=320):
    rng = np.random.default_rng(seed)
    octaves = [cv2.resize(rng.normal(size=(size // step,) * 2), (size, size), None, 0, 0, 2) for step in (4, 8, 16)]
    return np.repeat((128 + 30 * sum(octaves)).clip(0, 255).astype(np.uint8)[..., None], 3, axis=-1)


@pytest.mark.parametrize("method", ["sift", "orb"])
@pytest.mark.parametrize("model", ["similarity", "homography"])
def test_register_features_recovers_rotation_and_scale(method, model):
    source = make_texture(0, 400)
    expected = cv2.getRotationMatrix2D((210, 190), 160, 1.1)
    target = warp_image(source, expected, 400)
    features = [registration.detect_features(image, method=method, max_size=300) for image in (source, target)]
    result = registration.register_features(*features, model=model)
    points = np.array([[130.0, 130], [270, 140], [200, 270]])
    mapped = registration.apply_homography(result.matrix, points)
    np.testing.assert_allclose(mapped, points @ expected[:, :2].T + expected[:, 2], atol=0.2 if method == "sift" else 1)
    assert result.compute_rms_error() < 2


@pytest.mark.parametrize("model", ["similarity", "homography"])
def test_register_images_rejects_unrelated_uniform_and_mirrored_images(model):
    source = make_texture(0, 192)
    for target in (make_texture(1, 192), np.zeros_like(source), source[:1, :1], source[:, ::-1]):
        assert registration.register_images(source, target, model=model) is None
        assert registration.register_images(target, source, model=model) is None


def test_detect_features_applies_mask_and_max_count():
    mask = np.zeros((320, 320), bool)
    mask[:, 160:] = True
    points = registration.detect_features(make_texture(0), mask=mask, max_size=240, max_count=100).points
    assert len(points) == 100
    assert points[:, 0].min() > 158


def test_estimate_transform_rejects_collinear_points():
    points = np.column_stack([np.arange(50.0) * 10, np.arange(50.0) * 3])
    assert registration.estimate_transform(points, points + 5) is None
