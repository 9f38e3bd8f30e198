"""The layout of a synthetic town: an axis-aligned street grid and the contents of each block, in metres."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from ossd_jax.geometry.boxes import to_box_frame

CLASS_NAMES = ("small_vehicle", "large_vehicle")
SMALL_VEHICLE, LARGE_VEHICLE = range(2)

type Box = tuple[float, float, float, float, float]
type Colour = Real[np.ndarray, "3"]

LANE_OFFSET = 1.6
"""From the centre of a street to that of its right-hand lane."""
_STREET_WIDTH = 11.0
"""Two lanes and two rows of parked cars."""
_PAVEMENT_WIDTH = 1.8
_BLOCK_SIZE_RANGE = (34.0, 58.0)
_BAY_SIZES = {SMALL_VEHICLE: (5.5, 2.8), LARGE_VEHICLE: (16.0, 4.0)}
"""The length and width of a parking bay."""
_ROOF_COLOURS = np.array([(150, 92, 72), (112, 108, 106), (88, 86, 90), (170, 160, 146), (128, 100, 84)])
_MARKING_COLOUR = np.array([205, 205, 198])


class Shape(NamedTuple):
    """A filled rectangle, or the crown of a tree. `height` sets the length of its shadow."""

    box: Box
    colour: Colour
    height: float = 0.0


@dataclasses.dataclass
class TownLayout:
    """The shapes of each layer in drawing order, and the box and class index of each vehicle."""

    asphalt_colour: Colour
    ground: list[Shape] = dataclasses.field(default_factory=list)
    roofs: list[Shape] = dataclasses.field(default_factory=list)
    trees: list[Shape] = dataclasses.field(default_factory=list)
    vehicles: list[Box] = dataclasses.field(default_factory=list)
    classes: list[int] = dataclasses.field(default_factory=list)


class _Region(NamedTuple):
    """A rectangle with a local frame: the origin is its centre, and x runs along its length."""

    x: float
    y: float
    length: float
    width: float
    angle: float

    def create_box(self, x: float, y: float, length: float, width: float, angle: float = 0.0) -> Box:
        """Converts a box from the local frame to town coordinates."""
        dx, dy = to_box_frame(x, y, np.float64(-self.angle))
        return self.x + dx, self.y + dy, length, width, self.angle + angle

    def remove_margin(self, margin: float) -> "_Region":
        """Returns the region without `margin` metres on each side."""
        return self._replace(length=self.length - 2 * margin, width=self.width - 2 * margin)


def _compute_cell_centres(extent: float, *, pitch: float) -> Float[np.ndarray, " cells"]:
    """Returns the centres of as many cells of size `pitch` as fit into `extent`, symmetric about 0."""
    cell_count = int(extent // pitch)
    return (np.arange(cell_count) - (cell_count - 1) / 2) * pitch


class _LayoutBuilder:
    """Adds random streets and blocks to `layout`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.layout = TownLayout(asphalt_colour=rng.uniform(88, 135) + rng.normal(0, 1.5, 3))
        self.grass_colour = np.array([84, 104, 62]) + rng.uniform(0, 1) * np.array([48, 22, 26])
        self.concrete_colour = rng.uniform(145, 180) + np.array([4, 1, -6])

    def sample_street_positions(self, radius: float) -> Float[np.ndarray, " streets"]:
        """Returns the coordinates of parallel streets, from below -`radius` to above `radius`."""
        positions = [-radius - self.rng.uniform(0, _BLOCK_SIZE_RANGE[1])]
        while positions[-1] < radius:
            positions.append(positions[-1] + _STREET_WIDTH + self.rng.uniform(*_BLOCK_SIZE_RANGE))
        return np.array(positions)

    def add_street(self, region: _Region, *, has_traffic: bool = True) -> None:
        """Fills `region` with the street segment between two intersections, with empty lanes unless `has_traffic`."""
        for x in _compute_cell_centres(region.length, pitch=6):
            self._add_ground(region.create_box(x, 0, 3, 0.14), _MARKING_COLOUR)
        for side, heading in ((-1, math.pi), (1, 0)):
            lane_y = LANE_OFFSET * side
            self._add_ground(region.create_box(0, lane_y, region.length, 1.7), self.layout.asphalt_colour * 0.95)
            self._add_parked_cars(region, y=4.3 * side, heading=heading)
            if has_traffic:
                self._add_traffic(region, y=lane_y, heading=heading)

    def add_block(self, region: _Region) -> None:
        """Fills `region` with a pavement around a random land use."""
        self._add_ground(region, self.concrete_colour)
        land_uses = (self._add_car_park, self._add_houses, self._add_depot, self._add_green_space)
        add_land_use = land_uses[self.rng.choice(len(land_uses), p=(0.45, 0.28, 0.17, 0.1))]
        add_land_use(region.remove_margin(_PAVEMENT_WIDTH))

    def _add_ground(self, box: Box, colour: Colour) -> None:
        self.layout.ground.append(Shape(box, colour))

    def _sample_vehicle_size(self, class_index: int) -> tuple[float, float]:
        if class_index == LARGE_VEHICLE:
            return self.rng.uniform(7.5, 15), self.rng.uniform(2.5, 2.9)
        length = self.rng.uniform(4.0, 5.3)
        return length, 1.05 + 0.2 * length + self.rng.uniform(-0.08, 0.08)

    def _add_vehicle(self, box: Box, class_index: int) -> None:
        """Adds a vehicle at `box`, with a small random offset and rotation."""
        x, y, length, width, angle = box
        max_angle_jitter = 0.03 if class_index == SMALL_VEHICLE else 0.015
        dx, dy, angle_jitter = self.rng.uniform(-1, 1, 3) * (0.1, 0.1, max_angle_jitter)
        self.layout.vehicles.append((x + dx, y + dy, length, width, angle + angle_jitter))
        self.layout.classes.append(class_index)

    def _add_tree(self, region: _Region, x: float, y: float, *, max_diameter: float) -> None:
        diameter = self.rng.uniform(0.7, 1) * max_diameter
        colour = np.array([68, 92, 54]) * self.rng.uniform(0.8, 1.3) + self.rng.normal(0, 4, 3)
        self.layout.trees.append(Shape(region.create_box(x, y, diameter, diameter), colour, height=0.8 * diameter))

    def _add_parked_cars(self, street: _Region, *, y: float, heading: float) -> None:
        occupancy = self.rng.uniform(0, 0.6)
        for x in _compute_cell_centres(street.length - 6, pitch=6.3):
            if self.rng.random() < occupancy:
                length, width = self._sample_vehicle_size(SMALL_VEHICLE)
                self._add_vehicle(street.create_box(x, y, length, width, heading), SMALL_VEHICLE)

    def _add_traffic(self, street: _Region, *, y: float, heading: float) -> None:
        start_x = -street.length / 2 + self.rng.exponential(18)
        while True:
            class_index = LARGE_VEHICLE if self.rng.random() < 0.2 else SMALL_VEHICLE
            length, width = self._sample_vehicle_size(class_index)
            if start_x + length > street.length / 2:
                break
            self._add_vehicle(street.create_box(start_x + length / 2, y, length, width, heading), class_index)
            start_x += length + 2 + self.rng.exponential(22)

    def _add_parking_row(self, region: _Region, *, y: float, class_index: int, slant: float) -> None:
        """Adds a row of marked bays at `slant` radians. A random subset holds vehicles that face either way."""
        bay_length, bay_width = _BAY_SIZES[class_index]
        pitch = bay_width / math.cos(slant)
        angle = math.pi / 2 + slant
        occupancy = self.rng.uniform(0.3, 0.85)
        for x in _compute_cell_centres(region.length - 2 - bay_length * abs(math.sin(slant)), pitch=pitch):
            for offset in (-pitch / 2, pitch / 2):
                self._add_ground(region.create_box(x + offset, y, bay_length - 0.4, 0.1, angle), _MARKING_COLOUR * 0.9)
            if self.rng.random() < occupancy:
                length, width = self._sample_vehicle_size(class_index)
                heading = angle + math.pi * self.rng.integers(2)
                self._add_vehicle(region.create_box(x, y, length, width, heading), class_index)

    def _add_car_park(self, region: _Region) -> None:
        self._add_ground(region, self.grass_colour)
        paved = region.remove_margin(1)
        self._add_ground(paved, self.layout.asphalt_colour * self.rng.uniform(0.85, 1.2))
        slant = float(self.rng.choice([0.0, self.rng.uniform(-0.7, 0.7)]))
        for aisle_y, side in itertools.product(_compute_cell_centres(paved.width, pitch=17.5), (-1, 1)):
            self._add_parking_row(paved, y=aisle_y + 5.7 * side, class_index=SMALL_VEHICLE, slant=slant)

    def _add_depot(self, region: _Region) -> None:
        self._add_ground(region, (self.concrete_colour + self.layout.asphalt_colour) / 2)
        self._add_parking_row(region, y=9 - region.width / 2, class_index=LARGE_VEHICLE, slant=0)
        roof_width = min(region.width - 23, 20)
        roof = _Region(*region.create_box(0, (region.width - roof_width) / 2 - 1, region.length - 4, roof_width))
        colour = self.rng.uniform(120, 205) + self.rng.normal(0, 3, 3)
        self.layout.roofs.append(Shape(roof, colour, height=5))
        for vent_x in _compute_cell_centres(roof.length - 2, pitch=self.rng.uniform(5, 9)):
            vent_y = self.rng.uniform(-0.3, 0.3) * roof_width
            vent = roof.create_box(vent_x, vent_y, *self.rng.uniform(0.8, 2.4, 2))
            self.layout.roofs.append(Shape(vent, colour * self.rng.uniform(0.6, 1.2)))

    def _add_houses(self, region: _Region) -> None:
        self._add_ground(region, self.grass_colour * self.rng.uniform(0.9, 1.1))
        for x, side in itertools.product(_compute_cell_centres(region.length, pitch=15), (-1, 1)):
            self._add_pitched_roof(region, x - 2, side * (region.width / 2 - 7))
            self._add_driveway(region, x + 5.3, side * (region.width / 2 - 4))
            if self.rng.random() < 0.8:
                tree_x = x + self.rng.uniform(-4, 4)
                tree_y = side * self.rng.uniform(0, region.width / 2 - 14)
                self._add_tree(region, tree_x, tree_y, max_diameter=9)

    def _add_pitched_roof(self, region: _Region, x: float, y: float) -> None:
        length, width = self.rng.uniform((8, 7), (10, 9))
        colour = _ROOF_COLOURS[self.rng.integers(len(_ROOF_COLOURS))] * self.rng.uniform(0.85, 1.15)
        shaded_half = region.create_box(x, y + width / 4, length, width / 2)
        self.layout.roofs.append(Shape(region.create_box(x, y, length, width), colour, height=4))
        self.layout.roofs.append(Shape(shaded_half, colour * 0.78))

    def _add_driveway(self, region: _Region, x: float, y: float) -> None:
        self._add_ground(region.create_box(x, y, 3.4, 8), self.concrete_colour * 0.92)
        if self.rng.random() < 0.6:
            heading = self.rng.choice([-1, 1]) * math.pi / 2
            length, width = self._sample_vehicle_size(SMALL_VEHICLE)
            self._add_vehicle(region.create_box(x, y, length, width, heading), SMALL_VEHICLE)

    def _add_green_space(self, region: _Region) -> None:
        self._add_ground(region, self.grass_colour)
        footpath_y = self.rng.uniform(-0.3, 0.3) * region.width
        self._add_ground(region.create_box(0, footpath_y, region.length, 1.6), self.concrete_colour)
        tree_count = self.rng.integers(6, 20)
        for relative_x, relative_y in self.rng.uniform(-0.5, 0.5, (tree_count, 2)):
            self._add_tree(region, relative_x * (region.length - 10), relative_y * (region.width - 10), max_diameter=12)


def generate_town_layout(rng: np.random.Generator, radius: float) -> TownLayout:
    """Samples from `rng` a town that covers `radius` metres around (0, 0). No vehicle overlaps or is occluded."""
    builder = _LayoutBuilder(rng)
    x_intervals = itertools.pairwise(builder.sample_street_positions(radius))
    y_intervals = itertools.pairwise(builder.sample_street_positions(radius))
    for (left, right), (top, bottom) in itertools.product(x_intervals, y_intervals):
        x = (left + right) / 2
        y = (top + bottom) / 2
        extent_x = right - left - _STREET_WIDTH
        extent_y = bottom - top - _STREET_WIDTH
        builder.add_street(_Region(x, top, extent_x, _STREET_WIDTH, angle=0))
        builder.add_street(_Region(left, y, extent_y, _STREET_WIDTH, angle=math.pi / 2))
        quadrant = int(rng.integers(4))
        length, width = (extent_y, extent_x) if quadrant % 2 else (extent_x, extent_y)
        builder.add_block(_Region(x, y, length, width, angle=quadrant * math.pi / 2))
    return builder.layout


def generate_junction_layout(rng: np.random.Generator, radius: float) -> TownLayout:
    """Samples from `rng` a crossroads at (0, 0), with arms of `radius` metres along the axes and no moving traffic."""
    builder = _LayoutBuilder(rng)
    extent = radius - _STREET_WIDTH / 2
    centre = radius - extent / 2
    for quadrant in range(4):
        arm = _Region(0, 0, 0, 0, angle=quadrant * math.pi / 2)
        builder.add_street(_Region(*arm.create_box(centre + 2, 0, extent - 4, _STREET_WIDTH)), has_traffic=False)
        builder.add_block(_Region(*arm.create_box(centre, centre, extent, extent)))
    return builder.layout
