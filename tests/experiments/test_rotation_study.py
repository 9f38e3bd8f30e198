"""The command, with one dense layer in place of ResNet-18, which is slow to compile and has its own tests."""

import csv
import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
import trimesh

from experiments import rotation_study
from ossd_jax import InputError
from ossd_jax.rotation_study import network, study, training
from ossd_jax.rotation_study.runs import RunSpec


class StubBackbone(nn.Module):
    width: int
    mixed_precision: bool

    @nn.compact
    def __call__(self, images, *, train):
        return [nn.relu(nn.Dense(self.width)(images.reshape(len(images), 1, 1, -1) / 64 - 1.5))]


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "ResNet18", StubBackbone)
    for index, extents in enumerate([(3, 2, 1), (1, 2, 3)]):
        box = trimesh.creation.box(extents)
        box.visual.vertex_colors = (box.vertices > 0).astype(np.uint8) * 255
        box.export(tmp_path / f"obj_{index:06}.ply")

    def run_command(workdir, **overrides):
        settings = {"data": tmp_path, "data_dir": tmp_path / "tfds", "size": 32, "study.batch_size": 12}
        settings |= {"study.epochs": 12, "study.save_every": 12, "study.optimizer.warmup_steps": 5}
        for motion in ("z", "so3"):
            settings |= {f"{motion}.objects": 2, f"{motion}.views": 24, f"{motion}.test_views": 24}
            settings |= {f"{motion}.representations": (), f"{motion}.regimes": ("rotation",)}
        flags = [f"--config.{key}={value}" for key, value in (settings | overrides).items()]
        assert rotation_study.main([f"--workdir={tmp_path / workdir}", *flags]) == 0
        with (tmp_path / workdir / "results.csv").open() as file:
            return {(row["representation"], row["regime"], int(row["epoch"])): row for row in csv.DictReader(file)}

    return run_command


def test_rotation_study_learns_and_writes_report(run_study, tmp_path):
    overrides = {"z.representations": ("cos_sin",), "z.regimes": ("class", "rotation_then_class")}
    rows = run_study("run", **overrides, **{"so3.representations": ("codebook",)})
    assert float(rows["cos_sin", "rotation", 0]["mean_error"]) > 45
    assert float(rows["cos_sin", "rotation", 12]["mean_error"]) < 10
    assert float(rows["none", "class", 12]["class_accuracy"]) == 1
    assert float(rows["cos_sin", "rotation_then_class", 12]["class_accuracy"]) == 1
    assert rows["cos_sin", "rotation", 12]["class_accuracy"] == rows["none", "class", 12]["mean_error"] == ""
    assert float(rows["codebook", "rotation", 12]["mean_error"]) < 90  # Chance level is 126 degrees.

    load_variables = functools.partial(training.load_saved_variables, tmp_path / "run/checkpoints")
    child = RunSpec("z", "cos_sin", "rotation_then_class", 0)
    jax.tree.map(np.testing.assert_array_equal, load_variables(child, 0), load_variables(child.parent, 12))
    report = (tmp_path / "run/report.md").read_text("utf-8")
    for name in ("z_pca_before_training", "z_pca_cos_sin", "z_error_by_angle", "so3_error_distribution"):
        assert f"({name}.png)" in report and (tmp_path / f"run/{name}.png").is_file()


def test_rotation_study_resumes_exactly_and_rejects_changed_config(run_study, monkeypatch):
    monkeypatch.setattr(study, "plot_study_figures", lambda histories: {})
    overrides = {"so3.representations": ("quaternion",), "so3.regimes": ("both",), "study.save_every": 6}
    calls = []
    measure_network = training.measure_network

    def interrupt_second_measurement(*arguments, **options):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return measure_network(*arguments, **options)

    monkeypatch.setattr(training, "measure_network", interrupt_second_measurement)
    with pytest.raises(KeyboardInterrupt):
        run_study("interrupted", **overrides)
    assert run_study("interrupted", **overrides) == run_study("reference", **overrides)

    monkeypatch.setattr(training, "run_training_loop", None)
    run_study("interrupted", **overrides)
    with pytest.raises(InputError, match=r"study\.epochs is 12, not 6"):
        run_study("interrupted", **overrides, **{"study.epochs": 6})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=fast"], "not a config of the rotation study"),
        (["--config=rotation_full", "--config.data=nowhere"], "nowhere: no meshes"),
        (["--config.data=meshes", "--config.study.pretrained=True"], "study.width must be 64"),
        ([], "--config.data=MESHES is required"),
    ],
)
def test_rotation_study_rejects_invalid_config_without_writing(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        rotation_study.main([f"--workdir={tmp_path / 'run'}", *arguments])
    assert not (tmp_path / "run").exists()
