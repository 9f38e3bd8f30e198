"""Renders a coloured mesh by ray casting on the CPU. It needs no display."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import trimesh
from jaxtyping import Float, UInt8
from trimesh.ray.ray_pyembree import RayMeshIntersector

from ossd_jax.errors import InputError
from ossd_jax.rotation_study.rotations import normalize_vectors

# The world has z up. The camera is on the -y side, 30 degrees above the ground plane, and the light is above its left.
_ELEVATION = math.radians(30)
_RIGHT = np.array([1.0, 0, 0])
_UP = np.array([0, math.sin(_ELEVATION), math.cos(_ELEVATION)])
_BACK = np.cross(_RIGHT, _UP)
_LIGHT = normalize_vectors(_BACK + 0.6 * _UP - 0.5 * _RIGHT)
_DISTANCE = 4.0
"""In radii of the object's bounding sphere."""
_AMBIENT = 0.45
_BACKGROUND_LEVEL = 96
_DEFAULT_COLOUR = 240
_SUPERSAMPLING_FACTOR = 2


def _read_mesh(path: Path) -> trimesh.Trimesh:
    try:
        mesh = trimesh.load_mesh(path, process=False)
    except (ValueError, KeyError, IndexError, TypeError):
        raise InputError(f"{path}: corrupt, or not a mesh") from None
    if not len(mesh.faces) or not 0 < mesh.area < math.inf:
        raise InputError(f"{path}: the mesh has no surface")
    return mesh


class MeshRenderer:
    """Renders the mesh at `path` in `size` by `size` pixels. Its bounding sphere fills the image, hiding its scale."""

    def __init__(self, path: Path, size: int) -> None:
        mesh = _read_mesh(path)
        mesh.apply_translation(-mesh.bounds.mean(axis=0))
        mesh.apply_scale(1 / np.linalg.norm(mesh.vertices, axis=1).max())
        visual: Any = mesh.visual.to_color() if isinstance(mesh.visual, trimesh.visual.TextureVisuals) else mesh.visual
        self._colours = np.broadcast_to(
            visual.vertex_colors if visual.defined else _DEFAULT_COLOUR, (len(mesh.vertices), 4)
        )[:, :3]
        self._mesh = mesh
        self._caster = RayMeshIntersector(mesh)
        self._size = size
        ray_grid_size = size * _SUPERSAMPLING_FACTOR
        offsets = ((np.arange(ray_grid_size) + 0.5) / ray_grid_size * 2 - 1) * math.tan(math.asin(1 / _DISTANCE))
        self._rays = normalize_vectors(offsets[None, :, None] * _RIGHT - offsets[:, None, None] * _UP - _BACK).reshape(
            -1, 3
        )

    def __call__(self, rotation: Float[np.ndarray, "3 3"]) -> UInt8[np.ndarray, "height width 3"]:
        """Renders the object after `rotation`. The inverse is applied to the rays, so that the mesh is not rebuilt."""
        rays = self._rays @ rotation
        origins = np.broadcast_to(_DISTANCE * _BACK @ rotation, rays.shape)
        faces, ray_indices, points = self._caster.intersects_id(
            origins, rays, multiple_hits=False, return_locations=True
        )
        weights = trimesh.triangles.points_to_barycentric(self._mesh.triangles[faces], points)
        colours = np.einsum("nk,nkc->nc", weights, self._colours[self._mesh.faces[faces]])
        normals = self._mesh.face_normals[faces]
        normals = normals * -np.sign((normals * rays[ray_indices]).sum(axis=1, keepdims=True))
        light = _AMBIENT + (1 - _AMBIENT) * np.maximum(normals @ (_LIGHT @ rotation), 0)
        image = np.full(rays.shape, _BACKGROUND_LEVEL, np.uint8)
        image[ray_indices] = np.clip(colours * light[:, None] + 0.5, 0, 255)
        image = image.reshape(self._size * _SUPERSAMPLING_FACTOR, -1, 3)
        return np.asarray(cv2.resize(image, (self._size,) * 2, interpolation=cv2.INTER_AREA))
