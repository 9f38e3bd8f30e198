import numpy as np
import pytest

from ossd_jax.evaluation.matches import match_detections
from ossd_jax.models.config import ModelConfig
from ossd_jax.records import Detections, Labels
from ossd_jax.training.selection import SELECTION_METRIC, ModelSelector, compute_validation_metrics


def test_model_selector_keeps_the_best_step_across_a_restart(tmp_path):
    def create_selector():
        return ModelSelector(tmp_path, ModelConfig(), lambda variables: {SELECTION_METRIC: variables["score"].item()})

    selector = create_selector()
    for step, score in enumerate([0.5, 0.75, 0.75, 0.25]):
        selector.evaluate_step(step, {"score": np.array(score)})
    resumed = create_selector()
    resumed.evaluate_step(4, {"score": np.array(0.5)})
    assert (resumed.best_step, resumed.best_variables["score"]) == (2, 0.75)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [((0.8, 0.895, 0.9), 1), ((0.8, 0.85, 0.9), 2), ((0.9, 0.895, 0.8), 0), ((0.9, 0.91, 0.8), 1)],
)
def test_average_is_selected_near_the_best_but_never_below_the_start(tmp_path, scores, expected):
    selector = ModelSelector(tmp_path, ModelConfig(), lambda variables: {SELECTION_METRIC: scores[int(variables["x"])]})
    initial, trained = {"x": np.array(0.0)}, {"x": np.array(2.0)}
    selector.evaluate_step(0, initial)
    selector.evaluate_step(10, trained)
    assert selector.select_average(initial, trained, step=10, initial_fraction=0.5) == (expected == 1)
    assert selector.best_variables["x"] == expected


def test_selection_metric_counts_a_wrong_class_as_a_false_positive():
    boxes = np.array([[50, 50, 24, 10, 0], [150, 50, 24, 10, 0.0]])
    labels = Labels(boxes, np.array([0, 1]), *np.zeros((2, 2), bool))
    detections = Detections(boxes, np.array([0.9, 0.8]), np.array([0, 0]), np.ones(2))
    metrics = compute_validation_metrics(match_detections([labels], [detections]))
    assert (metrics["ap"], metrics["class_aware_ap"], metrics[SELECTION_METRIC]) == (1, 0.5, 0.75)
