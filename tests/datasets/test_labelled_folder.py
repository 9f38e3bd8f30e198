import math
import pickle

import numpy as np
import pytest
import rasterio
from PIL import Image

from ossd_datasets import LabelledFolder
from ossd_jax.errors import InputError

HEADER = "image,x,y,length,width,angle,class\n"


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def prepare_dataset(path):
    builder = LabelledFolder(path=path, data_dir=path.parent / "prepared")
    builder.download_and_prepare()
    builder = pickle.loads(pickle.dumps(builder))
    splits = {split: builder.as_data_source(split) for split in builder.info.splits}
    return {split: sorted(rows, key=lambda row: row["image_id"]) for split, rows in splits.items()}


def write_geotiff(path, pixels, pixel_size=(0.2, 0.2)):
    transform = rasterio.Affine(pixel_size[0], 0, 500_000, 0, -pixel_size[1], 5_300_000)
    with rasterio.open(path, "w", "GTiff", *pixels.shape[::-1], 3, "EPSG:32632", transform, "uint8") as file:
        file.write(np.stack([pixels] * 3))


def test_changed_labels_or_images_invalidate_prepared_copy(source_directory):
    for x, level in ((10, 50), (20, 50), (20, 200)):
        if x == 10 or level == 200:
            Image.new("RGB", (40, 30), (level, 0, 0)).save(source_directory / "a.png")
        (source_directory / "labels.csv").write_text(f"{HEADER}a.png,{x},5,8,4,90,car\na.png,1,1,0,0,0,car\n")
        ((split, (row,)),) = prepare_dataset(source_directory).items()
        assert (split, row["image"][0, 0].tolist(), math.isnan(row["gsd"])) == ("train", [level, 0, 0], True)
        assert row["objects"]["box"][0] == pytest.approx([x, 5, 8, 4, math.pi / 2])
        assert list(row["objects"]["ignore"]) == [False, True]


def test_image_in_two_splits_stays_in_validation(source_directory):
    for name in "ab":
        Image.new("RGB", (40, 30)).save(source_directory / f"{name}.png")
        (source_directory / f"{name}.txt").write_text("0 0.1 0.1 0.3 0.1 0.3 0.2 0.1 0.2\n")
    (source_directory / "all.txt").write_text("a.png\nb.png\n")
    (source_directory / "some.txt").write_text("b.png\n")
    (source_directory / "data.yaml").write_text("train: all.txt\nval: some.txt\nnames: [car]\n")
    image_ids = {split: [row["image_id"] for row in rows] for split, rows in prepare_dataset(source_directory).items()}
    assert image_ids == {"train": [b"a.png"], "validation": [b"b.png"]}


def test_large_raster_yields_only_labelled_chips(source_directory):
    pixels = np.full((100, 3072), 60, np.uint8)
    pixels[45:55, 1490:1510] = 255
    write_geotiff(source_directory / "a.tif", pixels)
    (source_directory / "labels.csv").write_text(f"{HEADER}a.tif,1500,50,20,10,0,car\na.tif,1017,20,20,10,0,car\n")
    first, second = prepare_dataset(source_directory)["train"]
    assert (first["image_id"], second["image_id"]) == (b"a.tif#0,0", b"a.tif#1024,0")
    assert second["gsd"] == pytest.approx(0.2, rel=1e-3)
    assert (list(first["objects"]["ignore"]), list(second["objects"]["ignore"])) == ([False], [False, True])
    rows, columns = np.nonzero(second["image"][..., 0] == 255)
    assert second["objects"]["box"][0][:2] == pytest.approx([columns.mean() + 0.5, rows.mean() + 0.5])


def test_pixels_are_made_square_on_the_ground(source_directory):
    write_geotiff(source_directory / "a.tif", np.full((50, 200), 60, np.uint8), pixel_size=(0.1, 0.4))
    (source_directory / "labels.csv").write_text(f"{HEADER}a.tif,100,25,40,5,0,car\n")
    (row,) = prepare_dataset(source_directory)["train"]
    assert row["image"].shape == (100, 100, 3)
    assert row["objects"]["box"][0] == pytest.approx([50, 50, 20, 10, 0])


def test_missing_and_resized_images_are_rejected(source_directory):
    (source_directory / "a.xml").write_text(
        "<annotation><size><width>80</width><height>60</height></size></annotation>"
    )
    with pytest.raises(InputError, match="no such file"):
        prepare_dataset(source_directory)
    Image.new("RGB", (40, 30)).save(source_directory / "a.png")
    with pytest.raises(InputError, match="is 40 x 30, but its labels were drawn on 80 x 60"):
        prepare_dataset(source_directory)


def test_builder_reuses_copy_prepared_after_its_construction(source_directory):
    Image.new("RGB", (40, 30)).save(source_directory / "a.png")
    (source_directory / "labels.csv").write_text(f"{HEADER}a.png,10,5,8,4,90,car\n")
    second_builder = LabelledFolder(path=source_directory, data_dir=source_directory.parent / "prepared")
    prepare_dataset(source_directory)
    second_builder.download_and_prepare()
    assert [row["image_id"] for row in second_builder.as_data_source("train")] == [b"a.png"]
