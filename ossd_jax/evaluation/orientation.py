"""Tang's orientation metrics (section 4.2.2), on headings rounded to eight directions."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ossd_jax.geometry.angles import ANGLE_ENCODINGS

BIN_DEGREES = np.arange(-135, 181, 45)


def compute_orientation_metrics(
    angles: Float[np.ndarray, " n"], true_angles: Float[np.ndarray, " n"]
) -> dict[str, Any]:
    """Returns the error histogram over `BIN_DEGREES`, the bin accuracy, and Equations 13 and 14 in degrees.

    `angles` and `true_angles` are in radians. If they are empty, all but the histogram are None. An error of 180
    degrees has no sign, so it adds nothing to the mean in Equation 13.
    """
    predicted_bins, true_bins = (
        ANGLE_ENCODINGS["bins"].encode(values).argmax(axis=-1) for values in (angles, true_angles)
    )
    counts = np.bincount((predicted_bins - true_bins + 3) % 8, minlength=8)
    histogram = dict(zip(map(str, BIN_DEGREES), counts.tolist(), strict=True))
    if not len(angles):
        return {"histogram": histogram, "correct": None, "rmse": None, "w_mean": None}
    fractions = counts / len(angles)
    mean = fractions[:-1] @ BIN_DEGREES[:-1]
    return {
        "histogram": histogram,
        "correct": float(fractions[3]),
        "rmse": float(np.sqrt(np.maximum(fractions @ BIN_DEGREES**2 - mean**2, 0))),
        "w_mean": float(fractions @ np.abs(BIN_DEGREES)),
    }
