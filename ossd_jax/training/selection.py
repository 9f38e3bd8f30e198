"""Model selection: keeps the variables that score best on the validation split, across interruptions."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from ossd_jax.evaluation.matches import MatchResult
from ossd_jax.evaluation.metrics import score_matches
from ossd_jax.inference.weights import Weights, load_weights, save_weights
from ossd_jax.models.config import ModelConfig
from ossd_jax.models.network import Variables

SELECTION_METRIC = "selection_ap"
BEST_WEIGHTS_FILE = "model_selection/best.safetensors"
# How much `SELECTION_METRIC` averaged weights may lose: they generalize better than one validation split can show.
_AVERAGING_TOLERANCE = 0.01


def compute_validation_metrics(matches: MatchResult) -> dict[str, float]:
    """Returns the metrics of `matches` that a run logs.

    `class_aware_ap` counts a match of the wrong class as a false positive, and `SELECTION_METRIC` is its mean with
    `ap`. The class-agnostic `ap` alone would prefer starting weights that cannot tell new classes apart.
    """
    metrics = score_matches(matches)
    has_correct_class = matches.hit.copy()
    has_correct_class[matches.hit] = (
        matches.detections.classes[matches.hit] == matches.ground_truth.classes[matches.label[matches.hit]]
    )
    logged_metrics = {name: metrics[name] for name in ("ap", "f1", "direction_accuracy") if name in metrics}
    class_aware_ap = score_matches(dataclasses.replace(matches, hit=has_correct_class))["ap"]
    return logged_metrics | {"class_aware_ap": class_aware_ap, SELECTION_METRIC: (metrics["ap"] + class_aware_ap) / 2}


class ModelSelector:
    """Tracks the variables with the highest `SELECTION_METRIC`. The later step wins a tie.

    Args:
        workdir: The run's directory, where the best variables so far are stored.
        config: The network that the variables belong to.
        evaluate: Returns the validation metrics of variables.
    """

    def __init__(
        self, workdir: Path, config: ModelConfig, evaluate: Callable[[Variables], Mapping[str, float]]
    ) -> None:
        self._path = workdir / BEST_WEIGHTS_FILE
        self._config = config
        self._evaluate = evaluate
        self._metrics_by_step: dict[int, Mapping[str, float]] = {}
        self.best_score = -1.0
        self.best_step = -1
        self.best_variables: Variables = {}
        if self._path.is_file():
            # Evaluated again, because the validation images may have changed since the file was written.
            stored = load_weights(self._path)
            self.evaluate_step(stored.training["steps"], stored.variables)

    def _set_best(self, score: float, step: int, variables: Variables) -> None:
        self.best_score = score
        self.best_step = step
        self.best_variables = variables

    def evaluate_step(self, step: int, variables: Variables) -> Mapping[str, float]:
        """Returns the validation metrics of the `variables` after `step`, and keeps them if they are the best."""
        if step not in self._metrics_by_step:
            self._metrics_by_step[step] = self._evaluate(variables)
            score = self._metrics_by_step[step][SELECTION_METRIC]
            if (score, step) > (self.best_score, self.best_step):
                self._set_best(score, step, variables)
                save_weights(Weights(self._config, variables, training={"steps": step}), self._path)
        return self._metrics_by_step[step]

    def select_average(self, initial: Variables, trained: Variables, *, step: int, initial_fraction: float) -> bool:
        """Selects a weighted average of `initial` and `trained` if it validates well, and returns whether it did.

        Fine-tuning on a few scenes forgets other imagery, and the average restores most of it. The average must score
        at least as high as `initial`, and within `_AVERAGING_TOLERANCE` of the best.

        Args:
            initial: The variables of step 0.
            trained: The variables after `step`.
            step: The step to report for the average.
            initial_fraction: The weight of `initial` in the average.
        """
        average = jax.tree.map(
            lambda before, after: np.asarray(initial_fraction * before + (1 - initial_fraction) * after),
            initial,
            trained,
        )
        score = self._evaluate(average)[SELECTION_METRIC]
        initial_score = self.evaluate_step(0, initial)[SELECTION_METRIC]
        if score < max(initial_score, self.best_score - _AVERAGING_TOLERANCE):
            return False
        self._set_best(score, step, average)
        return True
