import cv2
import numpy as np

from ossd_jax.geometry.iou import compute_paired_iou
from ossd_jax.records import Labels
from ossd_jax.training.compositing import create_composites, draw_road_markings, paste_vehicles
from ossd_jax.training.examples import ExampleRef

BOX = np.array([[200.0, 200, 45, 20, 0]])


def make_record():
    """Returns grey ground with one car, whose front half is red and whose rear half is blue."""
    image = np.full((400, 400, 3), 90, np.uint8)
    image[190:210, 178:200], image[190:210, 200:222] = (0, 0, 250), (250, 0, 0)
    labels = Labels(BOX, np.zeros(1, int), np.ones(1, bool), np.zeros(1, bool))
    source = [{"image": cv2.imencode(".png", image[..., ::-1])[1].tobytes()}]
    return ExampleRef(source, 0, "a.png", "scene", 0.1, labels)


def test_pasted_vehicles_lie_under_their_labels_and_do_not_overlap():
    record = make_record()
    example = paste_vehicles(record.load(), [record], np.random.default_rng(0))
    boxes = example.labels.boxes

    assert len(boxes) > 1
    np.testing.assert_allclose(compute_paired_iou(boxes[:, None], boxes), np.eye(len(boxes)), atol=1e-6)
    for x, y, _, _, angle in boxes:
        front, rear = (example.image[round(y + d * np.sin(angle)), round(x + d * np.cos(angle))] for d in (12, -12))
        # A donor's channels may be reversed, which swaps red and blue.
        assert front.max() > 240 and front[1] < 10
        np.testing.assert_allclose(rear, front[::-1], atol=5)


def test_road_markings_change_the_ground_and_not_the_vehicle():
    example = make_record().load()
    for seed in range(5):
        marked = draw_road_markings(example, np.random.default_rng(seed))
        assert (marked.image != example.image).any(axis=-1).sum() > 200
        np.testing.assert_array_equal(marked.image[194:206, 182:218], example.image[194:206, 182:218])


def test_composites_depend_only_on_the_seed():
    record = make_record()
    first, again, other = ([c.source for c in create_composites([record], count=3, seed=seed)] for seed in (0, 0, 1))
    assert len(first) == 3
    assert first == again != other
