import numpy as np

from ossd_jax.formats.labels import read_labels
from ossd_jax.inference.weights import flatten_tree, load_weights
from ossd_jax.scenes import draw_vehicles
from tests.formats.detections.webmap.map_page import get_pixel_boxes, read_properties, read_rows
from tests.raster_fixtures import create_utm_transform, make_rectangle, write_polygons, write_raster

PARKED_BOXES = [[x, y, 22, 9, 1.5] for x in (40, 70, 100, 130, 250, 280, 310, 340) for y in (60, 140)]
ADDED_CENTRE = (300, 240)


def test_reviewed_layer_is_counted_and_fine_tunes_the_model(ossd, desktop, tmp_path):
    background = np.random.default_rng(0).integers(84, 96, (300, 400, 3), dtype=np.uint8)
    raster = write_raster(tmp_path / "lot.tif", draw_vehicles(background, PARKED_BOXES), create_utm_transform())
    rings = [make_rectangle(0, 0, 200, 300), make_rectangle(200, 0, 400, 300)]
    zones = write_polygons(tmp_path / "zones.geojson", rings, [{"name": "West"}, {"name": "East"}])
    outputs = [f"--output={tmp_path / name}" for name in ("map.html", "detected.geojson")]
    assert ossd("detect", raster, f"--zones={zones}", *outputs).status == 0
    deleted, reversed_vehicle, *unchanged = sorted(
        read_properties(tmp_path / "detected.geojson"), key=lambda record: record["score"]
    )

    page = desktop.open_file(tmp_path / "map.html")
    page.click("#review")
    desktop.press_keys("d", "r")
    page.click("#fit")
    page.mouse.move(*desktop.locate_pixel(*ADDED_CENTRE))
    desktop.press_keys("a")
    layer = desktop.download_file("geojson")

    expected_boxes = get_pixel_boxes([reversed_vehicle, *unchanged])
    expected_centres = np.vstack([expected_boxes[:, :2], ADDED_CENTRE])
    west_count = int(np.sum(expected_centres[:, 0] < 200))
    expected_counts = {"West": west_count, "East": len(expected_centres) - west_count}
    assert {name: int(count) for name, count, *_ in desktop.read_zone_table()} == expected_counts
    result = ossd("count", layer, f"--zones={zones}", f"--output={tmp_path}/counts.csv")
    assert result.status == 0, result.err
    assert {row["name"]: int(row["vehicles"]) for row in read_rows(tmp_path / "counts.zones.csv")} == expected_counts

    (labels,) = read_labels(layer).labels
    distances = np.linalg.norm(labels.boxes[:, None, :2] - expected_centres, axis=-1)
    assert distances.shape[0] == distances.shape[1] and distances.min(axis=0).max() < 2
    assert np.linalg.norm(labels.boxes[:, :2] - (deleted["x"], deleted["y"]), axis=-1).min() > 2
    (known_box,) = labels.boxes[labels.front_known]
    assert np.cos(known_box[4] - expected_boxes[0, 4]) < -0.99

    settings = {"data": layer, "data_dir": tmp_path / "prepared", "steps": 3, "batch_size": 2, "tuning_share": 0.0}
    settings |= {"augment.crop_size": 64, "optimizer.warmup_steps": 1, "refiner.steps": 0}
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    result = ossd("train", "--config=finetune", f"--workdir={tmp_path}/run", *overrides)
    assert result.status == 0, result.err
    weights = load_weights(tmp_path / "run")
    assert weights.training["vehicles"] == len(expected_centres)
    initial, trained = (flatten_tree(model.variables["params"]) for model in (load_weights("fast"), weights))
    assert any(not np.array_equal(initial[key], trained[key]) for key in initial)
