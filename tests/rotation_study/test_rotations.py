"""SciPy's Rotation is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ossd_jax.geometry.angles import CosSin
from ossd_jax.rotation_study.rotations import (
    AboutZ,
    EulerAngles,
    Quaternion,
    SixD,
    compute_rotation_error,
    create_z_rotation,
)

RANDOM_ROTATIONS = Rotation.from_quat(np.random.default_rng(0).normal(size=(200, 4)))
# The cube's symmetries include every 180-degree rotation about an axis, and gimbal lock.
ALL_ROTATIONS = Rotation.concatenate(
    [
        RANDOM_ROTATIONS,
        Rotation.create_group("O"),
        Rotation.from_euler("ZYX", [[40, 90, 25], [-10, -90, 70]], degrees=True),
    ]
)
ENCODINGS = [EulerAngles(), Quaternion(), SixD()]


def test_encodings_match_scipy():
    matrices = RANDOM_ROTATIONS.as_matrix()
    np.testing.assert_allclose(EulerAngles().encode(matrices), RANDOM_ROTATIONS.as_euler("ZYX"), atol=1e-9)
    np.testing.assert_allclose(
        Quaternion().encode(matrices), RANDOM_ROTATIONS.as_quat(True, scalar_first=True), atol=1e-9
    )
    np.testing.assert_allclose(
        SixD().encode(matrices),
        np.hstack([RANDOM_ROTATIONS.apply([1, 0, 0]), RANDOM_ROTATIONS.apply([0, 1, 0])]),
        atol=1e-9,
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encoding_round_trips_in_numpy_and_under_jit(encoding):
    matrices = ALL_ROTATIONS.as_matrix().reshape(2, -1, 3, 3)
    assert encoding.encode(matrices).shape == (*matrices.shape[:2], encoding.size)
    np.testing.assert_allclose(encoding.decode(encoding.encode(matrices)), matrices, atol=1e-9)
    np.testing.assert_allclose(
        jax.jit(lambda m: encoding.decode(encoding.encode(m)))(jnp.array(matrices)), matrices, atol=1e-5
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decode_returns_valid_rotation_for_any_output(encoding):
    outputs = np.vstack(
        [np.random.default_rng(1).normal(0, 3, (50, encoding.size)), np.zeros(encoding.size), np.ones(encoding.size)]
    )
    matrices = encoding.decode(outputs)
    np.testing.assert_allclose(matrices @ matrices.mT - np.eye(3), 0, atol=1e-9)
    np.testing.assert_allclose(np.linalg.det(matrices), 1)


@pytest.mark.parametrize(("encoding", "is_discontinuous"), list(zip(ENCODINGS, [True, True, False], strict=True)))
def test_only_six_d_is_continuous_over_360_degrees(encoding, is_discontinuous):
    path = Rotation.from_rotvec(np.linspace(0, 2 * np.pi, 500)[:, None] * [0.36, 0.48, 0.8]).as_matrix()
    assert (np.abs(np.diff(encoding.encode(path), axis=0)).max() > 1) == is_discontinuous


def test_rotation_error_is_angle_of_relative_rotation():
    expected = (ALL_ROTATIONS * ALL_ROTATIONS[::-1].inv()).magnitude()
    np.testing.assert_allclose(
        compute_rotation_error(ALL_ROTATIONS.as_matrix(), ALL_ROTATIONS[::-1].as_matrix()), expected, atol=1e-6
    )


def test_rotation_error_resolves_small_angles_in_float32():
    a, b = create_z_rotation(np.array([1, 1.0002], np.float32))
    assert compute_rotation_error(a, b) == pytest.approx(2e-4, rel=0.01)


def test_about_z_applies_angle_encoding_to_yaw():
    angles = np.linspace(-3, 3, 13)
    matrices = Rotation.from_rotvec(angles[:, None] * [0, 0, 1]).as_matrix()
    encoded = np.column_stack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(AboutZ(CosSin()).encode(matrices), encoded, atol=1e-9)
    np.testing.assert_allclose(AboutZ(CosSin()).decode(encoded), matrices, atol=1e-9)
