import jax
import numpy as np
import pytest
import shapely
from shapely import affinity


def _create_polygon(x, y, length, width, angle):
    axis_aligned = shapely.box(-length / 2, -width / 2, length / 2, width / 2)
    return affinity.translate(affinity.rotate(axis_aligned, angle, origin=(0, 0), use_radians=True), x, y)


@pytest.fixture
def compilations():
    """A list with an entry for each function that JAX lowers during the test."""
    events = []

    def record_event(event, *_, **__):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(scope="session")
def shapely_iou():
    """The oracle: the IoU matrix in float64, from polygons that Shapely rotates and translates."""

    def compute_iou_matrix(a, b):
        first, second = (np.array([_create_polygon(*box) for box in np.asarray(boxes, float)]) for boxes in (a, b))
        rows, columns = shapely.STRtree(second).query(first)
        intersection = shapely.area(shapely.intersection(first[rows], second[columns]))
        union = shapely.area(first[rows]) + shapely.area(second[columns]) - intersection
        result = np.zeros((len(a), len(b)))
        result[rows, columns] = np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)
        return result

    return compute_iou_matrix
