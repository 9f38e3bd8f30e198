"""Maps a network's front scores to the probability that the front is correct. Works on NumPy and JAX arrays alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ossd_jax.geometry.angles import logit, sigmoid
from ossd_jax.geometry.boxes import AnyArray

if TYPE_CHECKING:
    from jaxtyping import Float, Int


type FrontCalibration = tuple[tuple[float, float], ...]
"""(scale, exponent) for each class: the calibrated logit is `scale * logit ** exponent`. Empty changes nothing."""

_MIN_LOGIT = 1e-6


def calibrate_front_scores(
    front_scores: Float[AnyArray, "*batch"], classes: Int[AnyArray, "*batch"], calibration: FrontCalibration
) -> Float[AnyArray, "*batch"]:
    """Returns `front_scores` under the `calibration` of each detection's class in `classes`."""
    xp = front_scores.__array_namespace__()
    calibrated = front_scores
    log_logits = xp.log(xp.maximum(logit(front_scores), _MIN_LOGIT))
    for index, (scale, exponent) in enumerate(calibration):
        calibrated = xp.where(classes == index, sigmoid(scale * xp.exp(exponent * log_logits)), calibrated)
    return calibrated
