"""Joins tracklets across occlusions that are too long for a motion model, as when a queue waits under a bridge.

Vehicles in one lane keep their order, so the first to vanish is the first to reappear.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ossd_jax.geometry.boxes import to_box_frame, wrap_angle
from ossd_jax.tracking.smoothing import Track

if TYPE_CHECKING:
    from jaxtyping import Bool

# Lengths are in metres and times in seconds.
_MAX_GAP_SECONDS = 90.0
_MAX_GAP_DISTANCE = 30.0
_MAX_LATERAL_OFFSET = 1.3
_MAX_TURN = math.radians(50)
_MAX_LENGTH_RATIO = 1.35
_MAX_ACCELERATION = 4.0
_SPEED_TOLERANCE = 1.5
_SPEED_MARGIN = 2.0


class _Endpoint(NamedTuple):
    """A tracklet's state at its first or last detection."""

    time: float
    x: float
    y: float
    angle: float
    speed: float


def _get_endpoint(track: Track, end: int) -> _Endpoint:
    row = np.flatnonzero(track.scores)[end]
    return _Endpoint(*map(float, (track.times[row], *track.positions[row], track.angles[row], track.speeds[row])))


def _can_follow(first: Track, end: _Endpoint, second: Track, start: _Endpoint) -> bool:
    """Returns whether a vehicle could drive from the `end` of `first` to the `start` of `second`."""
    offset = start.x - end.x, start.y - end.y
    distance = math.hypot(*offset)
    if distance > _MAX_GAP_DISTANCE or abs(math.log(first.length / second.length)) > math.log(_MAX_LENGTH_RATIO):
        return False
    turn = wrap_angle(start.angle - end.angle)
    has_first_front, has_second_front = first.front_score == 1, second.front_score == 1
    if not (has_first_front and has_second_front):
        turn = wrap_angle(2 * turn) / 2
    # The chord of an arc bisects the headings at its ends.
    chord_angle = end.angle + turn / 2 if has_first_front else start.angle - turn / 2
    forward, lateral = to_box_frame(*offset, np.float64(chord_angle))
    if abs(turn) > _MAX_TURN or abs(lateral) > _MAX_LATERAL_OFFSET or forward < -first.length / 4:
        return False
    # A vehicle that was never seen to move is parked, and the other is further along the row.
    if not has_first_front and distance > first.length / 2:
        return False
    elapsed = start.time - end.time
    if distance > (_SPEED_TOLERANCE * max(end.speed, start.speed) + _SPEED_MARGIN) * elapsed + first.length / 2:
        return False
    can_stop = (end.speed**2 + start.speed**2) / (2 * _MAX_ACCELERATION) <= distance + first.length
    return can_stop or min(end.speed, start.speed) * elapsed <= _SPEED_TOLERANCE * distance + 1


def stitch_tracklets(tracklets: Sequence[Track], *, is_open: Bool[np.ndarray, "tracklets 2"]) -> list[list[int]]:
    """Returns the indices of the `tracklets` of each vehicle, in order of time.

    Args:
        tracklets: In order of their first detection.
        is_open: Whether the start and the end of each may be joined. One at the frame's edge is no occlusion.
    """
    chains: list[list[int]] = []
    open_ends: list[tuple[_Endpoint, list[int]]] = []
    for index, tracklet in enumerate(tracklets):
        start = _get_endpoint(tracklet, 0)
        open_ends = [(end, chain) for end, chain in open_ends if start.time - end.time <= _MAX_GAP_SECONDS]
        candidates = [
            (end, chain)
            for end, chain in open_ends
            if is_open[index, 0] and end.time < start.time and _can_follow(tracklets[chain[-1]], end, tracklet, start)
        ]
        if candidates:
            predecessor = min(candidates)
            open_ends.remove(predecessor)
            chain = predecessor[1]
        else:
            chain = []
            chains.append(chain)
        chain.append(index)
        if is_open[index, 1]:
            open_ends.append((_get_endpoint(tracklet, -1), chain))
    return chains
