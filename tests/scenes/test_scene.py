import numpy as np
import pytest
import shapely
from shapely import affinity

from ossd_jax import InputError
from ossd_jax.records import Labels
from ossd_jax.scenes import CLASS_NAMES, draw_scene, draw_vehicles
from ossd_jax.scenes.layout import generate_town_layout


def create_polygon(box):
    x, y, length, width, angle = box
    axis_aligned = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return affinity.rotate(axis_aligned, angle, use_radians=True)


def test_draw_scene_is_determined_by_seed():
    image, labels = draw_scene(3, size=(300, 200))
    repeated_image, repeated_labels = draw_scene(3, size=(300, 200))
    other_image, _ = draw_scene(4, size=(300, 200))
    assert image.shape == (200, 300, 3) and image.dtype == np.uint8
    np.testing.assert_array_equal(image, repeated_image)
    np.testing.assert_array_equal(labels.boxes, repeated_labels.boxes)
    assert (image != other_image).mean() > 0.9


def test_draw_scene_ignores_only_truncated_vehicles():
    _, labels = draw_scene(0, size=(640, 400))
    image_bounds = shapely.box(0, 0, 640, 400)
    assert labels.ignore.any()
    assert labels.ignore.tolist() == [not image_bounds.contains(create_polygon(box)) for box in labels.boxes]


@pytest.mark.parametrize("gsd", [0.1, 0.3])
def test_draw_scene_scales_vehicles_with_gsd(gsd):
    _, labels = draw_scene(1, size=(int(100 / gsd),) * 2, gsd=gsd)
    lengths = labels.boxes[labels.classes == CLASS_NAMES.index("small_vehicle"), 2] * gsd
    assert 3.9 < lengths.min() < lengths.max() < 5.4


def test_layout_has_no_overlapping_or_occluded_vehicles():
    layout = generate_town_layout(np.random.default_rng(0), 300)
    vehicles = [create_polygon(box) for box in layout.vehicles]
    crowns = [shapely.Point(tree.box[:2]).buffer(tree.box[2] / 2) for tree in layout.trees]
    index = shapely.STRtree(vehicles)
    assert len(vehicles) > 2000
    assert index.query(vehicles, "intersects").shape[1] == len(vehicles)
    assert index.query(crowns + [create_polygon(roof.box) for roof in layout.roofs], "intersects").size == 0


def test_draw_scene_headings_are_uniform_over_seeds():
    labels = Labels.concatenate([draw_scene(seed, size=(64, 64), gsd=0.8)[1] for seed in range(120)])
    fractions = np.histogram(labels.boxes[:, 4], 8, (-np.pi, np.pi))[0] / len(labels)
    np.testing.assert_allclose(fractions, 1 / 8, atol=0.04)
    assert set(labels.classes) == {0, 1}


@pytest.mark.parametrize("degrees", [0, 30, 90, 200, -75])
def test_draw_vehicles_fills_box_with_windscreen_at_front(degrees):
    box = np.array([60.3, 50.6, 60, 26, np.radians(degrees)])
    rows, columns = np.mgrid[:100, :120] + 0.5
    forward = ((columns - box[0]) * np.cos(box[4]) + (rows - box[1]) * np.sin(box[4])) / box[2]
    windscreen_contrasts = []
    for seed in range(10):
        dark, light = (
            draw_vehicles(np.full((100, 120, 3), level, np.uint8), [box], seed=seed, shadow=(0, 0)).mean(axis=-1)
            for level in (0, 255)
        )
        body = light - dark < 50
        assert shapely.contains_xy(create_polygon(box).buffer(0.5), columns[body], rows[body]).all()
        assert body.sum() > 0.85 * box[2] * box[3]
        windscreen_contrasts.append(
            dark[body & (abs(forward + 0.16) < 0.04)].mean() - dark[body & (abs(forward - 0.16) < 0.04)].mean()
        )
    assert np.median(windscreen_contrasts) > 20


def test_draw_vehicles_copies_input_and_skips_outside_boxes():
    image = np.full((40, 40, 3), 100, np.uint8)
    assert (draw_vehicles(image, [[0, 20, 24, 10, 0]]) != 100).any()
    assert (image == 100).all()
    np.testing.assert_array_equal(draw_vehicles(image, [[-90, 20, 24, 10, 0], [20, 20, 0, 0, 0]]), image)


@pytest.mark.parametrize("options", [{"size": (0, 10)}, {"gsd": 0}, {"gsd": float("nan")}])
def test_draw_scene_rejects_invalid_size_and_gsd(options):
    with pytest.raises(InputError, match="must be positive"):
        draw_scene(0, **options)
