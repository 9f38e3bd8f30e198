import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from ossd_datasets import SyntheticScenes
from ossd_datasets.loaders import read_records


def prepare_dataset(data_dir, **options):
    builder = SyntheticScenes(**{"scenes": 3, "size": 128, **options}, data_dir=data_dir)
    builder.download_and_prepare()
    return builder


def read_images(builder):
    assert builder.info.features["objects"]["label"].names == ["small_vehicle", "large_vehicle"]
    return np.stack([record.load().image for record in read_records(builder, "train", [0, 1])])


@pytest.fixture(scope="module")
def intact_builder(tmp_path_factory):
    return prepare_dataset(tmp_path_factory.mktemp("intact"))


CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "zeroed": lambda content: content[: len(content) // 8] + bytes(8) + content[len(content) // 8 + 8 :],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["*train.array_record*", "dataset_info.json", "features.json", "*.labels.txt"])
def test_corrupt_dataset_is_rebuilt(intact_builder, tmp_path, pattern, corruption):
    data_dir = shutil.copytree(intact_builder.data_dir_root, tmp_path / "copy")
    (path,) = data_dir.rglob(pattern)
    corrupt_content = CORRUPTIONS[corruption](path.read_bytes())
    path.write_bytes(corrupt_content)
    np.testing.assert_array_equal(read_images(prepare_dataset(data_dir)), read_images(intact_builder))
    assert path.read_bytes() != corrupt_content


@pytest.mark.parametrize("pattern", ["*train.array_record*", "dataset_info.json"])
def test_dataset_with_missing_file_is_rebuilt(intact_builder, tmp_path, pattern):
    data_dir = shutil.copytree(intact_builder.data_dir_root, tmp_path / "copy")
    next(data_dir.rglob(pattern)).unlink()
    np.testing.assert_array_equal(read_images(prepare_dataset(data_dir)), read_images(intact_builder))


def test_dataset_prepared_by_the_release_opens_without_a_rebuild(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "released_data_dir.zip", tmp_path)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert read_images(prepare_dataset(tmp_path, scenes=1, size=32)).shape == (1, 32, 32, 3)
    (directory,) = tmp_path.glob("labelled_folder/*/1.1.0")
    (record,) = read_records(tfds.builder_from_directory(directory), "train", [0])
    assert record.labels.boxes[0] == pytest.approx([10, 12, 8, 4, math.radians(30)])
    assert record.load().image[0, 0].tolist() == [120, 130, 140]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == modification_times
