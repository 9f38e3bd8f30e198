"""Simulates traffic at a signalled crossroads, in metres and seconds. Vehicles keep right, and go ahead or turn right.

Car following is the intelligent driver model (Treiber, Hennecke and Helbing, 2000), which gives stop-and-go queues.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float

from ossd_jax.geometry.boxes import to_box_frame
from ossd_jax.scenes.layout import LANE_OFFSET, LARGE_VEHICLE, SMALL_VEHICLE

_TIME_STEP = 0.04
_WARM_UP_SECONDS = 20.0
_GREEN_SECONDS = 6.0
_CLEARANCE_SECONDS = 4.0
_STOP_LINE_STATION = -8.0
_TURN_RADIUS = 5.5
_TURN_SPEED = 5.0
_TURN_START_STATION = -(LANE_OFFSET + _TURN_RADIUS)
_ACCELERATION = 2.0
_COMFORTABLE_DECELERATION = 2.5
_MAX_DECELERATION = 5.0
_MIN_GAP = 1.5
_HEADWAY_SECONDS = 1.0


@dataclasses.dataclass
class MovingVehicle:
    """One vehicle's route, and its state at each time step since `start_time`."""

    class_index: int
    length: float
    width: float
    arm: int
    """It approaches with a heading of `arm` quarter turns."""
    turns_right: bool
    desired_speed: float
    start_time: float
    stations: list[float]
    """The distance along its route, which is 0 where the approach would reach the centre of the junction."""
    speeds: list[float]

    def get_states(self, times: Float[np.ndarray, " n"]) -> tuple[Float[np.ndarray, "n 5"], Float[np.ndarray, " n"]]:
        """Returns its box and speed at each of `times`. They are NaN before it enters and after it leaves."""
        step_times = self.start_time + _TIME_STEP * np.arange(len(self.stations))
        stations, speeds = (
            np.interp(times, step_times, values, left=np.nan, right=np.nan) for values in (self.stations, self.speeds)
        )
        arc_lengths = np.clip(stations - _TURN_START_STATION, 0, self.turns_right * _TURN_RADIUS * math.pi / 2)
        turn_angles = arc_lengths / _TURN_RADIUS
        straight_lengths = stations - _TURN_START_STATION - arc_lengths
        x = _TURN_START_STATION + _TURN_RADIUS * np.sin(turn_angles) + straight_lengths * np.cos(turn_angles)
        y = LANE_OFFSET + _TURN_RADIUS * (1 - np.cos(turn_angles)) + straight_lengths * np.sin(turn_angles)
        arm_angle = np.float64(self.arm * math.pi / 2)
        columns = (*to_box_frame(x, y, -arm_angle), self.length, self.width, arm_angle + turn_angles)
        return np.column_stack(np.broadcast_arrays(*columns)), speeds


def _sample_vehicle(rng: np.random.Generator, *, arm: int, start_time: float, radius: float) -> MovingVehicle:
    is_large = rng.random() < 0.12
    return MovingVehicle(
        class_index=LARGE_VEHICLE if is_large else SMALL_VEHICLE,
        length=rng.uniform(8, 12) if is_large else rng.uniform(4.1, 5.0),
        width=2.5 if is_large else rng.uniform(1.8, 2.0),
        arm=arm,
        turns_right=not is_large and rng.random() < 0.35,
        desired_speed=rng.uniform(10, 15),
        start_time=start_time,
        stations=[-radius],
        speeds=[8.0],
    )


def _compute_braking_term(speed: float, gap: float, obstacle_speed: float) -> float:
    approach_gap = speed * (speed - obstacle_speed) / (2 * math.sqrt(_ACCELERATION * _COMFORTABLE_DECELERATION))
    return ((_MIN_GAP + max(speed * _HEADWAY_SECONDS + approach_gap, 0)) / max(gap, 0.1)) ** 2


def _advance_vehicle(vehicle: MovingVehicle, leader: MovingVehicle | None, *, is_green: bool) -> None:
    station, speed = vehicle.stations[-1], vehicle.speeds[-1]
    desired_speed = vehicle.desired_speed
    if vehicle.turns_right and station < 0:
        braking_distance = max(_TURN_START_STATION - station, 0)
        desired_speed = min(desired_speed, math.sqrt(_TURN_SPEED**2 + _COMFORTABLE_DECELERATION * braking_distance))
    braking_term = 0.0
    if leader:
        gap = leader.stations[-1] - station - (leader.length + vehicle.length) / 2
        braking_term = _compute_braking_term(speed, gap, leader.speeds[-1])
    stop_line_gap = _STOP_LINE_STATION - station - vehicle.length / 2
    if not is_green and speed**2 < 2 * _MAX_DECELERATION * stop_line_gap:
        braking_term = max(braking_term, _compute_braking_term(speed, stop_line_gap, 0))
    acceleration = max(_ACCELERATION * (1 - (speed / desired_speed) ** 4 - braking_term), -_MAX_DECELERATION)
    vehicle.speeds.append(max(speed + acceleration * _TIME_STEP, 0))
    vehicle.stations.append(station + (speed + vehicle.speeds[-1]) / 2 * _TIME_STEP)


def simulate_traffic(rng: np.random.Generator, *, duration: float, radius: float) -> list[MovingVehicle]:
    """Samples from `rng` the vehicles within `radius` metres of the junction, from before time 0 to `duration`."""
    phase_seconds = _GREEN_SECONDS + _CLEARANCE_SECONDS
    signal_offset = rng.uniform(0, 2 * phase_seconds)
    vehicles = []
    for arm in range(4):
        queue: list[MovingVehicle] = []
        arrival_time = -_WARM_UP_SECONDS
        for time in np.arange(-_WARM_UP_SECONDS, duration + 1, _TIME_STEP).tolist():
            if time >= arrival_time and (not queue or queue[-1].stations[-1] > 25 - radius):
                queue.append(_sample_vehicle(rng, arm=arm, start_time=time, radius=radius))
                vehicles.append(queue[-1])
                arrival_time = time + rng.uniform(2, 8)
            is_green = (time + signal_offset + arm * phase_seconds) % (2 * phase_seconds) < _GREEN_SECONDS
            for leader, vehicle in zip([None, *queue], queue, strict=False):
                _advance_vehicle(vehicle, leader, is_green=is_green)
            queue = [vehicle for vehicle in queue if vehicle.stations[-1] < radius + 10]
    return vehicles
