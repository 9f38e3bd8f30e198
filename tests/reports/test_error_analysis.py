import numpy as np

from ossd_jax.evaluation.matches import match_detections
from ossd_jax.records import Detections, Labels
from ossd_jax.reports.error_analysis import create_error_table


def test_error_table_counts_each_error_once_per_grouping():
    # The dark image has two adjacent cars: a false negative and a reversed front. The bright one has a false positive.
    cars = np.array([[50, 50, 45, 20, 0], [50, 72, 45, 20, 0]], float)
    labels = [Labels.empty(), Labels(cars, np.zeros(2, int), np.ones(2, bool), np.zeros(2, bool))]
    bus, reversed_car = (
        Detections(np.array([box]), np.ones(1), np.array([class_index]), np.ones(1))
        for box, class_index in [([60.0, 60, 40, 9, 1], 1), ([50.0, 50, 45, 20, np.pi], 0)]
    )
    images = [np.full((100, 100, 3), level, np.uint8) for level in (200, 30)]
    table = create_error_table(
        match_detections(labels, [bus, reversed_car]), images, np.array([0.3, 0.1]), ("car", "bus")
    )
    rows = {name: " ".join(counts) for name, *counts in table.rows if set(counts) != {"0"}}
    car_groups = [
        "class: car",
        "length, m: 4 to 6",
        "brightness: under 60",
        "close neighbours: 1 to 2",
        "gsd, m: under 0.15",
    ]
    bus_groups = ["class: bus", "length, m: 10 or more", "brightness: 170 or more", "close neighbours: under 1"]
    expected = dict.fromkeys(car_groups, "2 1 0 1 1") | dict.fromkeys(
        [*bus_groups, "gsd, m: 0.25 or more"], "0 0 1 0 0"
    )
    assert rows == expected
