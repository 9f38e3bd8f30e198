import numpy as np
import pytest

from ossd_jax.imaging.drawing import CLASS_COLOURS, draw_boxes

BLACK = np.zeros((100, 100, 3), np.uint8)


@pytest.mark.parametrize("angle, front, back", [(0, (50, 73), (50, 27)), (-90, (27, 50), (73, 50))])
def test_draw_boxes_marks_only_the_front(angle, front, back):
    image = draw_boxes(BLACK, np.array([[50, 50, 60, 24, np.radians(angle)]]), np.array([1]))
    assert tuple(image[front]) == CLASS_COLOURS[1]
    assert not image[back].any() and not BLACK.any()


def test_draw_boxes_centres_outline_and_omits_unknown_front():
    intensity = draw_boxes(BLACK, np.array([[50.5, 40.5, 60, 24, 0]]), front_known=np.array([False]))[..., 0]
    rows, columns = np.indices(intensity.shape) + 0.5
    assert [np.average(axis, weights=intensity) for axis in (columns, rows)] == pytest.approx([50.5, 40.5], abs=0.3)
