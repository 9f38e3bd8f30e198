import math

import numpy as np
import pytest

from ossd_jax.models.box_coder import decode_outputs, encode_offsets
from ossd_jax.models.config import ModelConfig

PRIOR = np.array([[100.0, 50, 20, 10]])


def make_tang_config(prior_scaling=(1, 1), class_names=("car",)):
    return ModelConfig(class_names, heading="raw", scoring="softmax", prior_scaling=prior_scaling)


def test_decode_outputs_follows_equations_3_to_7():
    raw = np.array([[0.25, -0.5, math.log(2), math.log(0.8), -2.5, 0, math.log(3)]])
    boxes, scores, _, _ = decode_outputs(raw, PRIOR, make_tang_config())
    assert boxes[0] == pytest.approx([105, 45, 40, 8, -2.5])
    assert scores[0] == pytest.approx(3 / 4)


def test_encode_offsets_follows_equation_10_with_prior_scaling():
    box = np.array([[105, 45, 40, 8, 1.0]])
    assert encode_offsets(box, PRIOR, make_tang_config())[0] == pytest.approx(
        [0.25, -0.5, 0.693147, -0.223144], abs=1e-6
    )
    scaled = [2.5, -5, 3.465736, -1.115718]
    assert encode_offsets(box, PRIOR, make_tang_config((0.1, 0.2)))[0] == pytest.approx(scaled, abs=1e-6)
    assert decode_outputs(np.array([[*scaled, 1, 0, 0]]), PRIOR, make_tang_config((0.1, 0.2)))[0] == pytest.approx(
        box, abs=1e-5
    )


def test_softmax_score_is_one_minus_background_probability():
    _, scores, classes, _ = decode_outputs(
        np.array([[0] * 5 + list(np.log([5, 1, 4]))]), PRIOR, make_tang_config(class_names=("a", "b"))
    )
    assert (scores[0], classes[0]) == (pytest.approx(0.5), 1)


def test_decode_outputs_is_finite_for_extreme_outputs():
    for column in decode_outputs(
        np.array([[1e4] * 7, [-1e4] * 7], np.float32), PRIOR.astype(np.float32), make_tang_config()
    ):
        assert np.isfinite(column).all()
