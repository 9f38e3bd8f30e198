import concurrent.futures
import dataclasses
import json
import shutil
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from ossd_datasets import Vedai
from ossd_jax.errors import InputError
from ossd_jax.inference.weights import load_weights, save_weights

CORNERS = "90 110 110 90 45 45 55 55"


def add_image(directory, number, side=512):
    (directory / f"images{side}").mkdir(exist_ok=True)
    Image.new("RGB", (side, side), (number, 0, 0)).save(directory / f"images{side}/{number:08}_co.png")
    Image.new("L", (side, side), 100 + number).save(directory / f"images{side}/{number:08}_ir.png")


@pytest.fixture
def download(tmp_path):
    """Three labelled scenes, each with a car and a boat, and the images of the first two."""
    directory = tmp_path / "downloads/manual"
    labels = directory / "any/Annotations512"
    labels.mkdir(parents=True)
    lines = [f"{number:08} 100 50 3.1416 {CORNERS} {class_id} 1 0" for number in (1, 2, 3) for class_id in (23, 1)]
    (labels / "annotation512.txt").write_text("\n".join(lines))
    folds = {"01": "00000001\n00000002", "01test": "00000003", "02": "00000002\n00000003", "02test": "00000001"}
    for name, numbers in folds.items():
        (labels / f"fold{name}.txt").write_text(numbers)
    for number in (1, 2):
        add_image(directory, number)
    return directory


def prepare_dataset(name, download):
    builder = tfds.builder(name, data_dir=download.parents[1])
    builder.download_and_prepare()
    return builder


def get_split_sizes(builder):
    return {split: len(builder.as_data_source(split)) for split in builder.info.splits}


def test_partial_download_is_rebuilt_once_complete(download, caplog):
    builder = prepare_dataset("vedai", download)
    assert (builder.builder_config.name, get_split_sizes(builder)) == ("512_fold01", {"train": 2})
    assert (
        "1 of the 1 test images, or their labels, are missing (first: 00000003); that split is left out" in caplog.text
    )
    add_image(download, 3)
    builder = prepare_dataset("vedai", download)
    assert (get_split_sizes(builder), builder.notes) == ({"train": 2, "test": 1}, ())

    (builder.data_path / "untouched").touch()
    prepare_dataset("vedai", download)
    shutil.rmtree(download)
    assert get_split_sizes(prepare_dataset("vedai", download)) == {"train": 2, "test": 1}
    assert (builder.data_path / "untouched").exists()


def test_cars_ir_config_keeps_cars_and_adds_infrared(download):
    (row,) = prepare_dataset("vedai/512_fold02_cars_ir", download).as_data_source("test")
    assert (row["image_id"], row["gsd"], row["objects"]["label"]) == (b"00000001", 0.25, [0])
    assert (row["image"][0, 0].tolist(), row["infrared"].shape, row["infrared"][0, 0]) == (
        [1, 0, 0],
        (512, 512, 1),
        101,
    )
    np.testing.assert_allclose(np.abs(row["objects"]["box"]), [[100, 50, 20, 10, np.pi]], atol=1e-3)


def test_per_image_label_files_are_read_at_1024(download):
    (download / "Annotations1024").mkdir()
    (download / "Annotations1024/00000001.txt").write_text(f"100 50 0 11 1 0 {CORNERS}\n")
    for number in (1, 2):
        add_image(download, number, 1024)
    builder = prepare_dataset("vedai/1024_fold01", download)
    (row,) = builder.as_data_source("train")  # The image with no label file is missing, not background.
    assert (row["image"].shape, row["gsd"]) == ((1024, 1024, 3), 0.125)
    assert builder.info.features["objects"]["label"].int2str(row["objects"]["label"][0]) == "pickup"


@pytest.mark.parametrize(
    ("name", "deleted_pattern", "message"),
    [
        ("vedai/1024_fold01", "nothing", "no annotation1024.txt"),
        ("vedai/512_fold03", "nothing", "no fold03.txt"),
        ("vedai", "*_co.png", "no 512 px image"),
        ("vedai/512_fold01_ir", "*_ir.png", "no infrared image found, such as 00000001_ir.png"),
    ],
)
def test_missing_file_error_names_file_and_download_url(download, name, deleted_pattern, message):
    for file in download.rglob(deleted_pattern):
        file.unlink()
    with pytest.raises(InputError, match=f"{message}.*https://downloads.greyc.fr/vedai/"):
        prepare_dataset(name, download)


def test_weights_are_scored_only_on_the_test_split_of_their_own_fold(ossd, download):
    path = download / "two.safetensors"
    save_weights(dataclasses.replace(load_weights("fast"), training={"datasets": ["vedai/1024_fold02/1.0.0"]}), path)
    add_image(download, 3)
    flags = ["evaluate", f"--labels={download}", f"--weights={path}", "--json"]
    for leaking_flags in [["--dataset=vedai"], ["--dataset=vedai/512_fold02", "--split=all"]]:
        result = ossd(*flags, *leaking_flags)
        assert (result.status, result.out) == (1, "")
        assert "trained on VEDAI fold02" in result.err
    results = json.loads(ossd(*flags, "--dataset=vedai/512_fold02_cars").out)
    assert (results["images"], results["vehicles"]) == (1, 1)


def test_real_partial_download_matches_its_label_files(shared, tmp_path):
    directory = shared / "data/vedai"
    dataset = Vedai(data_dir=tmp_path).labelled_images(directory)
    in_test = set((directory / "Annotations512/fold01test.txt").read_text().split())
    lines = [line.split() for line in (directory / "Annotations512/annotation512.txt").read_text().splitlines()]
    for entry, labels in zip(dataset.images, dataset.labels, strict=True):
        assert (entry.split == "test") == (entry.name in in_test)
        assert len(labels) == sum(line[0] == entry.name for line in lines)
    assert "117 of the 121 test images" in dataset.notes[1]


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_runs_that_start_together_share_the_first_prepared_copy(download, monkeypatch, is_concurrent):
    first, second = (Vedai(data_dir=download.parents[1]) for _ in range(2))
    second_has_checked = threading.Event()
    generate_splits = first._split_generators
    is_intact = second.is_intact

    def check_and_signal():
        result = is_intact()
        second_has_checked.set()
        return result

    with concurrent.futures.ThreadPoolExecutor() as executor:
        futures = []

        def start_second_and_generate(manager):
            futures.append(executor.submit(second.download_and_prepare))
            assert second_has_checked.wait(timeout=60)
            return generate_splits(manager)

        monkeypatch.setattr(second, "is_intact", check_and_signal)
        monkeypatch.setattr(second, "_split_generators", lambda manager: pytest.fail("prepared twice"))
        if is_concurrent:
            monkeypatch.setattr(first, "_split_generators", start_second_and_generate)
        first.download_and_prepare()
        if not is_concurrent:
            futures.append(executor.submit(second.download_and_prepare))
        futures[0].result()
    assert [row["image_id"] for row in second.as_data_source("train")] == [
        row["image_id"] for row in first.as_data_source("train")
    ]
    assert second.notes == first.notes != ()


def test_corrupt_metadata_is_rebuilt_from_the_download(download):
    builder = Vedai(data_dir=download.parents[1])
    builder.download_and_prepare()
    (builder.data_path / "metadata.json").write_bytes(bytes(20))
    rebuilt = Vedai(data_dir=download.parents[1])
    rebuilt.download_and_prepare()
    assert Vedai(data_dir=download.parents[1]).notes == rebuilt.notes == builder.notes != ()
