"""The settings that join a first stage and its refiner."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from ossd_jax.models.config import convert_lists_to_tuples


@dataclasses.dataclass(frozen=True)
class CascadeConfig:
    """Stored with a refiner's weights. The defaults are those of weights format 2, which stores none.

    Lengths are in pixels at the first stage's gsd.
    """

    proposal_score: float = 0.1
    """The lowest first-stage score that is kept, whatever `min_score` is."""
    refinement_score: float = 0.0
    """A proposal below this score keeps the first stage's result, since the refiner would seldom accept it."""
    first_stage_transforms: tuple[int, ...] = (0, 3, 4, 7)
    """The rotations and flips that the first stage averages without TTA. Empty runs it once."""
    refiner_transforms: tuple[int, ...] = (0, 3)
    """The same for the refiner, with at least one."""
    roi_margins: tuple[float, float] = (36, 26)
    """What an RoI shows beyond its box's length and width. Fixed margins leave a bus enough pixels for its cab."""
    finest_source: float = 2 / 3
    """A source with smaller pixels is downsampled to this size first, because bilinear sampling would alias."""
    coarsest_source: float = 1.1
    """A file is read at the coarsest power-of-two reduction whose pixels are at most this size."""
    score_weights: tuple[float, float] = (1 / 4, 1 / 2)
    """The weights of the refiner's and the first stage's logits in the final score."""
    front_weights: tuple[float, float] = (2 / 3, 1 / 3)
    """The same for the front."""

    def get_min_proposal_score(self, min_score: float) -> float:
        """Returns the lowest first-stage score from which a detection can reach `min_score`."""
        return max(self.proposal_score, min(self.refinement_score, min_score))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Returns the config for `values`, as read from JSON."""
        return cls(**convert_lists_to_tuples(values))
