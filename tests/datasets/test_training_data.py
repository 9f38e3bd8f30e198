import json
import math
import os
import shutil

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image

from experiments.configs.base import base_config
from ossd_datasets.sources import parse_data_paths
from ossd_datasets.training_data import load_training_data
from ossd_jax.errors import InputError
from ossd_jax.evaluation.leakage import compute_image_fingerprint
from ossd_jax.formats.rasters.images import read_image

HEADER = "image,x,y,length,width,angle,class"


def write_source(directory, names, box="30,30,22,9,30,car", *, header=HEADER, green=130):
    directory.mkdir()
    for index, name in enumerate(names):
        Image.new("RGB", (64, 64), (100 + index, green, 140)).save(directory / name)
    if box:
        (directory / "labels.csv").write_text("\n".join([header, *(f"{name},{box}" for name in names)]))
    return directory


def write_geotiff(path, pixels, *, left=500_000):
    transform = rasterio.Affine(0.2, 0, left, 0, -0.2, 5_300_000)
    with rasterio.open(path, "w", "GTiff", *pixels.shape[::-1], 3, "EPSG:32632", transform, "uint8") as file:
        file.write(np.stack([pixels] * 3))


@pytest.fixture
def load(tmp_path):
    def load_sources(*paths, workdir=None, **overrides):
        config = base_config()
        config.update(data=os.pathsep.join(map(str, paths)), data_dir=str(tmp_path / "prepared"), tuning_share=0.2)
        config.update(overrides)
        return load_training_data(config, workdir=workdir)

    return load_sources


def get_names(records):
    return [record.image_id for record in records]


def test_sources_get_label_kinds_weights_and_merged_classes(load, tmp_path, capfd, caplog):
    rotated = write_source(tmp_path / "rotated", ["a.png", "b.png"], "30,30,22,9,30,small-vehicle")
    header = f"{HEADER},front_known"
    aligned = write_source(tmp_path / "aligned", ["c.png"], "30,30,22,9,0,small_vehicle,0", header=header, green=131)
    with (aligned / "labels.csv").open("a") as file:
        file.writelines(f"\nc.png,{x},10,22,9,0,small_vehicle,0" for x in range(15, 40))
    unlabelled = write_source(tmp_path / "unlabelled", ["d.png"], None, green=132)
    background = write_source(tmp_path / "background", ["e.png"], None, green=133)
    (background / "labels.csv").write_text(HEADER)
    (background / "images.csv").write_text("image,gsd\ne.png,0.3\n")
    data = load(rotated, aligned, unlabelled, background, tuning_share=0.0, data_weights=(1, 2, 0.5, 1))
    assert data.class_names == ("small-vehicle",)
    assert [(record.label_kind, record.sampling_weight) for record in data.training] == [
        *[("rotated", 1)] * 2,
        ("axis_aligned", 2),
        ("unlabelled", 0.5),
        ("rotated", 1),
    ]
    assert data.training[3].gsd == data.training[0].gsd
    output = capfd.readouterr()
    assert [line.split()[0] for line in output.out.splitlines()] == ["Preparing"] * 4
    assert "axis-aligned" in caplog.text and "examples" not in output.err


@pytest.mark.parametrize("weights", [(1, 2), (0,), (-1,), (math.nan,), ("many",)])
def test_invalid_sampling_weights_are_rejected(load, tmp_path, weights):
    with pytest.raises(InputError, match="data_weights must"):
        load(tmp_path, data_weights=weights)


def test_gsd_is_imputed_from_axis_aligned_extents_of_diagonal_cars(load, tmp_path):
    gsds = []
    for degrees in (0, 25, 45):
        cosine = math.cos(math.radians(degrees))
        sine = math.sin(math.radians(degrees))
        box = f"30,30,{24 * cosine + 10 * sine},{24 * sine + 10 * cosine},0,car,0"
        names = [f"{index}.png" for index in range(20)]
        source = write_source(tmp_path / str(degrees), names, box, header=f"{HEADER},front_known")
        gsds.append(load(source).training[0].gsd)
    assert gsds == pytest.approx([gsds[0]] * 3, rel=1e-3)


def test_copies_in_two_sources_stay_in_one_split_and_are_fingerprinted(load, tmp_path):
    first = write_source(tmp_path / "first", [f"{name}.png" for name in "abcde"])
    second = write_source(tmp_path / "second", [f"{name}.png" for name in "zyxwv"])
    fingerprints = load(first, second).get_image_fingerprints()
    training = fingerprints["image_fingerprints"]
    validation = fingerprints["validation_image_fingerprints"]
    assert (len(training), len(validation)) == (4, 1)
    assert {*training, *validation} == set(map(compute_image_fingerprint, first.glob("*.png")))


def test_overlapping_geotiff_chips_share_no_ground_with_validation(load, tmp_path):
    names = [f"{name}.tif" for name in "qwertyuiop"]
    source = write_source(tmp_path / "chips", names)
    for index, name in enumerate(names):
        write_geotiff(source / name, np.full((64, 64), 100 + index, np.uint8), left=500_000 + 5 * index)
    data = load(source)
    assert (set(get_names(data.training)), set(get_names(data.validation))) == (set(names[:6]), set(names[8:]))
    assert "grouped by location" in data.split_description


def test_workdir_of_the_release_keeps_its_split(load, tmp_path):
    names = [f"{stem}_{index}_0.png" for stem in "abcde" for index in range(4)]
    source = write_source(tmp_path / "tiles", names, "30,30,22,9,30,car,1", header=f"{HEADER},front_known")
    released_fingerprint = "88c0114887a265e0"
    (tmp_path / "config.json").write_text(json.dumps({"labels": released_fingerprint}))
    assert len({name[0] for name in get_names(load(source, workdir=tmp_path).validation)}) == 1
    (tmp_path / "checkpoints/2").mkdir(parents=True)
    data = load(source, workdir=tmp_path)
    assert data.compute_fingerprint() == released_fingerprint
    assert get_names(data.validation) == ["a_2_0.png", "a_3_0.png", "b_3_0.png", "c_3_0.png"]


@pytest.mark.parametrize(
    ("box", "gsd", "message"),
    [
        ("0.5,0.5,0.3,0.1,30,car", "", "empty boxes: 6"),
        ("300,300,22,9,30,car", "", "boxes outside their image: 6"),
        ("30,30,22,9,30,car", 20, "the median length is 440 m"),
    ],
)
def test_fatal_problem_stops_before_anything_is_prepared(load, tmp_path, box, gsd, message):
    names = [f"{index}.png" for index in range(6)]
    source = write_source(tmp_path / "source", names, box)
    (source / "images.csv").write_text("image,gsd\n" + "".join(f"{name},{gsd}\n" for name in names))
    with pytest.raises(InputError, match=message):
        load(source)
    assert not (tmp_path / "prepared").exists()


def test_geopackage_layer_is_one_source(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    write_geotiff(tmp_path / "site/ortho.tif", np.full((100, 100), 120, np.uint8))
    car = shapely.affinity.rotate(shapely.box(500_005, 5_299_990, 500_009.5, 5_299_991.8), 30)
    for layer in ("zones", "vehicles"):
        options = {"layer": layer, "geometry_type": "Polygon", "crs": "EPSG:32632"}
        pyogrio.raw.write("site/edited.gpkg", shapely.to_wkb([car]), [np.array([layer], object)], ["class"], **options)
    assert load("site/edited.gpkg:vehicles").class_names == ("vehicles",)
    for directory in ("vehicles", "other"):
        shutil.copytree("site", directory)
    paths = parse_data_paths("site/edited.gpkg:vehicles:site/edited.gpkg:other")
    assert list(map(str, paths)) == ["site/edited.gpkg:vehicles", "site/edited.gpkg", "other"]


def test_training_sees_the_normalized_pixels_of_detection(load, tmp_path):
    source = write_source(tmp_path / "dark", ["a.tif"])
    pixels = np.random.default_rng(0).integers(5, 40, (256, 256), np.uint8)
    write_geotiff(source / "a.tif", pixels)
    (record,) = load(source).training
    np.testing.assert_array_equal(record.load().image, read_image(source / "a.tif"))
    assert record.load().image.mean() > 2 * pixels.mean()
