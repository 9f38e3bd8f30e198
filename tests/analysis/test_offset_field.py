import numpy as np
import pytest

from ossd_jax.analysis.offset_field import estimate_offset_field
from ossd_jax.analysis.vehicle_pairs import Vehicles, match_vehicles
from tests.layer_fixtures import convert_to_ground_boxes, create_parking_bays

EAST = np.array([1, 0, 0, 0, 0])


def make_vehicles(boxes, origin=(11.5, 48.1)):
    flags = np.ones(len(boxes), bool)
    return Vehicles(convert_to_ground_boxes(boxes, origin), flags, flags)


def simulate_dates(bays, compute_offsets, *, seed, noise=0.1, stay_fraction=0.5):
    """Returns the boxes of two dates, and the bays that are occupied on both. The others are occupied on one."""
    rng = np.random.default_rng(seed)
    state = rng.choice(3, len(bays), p=[stay_fraction, (1 - stay_fraction) / 2, (1 - stay_fraction) / 2])
    moved = bays.copy()
    moved[:, :2] += compute_offsets(bays[:, :2]) + rng.normal(0, noise, (len(bays), 2))
    order = np.argsort(state, kind="stable")
    return bays[order][state[order] != 1], moved[order][state[order] != 2], int((state == 0).sum())


def compute_match_accuracy(before, after, stayed_count, origin=(11.5, 48.1)):
    earlier, later = make_vehicles(before, origin), make_vehicles(after, origin)
    field = estimate_offset_field(earlier, later)
    matches = match_vehicles(earlier, later.translate_by(-field.get_offsets(later.ground_boxes[:, :2])))
    is_correct = (matches[:, 0] == matches[:, 1]) & (matches[:, 0] < stayed_count)
    return is_correct.sum() / max(stayed_count, len(matches))


@pytest.mark.parametrize("offset", [(0, 0), (1.5, 0), (-1.25, 0), (2.5, 0), (5, 0), (-6, 7)])
def test_offset_is_not_aliased_by_rows_of_identical_cars(offset):
    bays = create_parking_bays(row_count=6, bay_count=40)
    after = bays[np.random.default_rng(0).random(len(bays)) > 1 / 3] + [*offset, 0, 0, 0]
    assert estimate_offset_field(make_vehicles(bays), make_vehicles(after)).median_offset == pytest.approx(
        offset, abs=0.05
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "compute_offsets",
    [
        pytest.param(lambda points: points[:, :1] * [0.006, 0.002] - [2, 0], id="drift"),
        pytest.param(lambda points: np.where(points[:, :1] < 400, [1.5, 0], [-2, 1.5]), id="seam"),
    ],
)
def test_offset_follows_drift_and_seams_between_car_parks(compute_offsets, seed):
    car_parks = [create_parking_bays(row_count=4, bay_count=24, seed=index) + 120 * index * EAST for index in range(8)]
    car_parks = [bays for bays in car_parks if not 340 < bays[0, 0] < 400]
    assert compute_match_accuracy(*simulate_dates(np.vstack(car_parks), compute_offsets, seed=seed)) > 0.98


def test_offset_crosses_longitude_180():
    dates = simulate_dates(create_parking_bays(row_count=4, bay_count=30, seed=1), lambda _: [3, -1], seed=0)
    assert compute_match_accuracy(*dates, origin=(179.9997, -16.8)) == 1


@pytest.mark.parametrize("count, shift, is_offset", [(1, 1.5, True), (1, 6, False), (4, 6, True)])
def test_few_vehicles_support_only_a_small_offset(count, shift, is_offset):
    boxes = np.array([[40 * index, 0, 30 * index, 4.5, 1.8] for index in range(count)], float)
    field = estimate_offset_field(make_vehicles(boxes), make_vehicles(boxes + shift * EAST))
    assert field.median_offset == (pytest.approx((shift, 0), abs=0.05) if is_offset else None)


@pytest.mark.parametrize("count", [0, 5, 50, 1000])
def test_unrelated_vehicles_give_no_offset(count):
    rng = np.random.default_rng(count)
    size = 12 * count**0.5
    dates = [make_vehicles(rng.uniform([0, 0, 0, 4, 1.7], [size, size, 360, 5, 2], (count, 5))) for _ in range(2)]
    assert estimate_offset_field(*dates).median_offset is None


def test_probe_decides_between_aliases():
    row = create_parking_bays(row_count=1, bay_count=11)
    before, after = make_vehicles(row[:-1]), make_vehicles(row[1:] - EAST)
    assert estimate_offset_field(before, after).median_offset == pytest.approx((1.5, 0), abs=0.05)
    field = estimate_offset_field(before, after, probe=lambda _: np.array([-0.9, 0.1]))
    assert field.median_offset == pytest.approx((-1, 0), abs=0.05)
