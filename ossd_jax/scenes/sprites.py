"""Top-down vehicle sprites. Each faces +x and fills its image."""

import dataclasses

import cv2
import numpy as np
from jaxtyping import Bool, Float, Real

_ROW_COUNT = 32
_COLUMN_COUNT = 96
# Pixel coordinates: x from the back (0) to the front (1), y from the left side (-1) to the right side (1).
_X = ((np.arange(_COLUMN_COUNT, dtype=np.float32) + 0.5) / _COLUMN_COUNT)[None]
_Y = ((np.arange(_ROW_COUNT, dtype=np.float32) + 0.5) / _ROW_COUNT * 2 - 1)[:, None]

_CAR_COLOURS = np.array(
    [
        (240, 240, 238),
        (185, 190, 195),
        (118, 123, 130),
        (48, 50, 56),
        (170, 48, 48),
        (58, 82, 140),
        (190, 178, 150),
        (62, 92, 80),
    ]
)
_CAR_COLOUR_PROBABILITIES = (0.28, 0.2, 0.12, 0.14, 0.11, 0.08, 0.04, 0.03)
_LARGE_VEHICLE_COLOURS = np.array([(240, 240, 236), (225, 228, 230), (200, 205, 210), (236, 212, 125), (125, 150, 185)])
_GLASS_COLOUR = np.array([24, 30, 38])
_CHASSIS_COLOUR = np.array([28, 28, 30])


@dataclasses.dataclass(frozen=True)
class _Cabin:
    """The x intervals of the rear window and the windscreen, as fractions of the length."""

    rear_window: tuple[float, float]
    windscreen: tuple[float, float]
    has_load_bed: bool = False


_CABINS = (
    _Cabin((0.09, 0.21), (0.55, 0.74)),  # Saloon.
    _Cabin((0.05, 0.15), (0.58, 0.76)),  # Hatchback.
    _Cabin((0.04, 0.10), (0.60, 0.76)),  # Estate.
    _Cabin((0.01, 0.03), (0.70, 0.84)),  # Van.
    _Cabin((0.35, 0.39), (0.63, 0.76), has_load_bed=True),  # Pickup.
)
_CABIN_PROBABILITIES = (0.35, 0.27, 0.24, 0.08, 0.06)


def _create_mask(
    back: float, front: float, half_width: float, *, bulge: tuple[float, float] = (0, 0)
) -> Bool[np.ndarray, "rows columns"]:
    """Returns the mask of a rectangle from `back` to `front`, whose two end edges curve outwards by `bulge`."""
    lateral = np.abs(_Y) / half_width
    return (lateral < 1) & (back + bulge[0] * lateral**3 < _X) & (front - bulge[1] * lateral**3 > _X)


class _Sprite:
    """A palette image, which is faster to fill than RGBA."""

    def __init__(self) -> None:
        self._palette_indices = np.zeros((_ROW_COUNT, _COLUMN_COUNT), np.uint8)
        self._palette: list[tuple[float, ...]] = [(0.0, 0.0, 0.0, 0.0)]

    def fill_mask(self, mask: Bool[np.ndarray, "rows columns"], colour: Real[np.ndarray, "3"]) -> None:
        """Sets the pixels in `mask` to the opaque RGB `colour`."""
        self._palette_indices[mask] = len(self._palette)
        self._palette.append((*colour.tolist(), 1.0))

    def render_rgba(self, size: tuple[int, int]) -> Float[np.ndarray, "rows columns 4"]:
        """Returns premultiplied RGBA, resized to `size` (columns, rows)."""
        rgba = np.array(self._palette, np.float32).take(self._palette_indices, axis=0)
        return np.asarray(cv2.resize(rgba, size, interpolation=cv2.INTER_AREA), np.float32)


def _draw_car(sprite: _Sprite, rng: np.random.Generator) -> None:
    body_colour = _CAR_COLOURS[rng.choice(len(_CAR_COLOURS), p=_CAR_COLOUR_PROBABILITIES)] * rng.uniform(
        0.9, 1.05
    ) + rng.normal(0, 3, 3)
    glass_colour = _GLASS_COLOUR * rng.uniform(0.7, 1.4) + 0.06 * body_colour
    cabin = _CABINS[rng.choice(len(_CABINS), p=_CABIN_PROBABILITIES)]
    cabin_shift = rng.normal(0, 0.008)
    cabin_back, roof_back = np.array(cabin.rear_window) + cabin_shift
    roof_front, cabin_front = np.array(cabin.windscreen) + cabin_shift
    sprite.fill_mask(_create_mask(0, 1, 1, bulge=(0.08, 0.14)), 0.45 * body_colour)
    sprite.fill_mask(_create_mask(0.015, 0.985, 0.88, bulge=(0.06, 0.12)), 0.92 * body_colour)
    if cabin.has_load_bed:
        sprite.fill_mask(_create_mask(0.04, cabin_back - 0.02, 0.7), 0.3 * body_colour + 15)
    sprite.fill_mask(_create_mask(cabin_back, cabin_front, 0.78, bulge=(0.04, 0.06)), glass_colour)
    for pillar_x in (roof_back - 0.04, roof_front):
        sprite.fill_mask(_create_mask(pillar_x, pillar_x + 0.05, 0.8) & (np.abs(_Y) > 0.62), 0.7 * body_colour)
    sprite.fill_mask(_create_mask(roof_back, roof_front, 0.62, bulge=(0.015, 0.025)), 1.03 * body_colour + 6)
    has_sunroof = rng.random() < 0.2
    if has_sunroof:
        sprite.fill_mask(_create_mask(roof_front - 0.14, roof_front - 0.06, 0.38), glass_colour)


def _draw_bus(sprite: _Sprite, rng: np.random.Generator) -> None:
    body_colour = _LARGE_VEHICLE_COLOURS[rng.integers(len(_LARGE_VEHICLE_COLOURS))]
    sprite.fill_mask(_create_mask(0, 1, 0.8, bulge=(0, 0.03)), 0.85 * body_colour)
    sprite.fill_mask(_create_mask(0, 0.92, 1, bulge=(0.01, 0.015)), _GLASS_COLOUR + 0.2 * body_colour)
    sprite.fill_mask(_create_mask(0.005, 0.88, 0.88, bulge=(0.01, 0.02)), body_colour)
    for hatch_x in rng.uniform((0.15, 0.55), (0.3, 0.7)):
        sprite.fill_mask(_create_mask(hatch_x, hatch_x + 0.06, 0.3), body_colour * rng.uniform(0.7, 1.1))


def _draw_lorry(sprite: _Sprite, rng: np.random.Generator, *, aspect_ratio: float) -> None:
    cab_length = min(0.95 / aspect_ratio, 0.35)
    body_colour = _CAR_COLOURS[rng.choice((0, 0, 0, 1, 4, 5))]
    cargo_colour = _LARGE_VEHICLE_COLOURS[rng.integers(len(_LARGE_VEHICLE_COLOURS))] * rng.uniform(0.8, 1)
    sprite.fill_mask(_create_mask(0, 1 - cab_length / 2, 0.75), _CHASSIS_COLOUR)
    sprite.fill_mask(_create_mask(0, 1 - 1.15 * cab_length, 1), 0.7 * cargo_colour)
    sprite.fill_mask(_create_mask(0.008, 0.992 - 1.15 * cab_length, 0.9), cargo_colour)
    sprite.fill_mask(_create_mask(1 - cab_length, 1, 0.88, bulge=(0, 0.2 * cab_length)), 0.9 * body_colour)
    sprite.fill_mask(
        _create_mask(1 - 0.55 * cab_length, 1 - 0.25 * cab_length, 0.8, bulge=(0, 0.12 * cab_length)), _GLASS_COLOUR
    )
    sprite.fill_mask(
        _create_mask(1 - cab_length, 1 - 0.45 * cab_length, 0.75, bulge=(0, 0.08 * cab_length)), body_colour
    )


def draw_vehicle_sprite(
    rng: np.random.Generator, *, is_large: bool, length: float, width: float
) -> Float[np.ndarray, "rows columns 4"]:
    """Draws a random vehicle.

    Args:
        rng: The source of the colours and the body style.
        is_large: Whether to draw a bus or lorry instead of a car.
        length: The sprite's extent along x, rounded to whole pixels.
        width: Its extent along y.

    Returns:
        Premultiplied RGB from 0 to 255, and alpha from 0 to 1.
    """
    sprite = _Sprite()
    if not is_large:
        _draw_car(sprite, rng)
    elif 3.5 < length / width < 5 and rng.random() < 0.6:
        _draw_bus(sprite, rng)
    else:
        _draw_lorry(sprite, rng, aspect_ratio=length / width)
    rgba = sprite.render_rgba(size=(max(round(length), 1), max(round(width), 1)))
    # Curved metal is darker towards its edges, and on the side facing away from the sun.
    y = (np.arange(len(rgba))[:, None, None] + 0.5) / len(rgba) * 2 - 1
    rgba[..., :3] *= 1 - (0.08 if is_large else 0.18) * y**2 + rng.uniform(-0.08, 0.08) * y
    return rgba
