import numpy as np
import pytest
import shapely

from ossd_jax.analysis.movements import Trajectory, count_crossings, find_crossings, find_movement

LINE = shapely.LineString([(0, 0), (5, 0), (10, 0)])
ZONES = {"west": shapely.box(0, 0, 2, 10), "east": shapely.box(20, 0, 22, 10)}


def make_trajectory(*points):
    return Trajectory("car", np.arange(len(points), dtype=float), np.array(points, float))


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(3, -3), (3, 1)], [(0.75, "left_to_right")]),
        ([(5, 2), (5, 0), (5, -2)], [(1, "right_to_left")]),
        ([(11, -2), (11, 2)], []),
        ([(3, -2), (3, 0.2), (3, -0.2), (3, 0.2), (3, 4)], [(2.5, "left_to_right")]),
        ([(3, -2), (3, 2), (6, -2)], [(0.5, "left_to_right"), (1.5, "right_to_left")]),
    ],
    ids=["plain", "through_vertex", "past_end", "jitter", "u_turn"],
)
def test_find_crossings_counts_each_passage_once(points, expected):
    assert find_crossings(make_trajectory(*points), LINE) == expected


def test_count_crossings_lists_every_interval():
    trajectories = [make_trajectory((3, -9), (3, -5), (3, -1), (3, 3))]
    table = count_crossings(trajectories, {"a": LINE}, class_names=["car"], duration=3, interval=2)
    assert (table["start"], table["end"], table["count"]) == ([0, 0, 2, 2], [2, 2, 3, 3], [0, 0, 1, 0])


def test_find_movement_tells_passages_from_u_turns_and_jitter():
    assert find_movement(make_trajectory((-5, 5), (10, 5), (30, 5)), ZONES)[1:] == ("west", "east")
    assert find_movement(make_trajectory((1, 2), (10, 5), (1, 8)), ZONES)[1:] == ("west", "west")
    assert find_movement(make_trajectory((1, 5), (2.2, 5), (1.9, 5), (10, 5)), ZONES) is None
