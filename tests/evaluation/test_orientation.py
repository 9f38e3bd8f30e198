import numpy as np
import pytest

from ossd_jax.evaluation.orientation import compute_orientation_metrics


def compute_metrics(*pairs):
    return compute_orientation_metrics(*np.radians(np.reshape(pairs, (-1, 2))).T)


def test_orientation_metrics_round_both_headings():
    result = compute_metrics((22, -22), (23, 22), (179, -179), (10, 190), (-170, 130), (0, 135))
    assert result["histogram"] == {"-135": 1, "-90": 0, "-45": 0, "0": 2, "45": 2, "90": 0, "135": 0, "180": 1}
    assert result["correct"] == pytest.approx(2 / 6)


def test_orientation_metrics_follow_equations_13_and_14():
    result = compute_metrics((0, 0), (0, 0), (45, 0), (90, 0), (180, 0), (0, 180))
    errors = [0, 0, 45, 90, 180, -180]
    assert result["rmse"] == pytest.approx(np.std(errors))
    assert result["w_mean"] == pytest.approx(82.5)


def test_orientation_metrics_are_none_without_angles():
    assert compute_metrics()["rmse"] is None
