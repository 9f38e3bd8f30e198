import shutil

import numpy as np
import pytest
import shapely
import tensorflow_datasets as tfds
from PIL import Image

from ossd_datasets import DlrMunich
from ossd_datasets.dlr_munich import FRAMES, split_labels_into_blocks
from ossd_jax.errors import InputError
from ossd_jax.geometry.boxes import box_corners
from ossd_jax.scenes import draw_vehicles

FIRST_FRAME = "2012-04-26-Muenchen-Tunnel_4K0G0010"


def prepare_dataset(config, directory, data_dir):
    builder = tfds.builder(f"dlr_munich/{config}", data_dir=data_dir)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=directory))
    return builder


@pytest.fixture(scope="module")
def real_labels(shared, tmp_path_factory):
    """The real label files, with empty files for the images."""
    directory = tmp_path_factory.mktemp("dlr")
    shutil.copytree(shared / "data/dlr", directory / "deep/down")
    for frame in FRAMES:
        (directory / f"{frame}.JPG").touch()
    return directory


@pytest.mark.parametrize(("config", "counts"), [("frames", [3504, 5928]), ("cars", [3191, 5799])])
def test_real_labels_give_published_counts(real_labels, tmp_path, config, counts):
    dataset = DlrMunich(config=config, data_dir=tmp_path).labelled_images(real_labels)
    assert [entry.split for entry in dataset.images] == ["train"] * 10 + ["test"] * 10
    assert [sum(map(len, dataset.labels[:10])), sum(map(len, dataset.labels[10:]))] == counts
    assert not dataset.notes


def test_real_blocks_agree_with_shapely(real_labels, tmp_path):
    grid = [shapely.box(351 * i, 312 * j, 351 * i + 702, 312 * j + 624) for j in range(11) for i in range(15)]
    total = 0
    for labels in DlrMunich(config="blocks", data_dir=tmp_path).labelled_images(real_labels).labels[:10]:
        counts = shapely.covers(np.array(grid)[:, None], shapely.polygons(box_corners(labels.boxes))).sum(axis=1)
        assert [len(block_labels) for *_, block_labels in split_labels_into_blocks(labels, 5616, 3744)] == counts[
            counts > 0
        ].tolist()
        total += 4 * np.count_nonzero(counts)
    assert total == 3812


def test_block_labels_lie_on_synthetic_cars_at_real_positions(real_labels, tmp_path):
    labels = DlrMunich(config="cars", data_dir=tmp_path).labelled_images(real_labels).labels[0]
    frame = draw_vehicles(np.full((1248, 1404, 3), (0, 255, 0), np.uint8), labels.boxes)
    shutil.copytree(real_labels / "deep", tmp_path / "manual")
    Image.fromarray(frame).save(tmp_path / f"manual/{FIRST_FRAME}.png", compress_level=1)
    builder = prepare_dataset("blocks", tmp_path / "manual", tmp_path / "tfds")
    rows = list(builder.as_data_source("train"))
    assert len(rows) >= 8
    for row in rows:
        x, y = np.array(row["objects"]["box"])[:, :2].astype(int).T
        assert (row["image"][y, x, 0] > 0).all()
    assert list(builder.info.splits) == ["train"]
    assert "9 of the 10 train images" in builder.notes[0]


def test_blocks_rotate_with_labels_and_drop_truncated_cars(tmp_path):
    # A car that faces up the screen in the first block alone, one truncated by that block's edge, and a lorry.
    image = np.zeros((624, 1053, 3), np.uint8)
    image[180:190, 90:110] = 255
    Image.fromarray(image).save(tmp_path / f"{FIRST_FRAME}.png")
    (tmp_path / f"{FIRST_FRAME}_pkw.samp").write_text(
        f"@IMAGE:{FIRST_FRAME}.JPG\n0 10 100 200 20 10 90\n1 10 695 300 20 10 0\n"
    )
    (tmp_path / f"{FIRST_FRAME}_truck.samp").write_text(f"@IMAGE:{FIRST_FRAME}.JPG\n0 22 500 500 40 12 0\n")
    rows = {
        row["image_id"].decode(): row
        for row in prepare_dataset("blocks", tmp_path, tmp_path / "tfds").as_data_source("train")
    }
    assert len(rows) == 8
    assert rows[f"{FIRST_FRAME}#351,0@0"]["objects"]["box"][0] == pytest.approx([344, 300, 40, 20, 0])
    for degrees in (0, 90, 180, 270):
        row = rows[f"{FIRST_FRAME}#0,0@{degrees}"]
        ((x, y, length, width, angle),) = row["objects"]["box"]
        front_centre = np.argwhere(row["image"][..., 0]).mean(axis=0)[::-1] + 0.5
        assert row["image"].shape == ((702, 624, 3) if degrees % 180 else (624, 702, 3))
        assert [x + 15 * np.cos(angle), y + 15 * np.sin(angle), length, width] == pytest.approx(
            [*front_centre, 40, 20], abs=1e-3
        )
        assert np.cos(angle - np.radians(degrees - 90)) == pytest.approx(1)


def test_missing_file_error_names_file_and_download_url(tmp_path):
    with pytest.raises(InputError, match=r"no DLR label file.*https://www\.dlr\.de"):
        prepare_dataset("frames", tmp_path / "missing", tmp_path / "tfds")
    (tmp_path / f"{FIRST_FRAME}_pkw.samp").touch()
    with pytest.raises(InputError, match=f"no image, such as {FIRST_FRAME}.JPG"):
        prepare_dataset("frames", tmp_path, tmp_path / "tfds")
