"""The background of a synthetic scene: ground, buildings, trees and their shadows."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from ossd_jax.geometry.boxes import box_corners, transform_boxes
from ossd_jax.imaging.warping import to_opencv_coordinates
from ossd_jax.scenes.layout import Shape, TownLayout

# Road markings are narrower than a pixel, so shapes are rasterized at a higher resolution and downsampled.
_SUPERSAMPLING = 2
_SUBPIXEL_BITS = 4
_LEAF_CLUSTER_COUNT = 90
_SHADOW_GAINS = (0.42, 0.45, 0.52)
_TEXTURE_OCTAVES = ((9, 0.035), (2, 0.02), (0.5, 0.02))
"""The cell size in metres and the amplitude of each layer of noise."""

type _Canvas = UInt8[np.ndarray, "height width *channels"]
type _Affine = Float[np.ndarray, "2 3"]


def _fill_polygon(canvas: _Canvas, vertices: Float[np.ndarray, "n 2"], colour: Sequence[float]) -> None:
    fixed_point_vertices = np.round(to_opencv_coordinates(vertices) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.fillConvexPoly(canvas, fixed_point_vertices, colour, shift=_SUBPIXEL_BITS)


def _fill_circles(
    canvas: _Canvas,
    centres: Float[np.ndarray, "n 2"],
    *,
    radii: Float[np.ndarray, " n"],
    colours: Float[np.ndarray, "n channels"],
) -> None:
    pixel_centres = centres.astype(int).tolist()
    pixel_radii = radii.round().astype(int).tolist()
    for centre, radius, colour in zip(pixel_centres, pixel_radii, colours.tolist(), strict=True):
        cv2.circle(canvas, centre, radius, colour, cv2.FILLED)


def _transform_shapes(shapes: Sequence[Shape], matrix: _Affine) -> Float[np.ndarray, "n 5"]:
    boxes = np.array([shape.box for shape in shapes]).reshape(-1, 5)
    return np.asarray(transform_boxes(boxes, matrix))


def _draw_rectangles(canvas: _Canvas, shapes: Sequence[Shape], matrix: _Affine) -> None:
    for shape, corners in zip(shapes, box_corners(_transform_shapes(shapes, matrix)), strict=True):
        _fill_polygon(canvas, corners, shape.colour.tolist())


def _sample_leaf_offsets(rng: np.random.Generator, count: int) -> Float[np.ndarray, "count 2"]:
    """Samples `count` points uniformly within a tree crown of diameter 1."""
    angles = rng.uniform(0, 2 * np.pi, count)
    radii = 0.43 * np.sqrt(rng.random(count))
    return np.asarray(radii * [np.cos(angles), np.sin(angles)]).T


def _draw_shadows(
    canvas: _Canvas, layout: TownLayout, matrix: _Affine, *, offset: Float[np.ndarray, "2"], rng: np.random.Generator
) -> None:
    """Darkens the shadows of roofs and trees. `offset` is the shadow in pixels per metre of height."""
    mask = np.zeros(canvas.shape[:2], np.uint8)
    for roof, corners in zip(layout.roofs, box_corners(_transform_shapes(layout.roofs, matrix)), strict=True):
        swept_corners = np.concatenate([corners, corners + roof.height * offset]).astype(np.float32)
        _fill_polygon(mask, np.asarray(cv2.convexHull(swept_corners), float), colour=[1])
    cluster_count = _LEAF_CLUSTER_COUNT // 2
    for tree, box in zip(layout.trees, _transform_shapes(layout.trees, matrix), strict=True):
        diameter = box[2]
        centres = box[:2] + 0.6 * tree.height * offset + diameter * _sample_leaf_offsets(rng, cluster_count)
        _fill_circles(mask, centres, radii=np.full(cluster_count, 0.09 * diameter), colours=np.ones((cluster_count, 1)))
    cv2.copyTo(cv2.transform(canvas, np.diag(_SHADOW_GAINS)), mask, canvas)


def _draw_trees(
    canvas: _Canvas,
    trees: Sequence[Shape],
    matrix: _Affine,
    *,
    sun_direction: Float[np.ndarray, "2"],
    rng: np.random.Generator,
) -> None:
    for tree, box in zip(trees, _transform_shapes(trees, matrix), strict=True):
        centre, diameter = box[:2], box[2]
        _fill_circles(canvas, centre[None], radii=np.array([0.33 * diameter]), colours=0.7 * tree.colour[None])
        offsets = _sample_leaf_offsets(rng, _LEAF_CLUSTER_COUNT)
        gains = rng.uniform(0.65, 1.3, len(offsets)) + offsets @ sun_direction
        radii = rng.uniform(0.03, 0.07, len(offsets)) * diameter
        _fill_circles(canvas, centre + diameter * offsets, radii=radii, colours=gains[:, None] * tree.colour)


def _sample_texture(
    size: tuple[int, int], pixels_per_metre: float, rng: np.random.Generator
) -> Float[np.ndarray, "height width"]:
    """Samples multiplicative noise around 1, which imitates stains and wear."""
    gain = np.ones(size[::-1], np.float32)
    for cell_metres, amplitude in _TEXTURE_OCTAVES:
        grid_shape = np.array(size[::-1]) // max(cell_metres * pixels_per_metre, 1) + 2
        noise = rng.standard_normal(grid_shape.astype(int), np.float32)
        gain += amplitude * np.asarray(cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC), np.float32)
    return gain


def draw_scenery(
    layout: TownLayout,
    town_to_image: Float[np.ndarray, "2 3"],
    *,
    size: tuple[int, int],
    shadow: Float[np.ndarray, "2"],
    rng: np.random.Generator,
) -> UInt8[np.ndarray, "height width 3"]:
    """Draws everything in `layout` except the vehicles, as RGB.

    Args:
        layout: The town, in metres.
        town_to_image: The affine transform from metres to pixels.
        size: The width and height in pixels.
        shadow: The (x, y) shadow offset per unit of height.
        rng: The source of the foliage and the texture.
    """
    pixels_per_metre = float(np.hypot(*town_to_image[:, 0]))
    town_to_canvas = town_to_image * _SUPERSAMPLING
    canvas = np.zeros((size[1] * _SUPERSAMPLING, size[0] * _SUPERSAMPLING, 3), np.uint8)
    cv2.rectangle(canvas, (0, 0), canvas.shape[1::-1], layout.asphalt_colour.tolist(), cv2.FILLED)
    _draw_rectangles(canvas, layout.ground, town_to_canvas)
    _draw_shadows(canvas, layout, town_to_canvas, offset=shadow * pixels_per_metre * _SUPERSAMPLING, rng=rng)
    _draw_rectangles(canvas, layout.roofs, town_to_canvas)
    _draw_trees(canvas, layout.trees, town_to_canvas, sun_direction=-shadow, rng=rng)
    image = cv2.GaussianBlur(cv2.resize(canvas, size, interpolation=cv2.INTER_AREA), (3, 3), 0.5)
    texture = _sample_texture(size, pixels_per_metre, rng)
    return np.asarray(cv2.multiply(image, cv2.merge([texture] * 3), dtype=cv2.CV_8U))
