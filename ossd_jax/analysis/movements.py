"""Line crossings and turning movements of trajectories, counted per time interval. Coordinates are metres, y down."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely

if TYPE_CHECKING:
    from jaxtyping import Float

type Table = dict[str, list[Any]]
"""Columns by name."""

DIRECTIONS = ("left_to_right", "right_to_left")
"""As seen when walking along a line from its first point to its last."""
_MIN_CROSSING_DEPTH = 1.0
"""A vehicle that crosses back before it is this many metres past a line has not crossed it."""
_MIN_U_TURN_DISTANCE = 3.0


class Trajectory(NamedTuple):
    """The path of one vehicle's centre."""

    class_name: str
    times: Float[np.ndarray, " n"]
    positions: Float[np.ndarray, "n 2"]


class Crossing(NamedTuple):
    """One passage over a line."""

    time: float
    direction: str


class Movement(NamedTuple):
    """One passage from a zone to a zone, at the time of leaving `origin`."""

    time: float
    origin: str
    destination: str


def _compute_cross_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])


def find_crossings(trajectory: Trajectory, line: shapely.Geometry) -> list[Crossing]:
    """Returns the crossings of `line`, a line string or several, by `trajectory`, in order of time."""
    times, positions = trajectory.times, np.asarray(trajectory.positions, float)
    steps = np.diff(positions, axis=0)
    candidates = []
    for part in shapely.get_parts(line):
        for start, end in itertools.pairwise(shapely.get_coordinates(part)):
            # The half-open tests count a path through a vertex, or a position on the line, exactly once.
            offsets = _compute_cross_product(end - start, positions - start)
            is_right = offsets > 0
            start_side, end_side = (_compute_cross_product(steps, point - positions[:-1]) > 0 for point in (start, end))
            for index in np.flatnonzero((is_right[:-1] != is_right[1:]) & (start_side != end_side)):
                fraction = offsets[index] / (offsets[index] - offsets[index + 1])
                time = times[index] + fraction * (times[index + 1] - times[index])
                candidates.append(Crossing(float(time), DIRECTIONS[int(is_right[index])]))

    crossings: list[Crossing] = []
    for crossing in sorted(candidates):
        if crossings and crossings[-1].direction != crossing.direction:
            between = positions[slice(*np.searchsorted(times, [crossings[-1].time, crossing.time]))]
            if shapely.distance(line, shapely.points(between)).max(initial=0) < _MIN_CROSSING_DEPTH:
                crossings.pop()
                continue
        crossings.append(crossing)
    return crossings


def find_movement(trajectory: Trajectory, zones: Mapping[str, shapely.Geometry]) -> Movement | None:
    """Returns the movement from the first of `zones` that `trajectory` visits to the last, if it has one."""
    names = list(zones)
    times, positions = trajectory.times, np.asarray(trajectory.positions, float)
    # The path is resampled, so that a fast vehicle cannot step over a narrow zone.
    distances = np.concatenate([[0], np.linalg.norm(np.diff(positions, axis=0), axis=1).cumsum()])
    times = np.union1d(times, np.interp(np.arange(0, distances[-1], 0.5), distances, times))
    positions = np.column_stack([np.interp(times, trajectory.times, values) for values in positions.T])
    is_inside = np.array([shapely.intersects_xy(zone, *positions.T) for zone in zones.values()])
    visits = np.flatnonzero(is_inside.any(axis=0))
    if not len(visits):
        return None
    origin, destination = is_inside[:, visits[[0, -1]]].argmax(axis=0)
    departure_index = np.flatnonzero(is_inside[origin])[-1]
    if origin == destination:
        excursion = shapely.points(positions[visits[0] : visits[-1]])
        is_away = shapely.distance(zones[names[origin]], excursion) > _MIN_U_TURN_DISTANCE
        if not is_away.any():
            return None
        departure_index = np.flatnonzero(is_inside[origin, : visits[0] + is_away.argmax()])[-1]
    return Movement(float(times[departure_index]), names[origin], names[destination])


def _count_per_interval(
    events: Iterable[tuple[float, tuple[str, ...]]],
    keys: Sequence[tuple[str, ...]],
    *,
    key_names: Sequence[str],
    duration: float,
    interval: float,
) -> Table:
    """Returns a row for each interval and each of `keys`, with the number of (time, key) `events` in it."""
    interval_count = max(math.ceil(duration / interval - 1e-6), 1)
    counts = collections.Counter((min(int(time // interval), interval_count - 1), key) for time, key in events)
    rows = [
        (round(index * interval, 3), round(min((index + 1) * interval, duration), 3), *key, counts[index, key])
        for index in range(interval_count)
        for key in keys
    ]
    return {name: [row[column] for row in rows] for column, name in enumerate(["start", "end", *key_names, "count"])}


def count_crossings(
    trajectories: Sequence[Trajectory],
    lines: Mapping[str, shapely.Geometry],
    *,
    class_names: Sequence[str],
    duration: float,
    interval: float,
) -> Table:
    """Returns the table start, end, line, direction, class, count, with its zero rows.

    Args:
        trajectories: The vehicles' paths.
        lines: The counting lines by name.
        class_names: The classes to list.
        duration: The seconds of the video.
        interval: The seconds of one row. The last may be shorter.
    """
    events = (
        (crossing.time, (name, crossing.direction, trajectory.class_name))
        for trajectory in trajectories
        for name, line in lines.items()
        for crossing in find_crossings(trajectory, line)
    )
    keys = list(itertools.product(lines, DIRECTIONS, class_names))
    key_names = ("line", "direction", "class")
    return _count_per_interval(events, keys, key_names=key_names, duration=duration, interval=interval)


def count_movements(
    trajectories: Sequence[Trajectory],
    zones: Mapping[str, shapely.Geometry],
    *,
    class_names: Sequence[str],
    duration: float,
    interval: float,
) -> Table:
    """Returns the table start, end, origin, destination, class, count, for the pairs of `zones` that occur.

    See `count_crossings` for `trajectories`, `class_names`, `duration` and `interval`.
    """
    events = [
        (movement.time, (movement.origin, movement.destination, trajectory.class_name))
        for trajectory in trajectories
        if (movement := find_movement(trajectory, zones))
    ]
    observed_pairs = {key[:2] for _, key in events}
    keys = [key for key in itertools.product(zones, zones, class_names) if key[:2] in observed_pairs]
    key_names = ("origin", "destination", "class")
    return _count_per_interval(events, keys, key_names=key_names, duration=duration, interval=interval)
