import itertools

import jax
import numpy as np
import pytest
from scipy.linalg import eigh
from scipy.spatial.transform import Rotation
from scipy.special import log_softmax

from ossd_jax import InputError
from ossd_jax.rotation_study.measurement import Measurement
from ossd_jax.rotation_study.network import compute_study_losses, create_network
from ossd_jax.rotation_study.plots import compute_principal_components, compute_sector_means
from ossd_jax.rotation_study.rendered_dataset import RenderedDataset
from ossd_jax.rotation_study.report import format_summary_table
from ossd_jax.rotation_study.runs import REGIMES, RunSpec, StudyConfig, plan_runs


def test_plan_runs_deduplicates_class_runs_and_orders_parents_first():
    runs = plan_runs("z", representations=["angle", "bins"], regimes=REGIMES[::-1], seeds=[0, 1])
    assert len(runs) == len({run.name for run in runs}) == 2 * (2 * 3 + 1)
    runs = plan_runs("so3", representations=["six_d"], regimes=["rotation_then_class"], seeds=[3])
    assert [run.name for run in runs] == [
        "so3-six_d-rotation-seed3",
        "so3-six_d-rotation_then_class-seed3",
    ]


def test_plan_runs_rejects_representation_of_other_motion():
    with pytest.raises(InputError, match=r"so3\.representations must contain only .*, got 'cos_sin'"):
        plan_runs("so3", representations=["cos_sin"], regimes=REGIMES, seeds=[0])


def test_saved_epochs_include_last_epoch():
    assert StudyConfig(epochs=25).saved_epochs == [0, 10, 20, 25]


def test_network_has_published_layer_shapes():
    network = create_network(RunSpec("so3", "six_d", "both", 0), StudyConfig(), class_count=33)
    params = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.uint8))["params"]
    shapes = [params[name]["kernel"].shape for name in ("hidden", "head_rotation", "head_class")]
    assert shapes == [(512, 256), (256, 6), (256, 33)]


@pytest.mark.parametrize(
    ("representation", "regime", "output", "expected"),
    [
        ("angle", "rotation", [1.0], {"rotation": (1.5 * np.pi - 1) ** 2}),
        ("cos_sin", "both", [0.5, 1.0], {"rotation": (0.5**2 + 2**2) / 2, "class": np.log(3)}),
        ("bins", "rotation", [0.0, 1, 2, 4], {"rotation": -log_softmax([0, 1, 2, 4])[3]}),
        ("cos_sin", "rotation_then_class", [0.5, 1.0], {"class": np.log(3)}),
    ],
)
def test_study_losses_match_formulas_at_270_degrees(representation, regime, output, expected):
    batch = {"rotation": Rotation.from_rotvec([[0, 0, 270]], degrees=True).as_matrix(), "label": np.array([2])}
    outputs = {"rotation": np.array([output]), "class": np.zeros((1, 3))}
    losses = compute_study_losses(
        outputs, batch, run=RunSpec("z", representation, regime, 0), config=StudyConfig(bins=4)
    )
    assert {name: float(loss) for name, loss in losses.items()} == pytest.approx(expected, rel=1e-5)


def test_iterate_batches_resumes_mid_epoch():
    dataset = RenderedDataset(np.arange(10), np.arange(10), np.arange(10))

    def get_labels(step, count):
        return [
            batch["label"] for batch in itertools.islice(dataset.iterate_batches(step, batch_size=3, seed=1), count)
        ]

    all_labels = np.array(get_labels(0, 9))
    np.testing.assert_array_equal(get_labels(4, 5), all_labels[4:])
    assert [len(set(epoch)) for epoch in all_labels.reshape(3, 9)] == [9, 9, 9]
    assert (all_labels[:3] != all_labels[3:6]).any()


def test_principal_components_match_covariance_eigenvectors():
    rows = np.random.default_rng(0).normal(5, [1, 9, 3, 0.1, 6], (50, 5))
    expected = (rows - rows.mean(axis=0)) @ eigh(np.cov(rows.T))[1][:, :-4:-1]
    np.testing.assert_allclose(np.abs(compute_principal_components(rows)), np.abs(expected), atol=1e-9)


def test_sector_means_wrap_angles_and_omit_empty_sectors():
    angles, means = compute_sector_means(np.array([10.0, 30, -10, 360]), np.array([1.0, 2, 50, 6]), sector_count=4)
    np.testing.assert_allclose([angles, means], [[40 / 3, 350], [3, 50]])


def test_discontinuity_error_includes_both_sides_of_zero():
    empty = np.zeros(0)
    measurement = Measurement(np.array([3.0, 355, 180, 20]), empty, empty, np.array([30.0, 90, 1, 3]), empty, empty)
    assert measurement.compute_metrics(has_discontinuity=True) == {
        "mean_error": 31,
        "median_error": 16.5,
        "error_at_seam": 60,
        "error_elsewhere": 2,
    }


def test_summary_table_shows_mean_deviation_and_missing_seeds():
    rows = [{"name": "a", "x": 1, "y": 5}, {"name": "b", "x": 7}, {"name": "a", "x": 3}]
    lines = format_summary_table(rows, keys=["name"], metrics=["x", "y"]).splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    assert cells == [["a", "2", "2 ± 1.4", "5 (1 of 2)"], ["b", "1", "7", "-"]]
