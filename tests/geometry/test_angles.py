import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from ossd_jax.geometry.angles import ANGLE_ENCODINGS, AxisFront, Bins, CosSin, NoAngle, PositiveAngle, RawAngle

ANGLES = np.radians(np.arange(-720, 721, 7.5))


def compute_angle_difference(a, b):
    return np.abs(np.angle(np.exp(1j * (np.asarray(a) - b))))


@pytest.mark.parametrize(
    ("encoding", "tolerance"),
    [
        (RawAngle(), 0),
        (PositiveAngle(), 0),
        (CosSin(), 0),
        (AxisFront(), 0),
        (Bins(8), np.pi / 8),
        (Bins(36), np.pi / 36),
    ],
)
def test_encoding_round_trips_in_numpy_and_under_jit(encoding, tolerance):
    assert encoding.encode(ANGLES).shape == (len(ANGLES), encoding.size)
    for decoded in (
        encoding.decode(encoding.encode(ANGLES)),
        jax.jit(lambda a: encoding.decode(encoding.encode(a)))(jnp.array(ANGLES)),
    ):
        assert compute_angle_difference(decoded, ANGLES).max() < tolerance + 1e-5
        assert np.abs(decoded).max() < np.pi + 1e-6


@pytest.mark.parametrize(
    ("encoding", "discontinuities"), [(RawAngle(), [180]), (PositiveAngle(), [0]), (CosSin(), []), (AxisFront(), [])]
)
def test_encoding_is_discontinuous_only_at_expected_angles(encoding, discontinuities):
    degrees = np.arange(360)
    difference = encoding.encode(np.radians(degrees + 0.5)) - encoding.encode(np.radians(degrees - 0.5))
    assert degrees[np.abs(difference).max(axis=-1) > 0.1].tolist() == discontinuities


def test_bins_centre_first_bin_on_zero():
    assert Bins(8).encode(np.radians([-22, 22, 23, 180, -23])).argmax(axis=-1).tolist() == [0, 0, 1, 4, 7]


def test_bins_front_score_compares_best_and_opposite_bins():
    logits = np.array([0.0, 1, 2, 0, 0, 0, 3, 0])
    assert Bins(8).compute_front_score(logits) == pytest.approx(softmax(logits[[6, 2]])[0])


def test_axis_front_keeps_axis_when_front_is_reversed():
    encoded = AxisFront().encode(ANGLES) * [1, 1, -2, -2]
    assert compute_angle_difference(AxisFront().decode(encoded), ANGLES + np.pi).max() < 1e-9
    np.testing.assert_allclose(AxisFront().compute_front_score(encoded), expit(2))


@pytest.mark.parametrize("name", ["none", "raw", "cos_sin"])
def test_front_score_is_one_half_when_not_encoded(name):
    assert (ANGLE_ENCODINGS[name].compute_front_score(ANGLE_ENCODINGS[name].encode(ANGLES)) == 0.5).all()


def test_no_angle_decodes_to_zero():
    np.testing.assert_array_equal(NoAngle().decode(NoAngle().encode(ANGLES)), np.zeros_like(ANGLES))
