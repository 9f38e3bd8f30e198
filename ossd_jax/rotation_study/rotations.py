"""Encodings of a 3D rotation as network outputs (Konen, section III-A), on NumPy or JAX arrays.

A rotation is a 3 x 3 matrix that acts on column vectors. Products are elementwise, because a GPU rounds the inputs of
a matrix product.
"""

import abc
from collections.abc import Sequence

from jaxtyping import Float

from ossd_jax.geometry.angles import AngleEncoding
from ossd_jax.geometry.boxes import AnyArray


def _stack_matrix(rows: Sequence[Sequence[Float[AnyArray, "*batch"]]]) -> Float[AnyArray, "*batch 3 3"]:
    xp = rows[0][0].__array_namespace__()
    return xp.stack([xp.stack(list(row), axis=-1) for row in rows], axis=-2)


def _unstack_matrix(matrix: Float[AnyArray, "*batch 3 3"]) -> list[list[Float[AnyArray, "*batch"]]]:
    return [[matrix[..., row, column] for column in range(3)] for row in range(3)]


def normalize_vectors(
    vectors: Float[AnyArray, "*batch size"], *, fallback: Float[AnyArray, "*#batch size"] | float = 0.0
) -> Float[AnyArray, "*batch size"]:
    """Scales `vectors` to unit length along the last axis. A zero vector becomes `fallback`."""
    xp = vectors.__array_namespace__()
    squared_norm = (vectors * vectors).sum(axis=-1, keepdims=True)
    is_nonzero = squared_norm > 0
    return xp.where(is_nonzero, vectors / xp.sqrt(xp.where(is_nonzero, squared_norm, 1)), fallback)


def create_z_rotation(angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch 3 3"]:
    """Returns the rotation by `angle` radians about z."""
    xp = angle.__array_namespace__()
    cos, sin = xp.cos(angle), xp.sin(angle)
    zero = xp.zeros_like(angle)
    return _stack_matrix([[cos, -sin, zero], [sin, cos, zero], [zero, zero, zero + 1]])


def compute_yaw(rotation: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch"]:
    """Returns the angle of `rotation` about z, from -pi to pi."""
    return rotation.__array_namespace__().atan2(rotation[..., 1, 0], rotation[..., 0, 0])


def compute_rotation_error(
    a: Float[AnyArray, "*batch 3 3"], b: Float[AnyArray, "*batch 3 3"]
) -> Float[AnyArray, "*batch"]:
    """Returns the geodesic distance between the rotations `a` and `b`, from 0 to pi.

    It is computed from the chordal distance, because the arccosine of a trace loses small angles in float32.
    """
    xp = a.__array_namespace__()
    half_angle_sine = xp.sqrt(((a - b) ** 2).sum(axis=(-2, -1)) / 8)
    return 2 * xp.asin(xp.minimum(half_angle_sine, 1))


class RotationEncoding(abc.ABC):
    """An encoding of a rotation as a vector of `size` values."""

    size: int

    @abc.abstractmethod
    def encode(self, rotation: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch size"]:
        """Returns the training target for `rotation`."""

    @abc.abstractmethod
    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch 3 3"]:
        """Returns a valid rotation for any `encoded`, even one that `encode` cannot produce."""


class AboutZ(RotationEncoding):
    """One of the detector's angle encodings, for rotations about z alone."""

    def __init__(self, angle_encoding: AngleEncoding) -> None:
        self.angle_encoding = angle_encoding
        self.size = angle_encoding.size

    def encode(self, rotation: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch size"]:
        return self.angle_encoding.encode(compute_yaw(rotation))

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch 3 3"]:
        return create_z_rotation(self.angle_encoding.decode(encoded))


class EulerAngles(RotationEncoding):
    """(yaw, pitch, roll), for Rz(yaw) Ry(pitch) Rx(roll).

    Yaw and roll are discontinuous at pi, and a pitch of pi / 2 causes gimbal lock.
    """

    size = 3

    def encode(self, rotation: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch size"]:
        xp = rotation.__array_namespace__()
        m = _unstack_matrix(rotation)
        yaw = compute_yaw(rotation)
        cos, sin = xp.cos(yaw), xp.sin(yaw)
        # Roll is computed after undoing the yaw, so that the two agree even where only their sum is defined.
        roll = xp.atan2(sin * m[0][2] - cos * m[1][2], cos * m[1][1] - sin * m[0][1])
        pitch = xp.atan2(-m[2][0], xp.hypot(m[0][0], m[1][0]))
        return xp.stack([yaw, pitch, roll], axis=-1)

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch 3 3"]:
        xp = encoded.__array_namespace__()
        # The cosines and sines of yaw, pitch and roll.
        cy, cp, cr = xp.unstack(xp.cos(encoded), axis=-1)
        sy, sp, sr = xp.unstack(xp.sin(encoded), axis=-1)
        return _stack_matrix(
            [
                [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
                [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
                [-sp, cp * sr, cp * cr],
            ]
        )


class Quaternion(RotationEncoding):
    """(w, x, y, z) with w >= 0. Since q and -q are one rotation, it is discontinuous at 180 degrees."""

    size = 4

    def encode(self, rotation: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch size"]:
        xp = rotation.__array_namespace__()
        (a, b, c), (d, e, f), (g, h, i) = _unstack_matrix(rotation)
        # This is 4 q q^T. Every row is a multiple of q, and the one with the pivot_row diagonal entry is never 0.
        outer_product = _stack_matrix(
            [
                [1 + a + e + i, h - f, c - g, d - b],
                [h - f, 1 + a - e - i, b + d, c + g],
                [c - g, b + d, 1 - a + e - i, f + h],
                [d - b, c + g, f + h, 1 - a - e + i],
            ]
        )
        pivot_row = xp.linalg.diagonal(outer_product).argmax(axis=-1)
        q = normalize_vectors(xp.take_along_axis(outer_product, pivot_row[..., None, None], axis=-2)[..., 0, :])
        return xp.where(q[..., :1] < 0, -q, q)

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch 3 3"]:
        w, x, y, z = encoded.__array_namespace__().unstack(normalize_vectors(encoded), axis=-1)
        return _stack_matrix(
            [
                [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
                [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
                [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
            ]
        )


class SixD(RotationEncoding):
    """The first two columns, orthonormalized by `decode` (Zhou et al.). It is continuous."""

    size = 6

    def encode(self, rotation: Float[AnyArray, "*batch 3 3"]) -> Float[AnyArray, "*batch size"]:
        return rotation.__array_namespace__().concat([rotation[..., 0], rotation[..., 1]], axis=-1)

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch 3 3"]:
        xp = encoded.__array_namespace__()
        axes = xp.eye(3, dtype=encoded.dtype)
        x = normalize_vectors(encoded[..., :3], fallback=axes[0])
        fallback_normal = normalize_vectors(xp.linalg.cross(x, axes[abs(x).argmin(axis=-1)]))
        z = normalize_vectors(xp.linalg.cross(x, encoded[..., 3:]), fallback=fallback_normal)
        return xp.stack([x, xp.linalg.cross(z, x), z], axis=-1)
