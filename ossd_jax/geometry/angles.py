"""Encodings of a heading as network outputs (Konen), on NumPy or JAX arrays."""

from __future__ import annotations

import abc
import math
from typing import TYPE_CHECKING

from ossd_jax.geometry.boxes import AnyArray, wrap_angle

if TYPE_CHECKING:
    from jaxtyping import Float


def sigmoid(logit: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch"]:
    """Returns the logistic function of `logit`, in a form that cannot overflow."""
    return 0.5 + 0.5 * logit.__array_namespace__().tanh(logit / 2)


def logit(probability: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch"]:
    """Returns the inverse of `sigmoid`. It is finite at a `probability` of 1, also in float32."""
    xp = probability.__array_namespace__()
    probability = xp.minimum(probability, 1 - 1e-6)
    return xp.log(probability / (1 - probability))


class AngleEncoding(abc.ABC):
    """An encoding of an angle as a vector of `size` values."""

    size: int

    @abc.abstractmethod
    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        """Returns the training target for `angle`, in radians."""

    @abc.abstractmethod
    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        """Returns the angle in (-pi, pi] that `encoded` represents."""

    def compute_front_score(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        """Returns the probability that `decode(encoded)` is the front, not the back; 0.5 if it is not encoded."""
        xp = encoded.__array_namespace__()
        return xp.full(encoded.shape[:-1], 0.5, dtype=encoded.dtype)


class NoAngle(AngleEncoding):
    """The empty encoding, for detectors of axis-aligned boxes."""

    size = 0

    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        return angle[..., None][..., :0]

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        return encoded.__array_namespace__().zeros(encoded.shape[:-1], dtype=encoded.dtype)


class RawAngle(AngleEncoding):
    """The angle in radians (Tang, Equation 7). It is discontinuous at pi."""

    size = 1

    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        return wrap_angle(angle)[..., None]

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        return wrap_angle(encoded[..., 0])


class PositiveAngle(RawAngle):
    """The angle from 0 to 2 pi (Konen, Figure 1). It is discontinuous at 0."""

    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        return (angle % math.tau)[..., None]


class CosSin(AngleEncoding):
    """A point on the unit circle, which is continuous at every angle."""

    size = 2

    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        xp = angle.__array_namespace__()
        return xp.stack([xp.cos(angle), xp.sin(angle)], axis=-1)

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        return encoded.__array_namespace__().atan2(encoded[..., 1], encoded[..., 0])


class Bins(AngleEncoding):
    """One logit for each of `size` equal bins, the first centred on angle 0."""

    def __init__(self, size: int) -> None:
        self.size = size

    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        xp = angle.__array_namespace__()
        bin_index = xp.round(angle * self.size / math.tau) % self.size
        return (bin_index[..., None] == xp.arange(self.size)).astype(angle.dtype)

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        return wrap_angle(encoded.argmax(axis=-1).astype(encoded.dtype) * math.tau / self.size)

    def compute_front_score(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        opposite_one_hot = self.encode(self.decode(encoded) + math.pi)
        return sigmoid(encoded.max(axis=-1) - (encoded * opposite_one_hot).sum(axis=-1))


class AxisFront(AngleEncoding):
    """(cos 2a, sin 2a) for the axis, then a vector whose component along the axis is the logit of that end.

    A label with an unknown front still supervises the axis, and a wrong front does not change the box outline.
    """

    size = 4
    _cos_sin = CosSin()

    def encode(self, angle: Float[AnyArray, "*batch"]) -> Float[AnyArray, "*batch size"]:
        xp = angle.__array_namespace__()
        return xp.concat([self._cos_sin.encode(2 * angle), self._cos_sin.encode(angle)], axis=-1)

    def decode_axis(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        """Returns the direction of the axis in `encoded`, from -pi / 2 to pi / 2."""
        return self._cos_sin.decode(encoded[..., :2]) / 2

    def compute_front_logit(
        self, encoded: Float[AnyArray, "*batch size"], angle: Float[AnyArray, "*batch"]
    ) -> Float[AnyArray, "*batch"]:
        """Returns the logit in `encoded` that the heading is `angle` and not `angle` + pi."""
        return (encoded[..., 2:] * self._cos_sin.encode(angle)).sum(axis=-1)

    def decode(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        axis = self.decode_axis(encoded)
        is_reversed = self.compute_front_logit(encoded, axis) < 0
        return wrap_angle(axis + math.pi * is_reversed)

    def compute_front_score(self, encoded: Float[AnyArray, "*batch size"]) -> Float[AnyArray, "*batch"]:
        return sigmoid(abs(self.compute_front_logit(encoded, self.decode_axis(encoded))))


ANGLE_ENCODINGS: dict[str, AngleEncoding] = {
    "none": NoAngle(),
    "raw": RawAngle(),
    "cos_sin": CosSin(),
    "bins": Bins(8),
    "axis_front": AxisFront(),
}
