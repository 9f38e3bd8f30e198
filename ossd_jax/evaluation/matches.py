"""Matches detections to ground-truth labels."""

import dataclasses
from collections.abc import Sequence, Sized

import numpy as np
from jaxtyping import Bool, Float, Int

from ossd_jax.evaluation.box_pairs import find_overlapping_pairs
from ossd_jax.geometry.boxes import compute_axis_aligned_boxes, compute_heading_error
from ossd_jax.geometry.nms import argsort_descending
from ossd_jax.records import Detections, Labels

# An unmatched detection is not scored from this intersection over minimum area with an ignored label.
_MIN_IGNORED_INTERSECTION = 0.5

type AxisAligned = bool | Sequence[bool] | Bool[np.ndarray, " images"]


@dataclasses.dataclass(frozen=True, eq=False)
class MatchResult:
    """One row for each scored detection, by descending score, and the ground truth."""

    detections: Detections
    image: Int[np.ndarray, " n"]
    """The index of each detection's image."""
    label: Int[np.ndarray, " n"]
    """The row of `ground_truth` that a true positive matches. Undefined where `hit` is False."""
    hit: Bool[np.ndarray, " n"]
    """True for a true positive."""
    ground_truth: Labels
    """The labels of all images, without the ignored ones."""
    ground_truth_image: Int[np.ndarray, " labels"]
    axis_aligned: Bool[np.ndarray, " images"]
    """One flag for each image: True where its labels are axis-aligned boxes, which say nothing about angles."""

    @property
    def scores(self) -> Float[np.ndarray, " n"]:
        return self.detections.scores

    @property
    def true_angles(self) -> Float[np.ndarray, " n"]:
        """The angle of the matched label for a true positive, and of the detection for a false positive."""
        angles = self.detections.boxes[:, 4].copy()
        angles[self.hit] = self.ground_truth.boxes[self.label[self.hit], 4]
        return angles

    @property
    def heading_error(self) -> Float[np.ndarray, " n"]:
        """Degrees from 0 to 180, and 0 for a false positive."""
        return np.degrees(compute_heading_error(self.detections.boxes[:, 4], self.true_angles))

    @property
    def axis_known(self) -> Bool[np.ndarray, " n"]:
        """True for the true positives on rotated labels."""
        return self.hit & ~self.axis_aligned[self.image]

    @property
    def front_known(self) -> Bool[np.ndarray, " n"]:
        """True for the true positives on labels with a known front."""
        is_known = self.axis_known
        is_known[is_known] = self.ground_truth.front_known[self.label[is_known]]
        return is_known

    @property
    def false_negative(self) -> Bool[np.ndarray, " labels"]:
        """True for the unmatched rows of `ground_truth`."""
        return np.bincount(self.label[self.hit], minlength=len(self.ground_truth)) == 0

    def select_rows(self, rows: Bool[np.ndarray, " n"]) -> "MatchResult":
        """Returns the detections in the mask `rows`, with the ground truth unchanged."""
        return dataclasses.replace(
            self, detections=self.detections[rows], image=self.image[rows], label=self.label[rows], hit=self.hit[rows]
        )

    def filter_by_score(self, min_score: float) -> "MatchResult":
        """Returns the matches at the threshold `min_score`. Greedy matching does not depend on lower scores."""
        return self.select_rows(self.scores >= min_score)


def _get_image_indices(per_image: Sequence[Sized]) -> Int[np.ndarray, " n"]:
    return np.repeat(np.arange(len(per_image)), [len(rows) for rows in per_image])


def _align_boxes(boxes: Float[np.ndarray, "n 5"], mask: Bool[np.ndarray, " n"]) -> Float[np.ndarray, "n 5"]:
    """Returns `boxes` with the rows in `mask` replaced by their axis-aligned bounding boxes."""
    aligned = boxes.astype(np.float64)
    aligned[mask] = compute_axis_aligned_boxes(aligned[mask])
    return aligned


class IouTable:
    """The IoUs between the detections and labels of each image, computed once for any number of thresholds.

    The arguments are those of `match_detections`.
    """

    def __init__(
        self, labels: Sequence[Labels], detections: Sequence[Detections], *, axis_aligned: AxisAligned = False
    ) -> None:
        if len(labels) != len(detections):
            raise ValueError(
                f"labels and detections must cover the same images, got {len(labels)} and {len(detections)}"
            )
        ground_truth = Labels.concatenate(labels)
        ground_truth_image = _get_image_indices(labels)
        concatenated = Detections.concatenate(detections)
        order = argsort_descending(concatenated.scores)
        self._detections = concatenated[order].replace_boxes(concatenated.boxes[order].astype(np.float64))
        self._image = _get_image_indices(detections)[order]
        self._ground_truth = ground_truth[~ground_truth.ignore]
        self._ground_truth_image = ground_truth_image[~ground_truth.ignore]
        self._axis_aligned = np.broadcast_to(np.asarray(axis_aligned, bool), len(labels))

        detection_boxes = _align_boxes(self._detections.boxes, self._axis_aligned[self._image])
        label_boxes = _align_boxes(ground_truth.boxes, self._axis_aligned[ground_truth_image])
        rows, columns, iou, intersection_over_min = find_overlapping_pairs(
            detection_boxes, self._image, label_boxes, ground_truth_image
        )
        is_ignored = ground_truth.ignore[columns]
        self._is_on_ignored_label = (
            np.bincount(rows[is_ignored & (intersection_over_min >= _MIN_IGNORED_INTERSECTION)], minlength=len(order))
            > 0
        )

        rows = rows[~is_ignored]
        columns = (np.cumsum(~ground_truth.ignore) - 1)[columns[~is_ignored]]
        iou = iou[~is_ignored]
        pair_order = np.lexsort((columns, -iou, rows))
        self._rows = rows[pair_order]
        self._columns = columns[pair_order]
        self._iou = iou[pair_order]

    def _assign_greedily(self, pairs: Int[np.ndarray, " pairs"], iou: float) -> MatchResult:
        """Accepts each of `pairs` in order if it reaches `iou` and its detection and label are both unmatched."""
        # An IoU that is exactly the threshold must not fall short of it by rounding.
        pairs = pairs[self._iou[pairs] >= iou - 1e-12]
        assignments: dict[int, int] = {}
        matched_labels = set()
        for row, column in zip(self._rows[pairs].tolist(), self._columns[pairs].tolist(), strict=True):
            if row not in assignments and column not in matched_labels:
                assignments[row] = column
                matched_labels.add(column)
        hit = np.zeros(len(self._detections), bool)
        hit[list(assignments)] = True
        label = np.zeros(len(self._detections), int)
        label[list(assignments)] = list(assignments.values())
        matches = MatchResult(
            self._detections, self._image, label, hit, self._ground_truth, self._ground_truth_image, self._axis_aligned
        )
        return matches.select_rows(hit | ~self._is_on_ignored_label)

    def match_greedily(self, iou: float = 0.5) -> MatchResult:
        """Gives each detection, by descending score, the unmatched label with the highest IoU, if `iou` or more."""
        return self._assign_greedily(np.arange(len(self._rows)), iou)

    def match_by_iou(self, iou: float, *, min_score: float) -> MatchResult:
        """Gives each label the detection with the highest IoU, if `iou` or more (Tang et al., section 4.1.2).

        Only detections from `min_score` take part. A lower score can win, so the result holds for that threshold alone.
        """
        pairs = np.argsort(-self._iou, kind="stable")
        pairs = pairs[self._detections.scores[self._rows[pairs]] >= min_score]
        return self._assign_greedily(pairs, iou).filter_by_score(min_score)


def match_detections(
    labels: Sequence[Labels], found: Sequence[Detections], *, iou: float = 0.5, axis_aligned: AxisAligned = False
) -> MatchResult:
    """Matches detections to labels by descending score. All classes count as one.

    Args:
        labels: The labels of each image.
        found: The detections of each image, in the same order.
        iou: The minimum IoU of a true positive.
        axis_aligned: Whether the labels are axis-aligned boxes: one flag for all images, or one for each. In those
            images a detection is compared by its axis-aligned bounding box, and its angle is not scored.
    """
    return IouTable(labels, found, axis_aligned=axis_aligned).match_greedily(iou)
