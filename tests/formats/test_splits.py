import csv
import itertools

import numpy as np
import pytest
import rasterio
import shapely

from ossd_jax.errors import InputError
from ossd_jax.formats.footprints import compute_footprint, find_overlapping_pairs
from ossd_jax.formats.georeference import Georeference, parse_crs
from ossd_jax.formats.splits import SplitItem, split_images, split_items
from ossd_jax.formats.tile_names import get_tile_stem
from ossd_jax.records import ImageEntry


def split_names(items, fraction=0.2):
    split = split_items(items, validation_fraction=fraction)
    names = [item.name for item in items]
    return [set(itertools.compress(names, mask)) for mask in (split.is_training, split.is_validation)]


def make_chip(left, top, **fields):
    return SplitItem(f"{left},{top}", footprint=shapely.box(left, top, left + 0.999, top + 0.999), **fields)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("images/P0001__0.5__0___824.png", "P0001"),
        ("P0001_0_800_600_1400.png", "P0001"),
        ("site_1_0_512.png", "site_1"),
        ("ortho_x0_y512.tif", "ortho"),
        ("ortho-r1c2.png", "ortho"),
        ("ortho_3_4_png.rf.0a1b2c.jpg", "ortho"),
        ("clip_frame_001.png", "clip"),
        ("flight\\0001.png", "flight"),
        ("a.tif#1024,0", "a.tif"),
        ("car park.jpg", "car park"),
    ],
)
def test_get_tile_stem(name, expected):
    assert get_tile_stem(name) == expected


@pytest.mark.parametrize("seed", range(10))
def test_split_keeps_scenes_together_across_sources(seed):
    rng = np.random.default_rng(seed)
    scenes = [f"P{number:04}" for number in rng.integers(40, size=300)]
    sources = rng.integers(3, size=300).tolist()
    # Source 2 has its scenes only in the tile names.
    items = [
        SplitItem(f"{scene}_{index}_0.png", source=2) if source == 2 else SplitItem(f"{index}", scene, source=source)
        for index, (scene, source) in enumerate(zip(scenes, sources, strict=True))
    ]
    split = split_items(items, validation_fraction=0.2)
    assert (split.is_training ^ split.is_validation).all()
    assert not set(np.array(scenes)[split.is_training]) & set(np.array(scenes)[split.is_validation])
    assert 0.15 < split.is_validation.mean() < 0.35
    assert split_names(items[::-1]) == split_names(items)


@pytest.mark.parametrize("scene", ["", "one survey"])
def test_split_of_one_area_of_overlapping_chips_shares_no_ground(scene):
    chips = [make_chip(0.3 * x, 0.3 * y, scene=scene, source=y % 2) for x in range(20) for y in range(6)]
    split = split_items(chips, validation_fraction=0.2)
    training, validation = (
        shapely.union_all([chip.footprint for chip in itertools.compress(chips, mask)]) for mask in split[:2]
    )
    assert not training.intersects(validation)
    assert (split.is_training.sum(), split.is_validation.sum()) == (78, 24)
    assert "120 grouped by location" in split.description and "held-out images: 18" in split.description


def test_split_holds_out_whole_clusters_of_chips():
    training, validation = split_names([make_chip(5 * x + 0.3 * step, 0) for x in range(10) for step in range(3)])
    assert (len(training), len(validation)) == (24, 6)
    assert len({float(name.split(",")[0]) // 5 for name in validation}) == 2


def test_split_of_one_tiled_image_leaves_a_gap():
    items = [SplitItem(f"ortho_{256 * x}_{256 * y}.png") for x in range(10) for y in range(3)]
    training, validation = ({int(name.split("_")[1]) // 256 for name in names} for names in split_names(items))
    assert (training, validation) == (set(range(7)), {8, 9})


def test_split_of_one_sequence_holds_out_consecutive_frames():
    split = split_items([SplitItem(f"DJI_{index}.jpg") for index in range(150)], validation_fraction=0.2)
    assert split.is_validation.sum() == 30 and np.diff(split.is_validation).sum() <= 6


def test_split_of_one_row_of_chips_holds_out_a_chip():
    training, validation = split_names([SplitItem(f"strip.png#{2048 * index},0") for index in range(5)])
    assert (len(training), len(validation)) == (4, 1)


def test_split_of_random_mixed_sources_never_leaks():
    rng = np.random.default_rng(0)
    for _ in range(200):
        items = []
        for index in range(rng.integers(1, 30)):
            left, top = rng.uniform(0, 6, 2)
            item = SplitItem(
                str(rng.choice([f"{index}.png", f"IMG_{index}.jpg", f"ortho_{index % 5}_{index // 5}.png"])),
                scene=str(rng.choice(["", "", "north", "south"])),
                footprint=shapely.box(left, top, left + 1, top + 1) if rng.random() < 0.4 else None,
                source=int(rng.integers(3)),
                is_labelled=rng.random() < 0.8,
            )
            items.append(item)
        split = split_items(items, validation_fraction=rng.choice([0.05, 0.2, 0.5]))
        training, validation = (list(itertools.compress(items, mask)) for mask in split[:2])
        assert all(item.is_labelled for item in validation)
        assert any(item.is_labelled for item in training) == any(item.is_labelled for item in items)
        for first, second in itertools.product(training, validation):
            if first.footprint and second.footprint:
                assert not first.footprint.intersects(second.footprint)
            else:
                assert not first.scene or first.scene != second.scene


def test_split_never_divides_a_single_scene():
    split = split_items([SplitItem(f"{index}.png", "north") for index in range(10)], validation_fraction=0.2)
    assert split.is_training.all() and "at least two scenes" in split.description


def test_split_skips_a_scene_far_larger_than_the_quota():
    for large_scene in "abcdef":
        scenes = [*"abcdef" * 4, *large_scene * 24]
        _, validation = split_names([SplitItem(str(index), scene) for index, scene in enumerate(scenes)])
        assert len(validation) == 12


def test_split_respects_a_stated_split_and_protects_it_from_other_sources():
    items = [
        SplitItem("a", "north", stated_split="train"),
        SplitItem("b", "north", stated_split="validation"),
        SplitItem("c", "west", stated_split="test", content_id=7),
        SplitItem("copy of c", "east", stated_split="train", content_id=7),
        SplitItem("d", "north", source=1),
        SplitItem("e", "west", source=1),
        SplitItem("f", "south", source=1),
    ]
    assert split_names(items, fraction=0) == [{"a", "f"}, {"b"}]


def test_split_takes_validation_from_training_if_only_a_test_split_is_stated():
    items = [SplitItem(f"IMG_{index}.jpg", stated_split="train" if index % 3 else "test") for index in range(30)]
    training, validation = split_names(items)
    assert (len(training), len(validation)) == (16, 4)


def test_unlabelled_images_never_validate_nor_train_on_validation_ground():
    chips = [make_chip(2 * x, 0) for x in range(10)]
    unlabelled_chips = [make_chip(2 * x + 0.5, 0, source=1, is_labelled=False) for x in range(10)]
    tiles = [SplitItem(f"{scene}1", scene, source=2) for scene in "abcde"]
    unlabelled_tiles = [SplitItem(f"{scene}2", scene, source=3, is_labelled=False) for scene in "abcde"]
    split = split_items([*chips, *tiles, *unlabelled_chips, *unlabelled_tiles], validation_fraction=0.2)
    assert (split.is_validation[:15].sum(), split.is_validation[15:].sum()) == (3, 0)
    np.testing.assert_array_equal(split.is_training[15:], ~split.is_validation[:15])


def test_unlabelled_image_of_a_scene_divided_by_location_is_left_out():
    items = [*(make_chip(2 * x, 0, scene="north") for x in range(5)), SplitItem("a", "north", is_labelled=False)]
    assert split_names(items) == [{"0,0", "2,0", "4,0", "6,0"}, {"8,0"}]


def test_split_rejects_a_fraction_of_one():
    with pytest.raises(InputError, match="below 1, got 1"):
        split_items([SplitItem("a")], validation_fraction=1)


def test_footprints_overlap_across_the_antimeridian_but_not_at_a_shared_edge():
    # In UTM zone 60 north, 180 degrees east is at an easting of 833,979 m on the equator.
    georeference = Georeference(parse_crs("EPSG:32660"), rasterio.Affine(1, 0, 833_900, 0, -1, 1000), 400, 100)
    windows = [(0, 0, 200, 100), (100, 0, 200, 100), (200, 0, 400, 100)]
    pairs = find_overlapping_pairs([None, *(compute_footprint(georeference, window) for window in windows)])
    assert {(a, b) for a, b in pairs.T.tolist() if a != b} == {(1, 2), (2, 1)}


def test_split_images_accepts_missing_files(tmp_path):
    entries = [ImageEntry(f"{scene}.tif", tmp_path / f"{scene}.tif", scene=scene) for scene in "abcde"]
    assert split_images(entries, validation_fraction=0.2).is_validation.sum() == 1


@pytest.mark.parametrize(("has_scenes", "max_leak_fraction"), [(True, 0), (False, 0.1)])
def test_split_of_real_tiles_given_as_two_sources(shared, has_scenes, max_leak_fraction):
    rows = list(csv.DictReader((shared / "data/vehicles/train/images.csv").read_text().splitlines()))
    items = [
        SplitItem(row["image"], row["scene"] if has_scenes else "", source=index % 2) for index, row in enumerate(rows)
    ]
    split = split_items(items, validation_fraction=0.2)
    scenes = np.array([row["scene"] for row in rows])
    is_leaking = np.isin(scenes[split.is_validation], scenes[split.is_training & (scenes != "")])
    assert len(is_leaking) >= 357 and is_leaking.mean() <= max_leak_fraction
