import pickle

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from ossd_datasets.mesh_renderer import MeshRenderer
from ossd_datasets.turntable import Turntable
from ossd_jax import InputError


def write_dumbbell(path, offset=0):
    """A red ball on +x and a blue one on -x, in millimetres."""
    balls = []
    for x, colour in [(40, (255, 0, 0)), (-40, (0, 0, 255))]:
        balls.append(trimesh.creation.icosphere(1, radius=15).apply_translation([x + offset, 0, 0]))
        balls[-1].visual.vertex_colors = colour
    path.parent.mkdir(exist_ok=True)
    trimesh.util.concatenate(balls).export(path)
    return path


def read_rows(builder, split):
    builder.download_and_prepare()
    return sorted(builder.as_data_source(split), key=lambda row: row["image_id"])


def locate_red_ball(image):
    """Returns (right, up) from the centre of `image`."""
    rows, columns = np.nonzero(image[..., 0].astype(int) - image[..., 1] > 40)
    return np.array([columns.mean() + 0.5 - image.shape[1] / 2, image.shape[0] / 2 - rows.mean() - 0.5])


def test_z_motion_puts_test_views_between_training_views(tmp_path):
    for name in ("obj_000001.ply", "obj_000007.ply"):
        write_dumbbell(tmp_path / "models" / name)
    builder = Turntable(path=tmp_path, views=8, test_views=4, size=16, data_dir=tmp_path / "tfds")
    for split, degrees in [("train", np.arange(8) * 45), ("test", [67.5, 157.5, 247.5, 337.5])]:
        rows = read_rows(builder, split)
        expected = Rotation.from_rotvec(np.outer([*degrees, *degrees], [0, 0, 1]), degrees=True).as_matrix()
        np.testing.assert_allclose([row["rotation"] for row in rows], expected, atol=1e-6)
        assert [row["label"] for row in rows] == [0] * len(degrees) + [1] * len(degrees)
    assert builder.info.features["label"].names == ["obj_000001", "obj_000007"]
    assert pickle.loads(pickle.dumps(builder)).data_dir == builder.data_dir


def test_rendered_image_matches_stored_rotation(tmp_path):
    write_dumbbell(tmp_path / "obj_000001.ply", offset=500)
    builder = Turntable(path=tmp_path, motion="so3", views=12, test_views=12, size=48, data_dir=tmp_path / "tfds")
    rows = read_rows(builder, "train") + read_rows(builder, "test")
    assert len({row["rotation"].tobytes() for row in rows}) == 24
    camera = Rotation.from_euler("x", 60, degrees=True)  # It looks along its own -z, 30 degrees down.
    for row in rows:
        right, up, back = camera.inv().apply(row["rotation"] @ [40 / 55, 0, 0])
        if back > -0.55:  # Otherwise the blue ball hides part of the red one.
            expected = np.array([right, up]) / (4 - back) * 24 * 15**0.5
            np.testing.assert_allclose(locate_red_ball(row["image"]), expected, atol=0.7)


def test_changed_mesh_invalidates_prepared_copy(tmp_path):
    directories = set()
    for offset in (0, 0, 1):
        write_dumbbell(tmp_path / "obj_000001.ply", offset)
        directories.add(Turntable(path=tmp_path, data_dir=tmp_path / "tfds").data_dir)
    assert len(directories) == 2


def test_mesh_without_colours_is_visible(tmp_path):
    trimesh.creation.box().export(tmp_path / "uncoloured.ply")
    image = MeshRenderer(tmp_path / "uncoloured.ply", 16)(np.eye(3))
    assert abs(int(image[9, 8, 0]) - int(image[0, 0, 0])) > 30


@pytest.mark.parametrize("byte_count", [0, 40, 900])
def test_truncated_mesh_error_names_the_file(tmp_path, byte_count):
    path = write_dumbbell(tmp_path / "obj_000001.ply")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"obj_000001\.ply"):
        Turntable(path=tmp_path, views=1, test_views=1, size=8, data_dir=tmp_path / "tfds").download_and_prepare()


@pytest.mark.parametrize("options", [{"objects": 2}, {"motion": "x"}, {"views": 4, "test_views": 5}, {"size": 0}])
def test_invalid_options_are_rejected(tmp_path, options):
    write_dumbbell(tmp_path / "obj_000001.ply")
    with pytest.raises(InputError):
        Turntable(path=tmp_path, data_dir=tmp_path / "tfds", **options)
