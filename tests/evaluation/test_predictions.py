import numpy as np
import pytest

from ossd_jax.evaluation.predictions import find_score_cut


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([0.9, 0.001], {}, None),
        ([0.9, 0.06], {}, None),
        ([0.9, 0.25], {}, 0.25),
        ([90, 6], {}, None),
        ([90, 25], {}, 25),
        ([0.9, 0.45], {"min_score": 0.05}, 0.45),
        ([0.9, 0.26], {"min_score": 0.25}, None),
        ([0.9], {"recorded_threshold": 0.05}, None),
        ([0.9], {"recorded_threshold": 0.4}, 0.4),
        ([], {"recorded_threshold": 0.05}, None),
        ([], {}, 1),
    ],
)
def test_find_score_cut(scores, options, expected):
    assert find_score_cut(np.array(scores, float), **{"min_score": 0.0} | options) == expected
