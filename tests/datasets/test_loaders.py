import collections

import grain
import pytest

from ossd_jax.records import Labels
from ossd_jax.training.examples import ExampleRef, sample_records


def make_records(weights):
    return [
        ExampleRef(None, index, f"{index}.png", "", 0.2, Labels.empty(), sampling_weight=weight)
        for index, weight in enumerate(weights)
    ]


def test_sample_records_follows_sampling_weights():
    samples = sample_records(make_records([1, 1, 1, 4, 0.5, 0.5]), seed=3)
    counts = collections.Counter(samples[step].index for step in range(1600))
    assert [counts[index] for index in range(6)] == pytest.approx([200, 200, 200, 800, 100, 100], abs=3)


def test_sample_records_depends_only_on_seed_and_index():
    records = make_records([1] * 20 + [3] * 20)

    def get_indices(seed, steps):
        samples = sample_records(records, seed=seed)
        return [samples[step].index for step in steps]

    assert get_indices(0, range(100, 200)) == get_indices(0, range(200))[100:]
    assert get_indices(0, range(100)) != get_indices(1, range(100))


def test_sample_records_with_equal_weights_keeps_the_order_that_stored_checkpoints_expect():
    records = make_records([2] * 9)

    def draw_number(record, rng):
        return record.index, rng.random()

    expected = grain.MapDataset.source(records).seed(5).shuffle().repeat().random_map(draw_number)
    actual = sample_records(records, seed=5).random_map(draw_number)
    assert list(actual[:30]) == list(expected[:30])
