"""Trains yolo26n-obb from scratch on a config's data and at its resolution, and scores it with `ossd evaluate`.

Usage: python -m experiments.benchmark.peer_training --workdir=DIR --labels=VAL [--minutes=40] [--config.data=TRAIN]
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from absl import flags
from ml_collections import ConfigDict

from experiments import evaluate
from experiments.benchmark.timing import BaselineWorkers
from experiments.common import command
from experiments.common.config_loading import parse_config
from ossd_datasets.loaders import CropLoader
from ossd_datasets.training_data import load_training_data
from ossd_jax.errors import InputError
from ossd_jax.formats.labels.common.polygons import normalize_to_long_edge
from ossd_jax.formats.labels.registry import read_labels, write_labels
from ossd_jax.formats.rasters.images import read_image
from ossd_jax.geometry.boxes import transform_boxes
from ossd_jax.imaging.drawing import save_image
from ossd_jax.imaging.warping import resample_image
from ossd_jax.records import ImageEntry, Labels, LabelSet
from ossd_jax.training.augment import AugmentConfig

_CROP_SIZE = 256
_CROPS_PER_IMAGE = 3


def _write_crops(config: ConfigDict, directory: Path) -> tuple[str, ...]:
    """Writes crops of one size, since Ultralytics would resize whole images and so change their GSD.

    They are sampled as in `ossd train`, and the baseline adds its own augmentation. It cannot ignore labels, so those
    whose centres are in a crop count as vehicles.
    """
    data = load_training_data(config)
    augment_config = AugmentConfig(
        _CROP_SIZE, config.augment.near_vehicle, zoom=1, turn=False, restyle=0, max_labels=512
    )
    crops = CropLoader(data.training, gsd=config.model.gsd, augment=augment_config, batch_size=1, seed=config.seed)
    entries = []
    labels = []
    for index, crop in zip(range(_CROPS_PER_IMAGE * len(data.training)), crops.iterate_batches(0), strict=False):
        path = directory / "crops" / f"{index}.png"
        save_image(crop["image"][0], path)
        # Ultralytics requires a validation split. Nothing is selected by it, so a few crops suffice.
        entries.append(ImageEntry(path.name, path, split="train" if index >= 4 else "validation"))
        crop_labels = Labels(*(crop[name][0] for name in ("boxes", "classes", "front_known", "ignore")))
        labels.append(
            crop_labels[
                crop["valid"][0] & (np.abs(crop_labels.boxes[:, :2] - _CROP_SIZE / 2) < _CROP_SIZE / 2).all(axis=1)
            ]
        )
    write_labels(LabelSet(entries, labels, data.class_names), directory / "yolo" / "data.yaml")
    return data.class_names


def _write_detections(
    baselines: BaselineWorkers, dataset: LabelSet, class_names: tuple[str, ...], gsd: float, path: Path
) -> None:
    labels = []
    scores = []
    for entry in dataset.images:
        assert entry.gsd
        image, inverse = resample_image(read_image(entry.path), (entry.gsd / gsd,) * 2)
        np.save(baselines.directory / "image.npy", image)
        baselines.create_timer("PyTorch", "predict", "image.npy", "detections.json")()
        rows = np.reshape(json.loads((baselines.directory / "detections.json").read_text()), (-1, 7))
        all_false = np.zeros(len(rows), bool)
        labels.append(
            Labels(
                transform_boxes(normalize_to_long_edge(rows[:, :5]), inverse),
                rows[:, 6].astype(int),
                all_false,
                all_false,
            )
        )
        scores.append(rows[:, 5])
    write_labels(LabelSet(dataset.images, labels, class_names), path, scores=scores)


def main(argv: Sequence[str]) -> int:
    """Trains and scores the baseline with the arguments `argv`, and returns the exit status."""
    values = flags.FlagValues()
    flags.DEFINE_string("peers", ".venv-peers/bin/python", "The Python that has the baselines.", flag_values=values)
    flags.DEFINE_multi_string("labels", [], "Labelled images to score on, with their gsd.", flag_values=values)
    flags.DEFINE_float("minutes", 40, "The training time, in CPU minutes summed over all cores.", 0.1, None, values)
    config, workdir = parse_config(argv, __doc__, default="fast", flag_values=values)
    if "model" not in config or not config.model.gsd:
        raise InputError(f"{values.config}: the baseline needs the config of a detector with a model.gsd")
    if workdir.exists() and any(workdir.iterdir()):
        raise InputError(f"{workdir}: is not empty, and baseline training cannot be resumed")
    test_sets = {name: read_labels(Path(name).expanduser()) for name in values.labels}
    for name, dataset in test_sets.items():
        if names_without_gsd := [entry.name for entry in dataset.images if not entry.gsd]:
            raise InputError(f"{name}: gives no gsd for {names_without_gsd[0]}")

    workdir = workdir.absolute()
    with BaselineWorkers(Path(values.peers), workdir) as baselines:
        class_names = _write_crops(config, workdir)
        # Without a font of this name, Ultralytics would download one.
        (workdir / "Ultralytics").mkdir()
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), workdir / "Ultralytics/Arial.ttf")
        baselines.create_timer("PyTorch", "train", workdir / "yolo" / "data.yaml", _CROP_SIZE, values.minutes)()
        print(f"yolo26n-obb trained for {values.minutes:g} CPU minutes; its log is {workdir / 'peers.log'}")
        for index, (name, dataset) in enumerate(test_sets.items()):
            path = workdir / f"detections{index}.csv"
            _write_detections(baselines, dataset, class_names, config.model.gsd, path)
            evaluate.main([f"--labels={name}", f"--detections={path}"])
    return 0


if __name__ == "__main__":
    command.run_main(main)
