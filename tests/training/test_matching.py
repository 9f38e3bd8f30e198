import jax
import numpy as np
import pytest

from ossd_jax.training.matching import ASSIGNMENT_RULES, Targets, assign_priors


def format_assignments(priors, boxes, rule, *, ignore=False, valid=True, allow_low_quality_matches=False):
    """Returns for each prior the index of its label, "-" for background, or "?" for neither."""
    boxes = np.array(boxes, np.float32)
    flags = (np.broadcast_to(flag, len(boxes)) for flag in (True, ignore, valid))
    targets = Targets(boxes, np.zeros(len(boxes), int), *flags)
    result = jax.jit(assign_priors, static_argnames=["rule", "allow_low_quality_matches"])(
        np.array(priors, np.float32),
        targets,
        rule=ASSIGNMENT_RULES[rule],
        allow_low_quality_matches=allow_low_quality_matches,
    )
    assert not (result.is_positive & result.is_negative).any()
    return "".join(
        str(label) if positive else "-" if negative else "?" for label, positive, negative in zip(*result, strict=True)
    )


def test_tang_rule_allows_a_size_factor_of_1_5():
    sizes = [(30, 12), (44, 17), (21, 8.1), (46, 12), (19, 12), (30, 19), (30, 7.9), (12, 30)]
    assert format_assignments([(0, 0, *size) for size in sizes], [(0, 0, 30, 12, 1.0)], "tang") == "000-----"


def test_tang_rule_requires_a_centre_inside_the_rotated_box():
    # The box points down and to the right. (10, 10) is 14.1 px ahead of its centre, and (5, -5) is 7.1 px aside.
    centres = [(10, 10), (-10, -10), (4, -4), (11, 11), (5, -5), (10, -10)]
    assert (
        format_assignments([(*centre, 30, 12) for centre in centres], [(0, 0, 30, 12, np.pi / 4)], "tang") == "000---"
    )


def test_iou_rule_matches_the_axis_aligned_box_from_iou_0_5():
    # The axis-aligned box is 20 wide and 40 high. Shifts of 13 and 14 px leave 27/53 and 26/54.
    priors = [(0, 0, 20, 40), (0, 13, 20, 40), (0, 14, 20, 40), (0, 0, 40, 20)]
    assert format_assignments(priors, [(0, 0, 40, 20, np.pi / 2)], "overlap") == "00--"


def test_centre_rule_matches_the_central_region():
    centres = [(11, 0), (13, 0), (0, 9), (0, 11)]
    assert format_assignments([(*centre, 16, 16) for centre in centres], [(0, 0, 40, 20, 0)], "centre") == "0-0-"


@pytest.mark.parametrize("rule", ASSIGNMENT_RULES)
def test_assign_priors_makes_low_quality_matches_only_if_allowed(rule):
    priors, boxes = [(100, 0, 12, 12), (8, 0, 12, 12)], [(0, 0, 8, 4, 0)]
    assert format_assignments(priors, boxes, rule) == "--"
    assert format_assignments(priors, boxes, rule, allow_low_quality_matches=True) == "-0"


def test_assign_priors_reserves_the_best_prior_of_each_label():
    priors = [(0, 0, 16, 16), (4, 0, 16, 16)]
    assert (
        format_assignments(priors, [(0, 0, 60, 20, 0), (7, 0, 8, 4, 0)], "centre", allow_low_quality_matches=True)
        == "01"
    )


@pytest.mark.parametrize("rule", ASSIGNMENT_RULES)
def test_assign_priors_skips_padding(rule):
    priors = [(0, 0, 30, 12), (1, 1, 1, 1), (90, 0, 30, 12)]
    boxes = [(0, 0, 30, 12, 0), (0, 0, 0, 0, 0), (np.nan,) * 5, (90, 0, 30, 12, 0)]
    assert (
        format_assignments(
            priors,
            boxes,
            rule,
            valid=[False, False, False, True],
            ignore=[False, True, False, False],
            allow_low_quality_matches=True,
        )
        == "--3"
    )


@pytest.mark.parametrize("rule", ASSIGNMENT_RULES)
def test_assign_priors_leaves_ignored_labels_neither_positive_nor_negative(rule):
    priors = [(0, 0, 30, 12), (14, 0, 3, 3), (90, 0, 30, 12), (50, 0, 30, 12)]
    assert format_assignments(priors, [(0, 0, 30, 12, 0), (90, 0, 30, 12, 0)], rule, ignore=[True, False]) == "??1-"
