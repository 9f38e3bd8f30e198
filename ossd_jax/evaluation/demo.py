"""An end-to-end check of an installation on a synthetic scene."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ossd_jax.errors import InputError
from ossd_jax.evaluation.matches import match_detections
from ossd_jax.evaluation.metrics import MAX_DIRECTION_ERROR_DEGREES
from ossd_jax.formats.detections.csv_table import read_detections
from ossd_jax.formats.detections.overlay import get_overlay_paths
from ossd_jax.formats.overwrite import OutputPolicy
from ossd_jax.imaging.drawing import save_image
from ossd_jax.records import Detections
from ossd_jax.scenes import draw_scene

_SCENE_SIZE = (960, 640)
_SCENE_GSD = 0.15


class DemoResult(NamedTuple):
    """The detector's counts on the synthetic scene."""

    ground_truth_count: int
    true_positive_count: int
    correct_direction_count: int
    false_positive_count: int
    overlay_path: Path


def run_demo(
    output_directory: Path,
    run_detection: Callable[[Path, float, Path], bool],
    *,
    seed: int = 0,
    overwrite: bool = False,
) -> DemoResult | None:
    """Draws a scene, runs detection on it and scores the detection table. Returns None if detection fails.

    Args:
        output_directory: The directory for the scene, its detections and the overlay.
        run_detection: Takes the scene's path, its gsd and the table's path, writes the table and an overlay in
            `output_directory`, and returns whether it succeeded.
        seed: The random seed of the scene.
        overwrite: Whether to replace files that an earlier run did not write.
    """
    if output_directory.is_file():
        raise InputError(f"--output must be a directory, got the file {output_directory}")
    scene_path = output_directory / "drawn_scene.png"
    table_path = output_directory / "drawn_scene.csv"
    (overlay_path,) = get_overlay_paths(output_directory, [scene_path])
    image, labels = draw_scene(seed, size=_SCENE_SIZE, gsd=_SCENE_GSD)
    # Checked first, so that the scene is not replaced under detections that the user has corrected.
    OutputPolicy("detect", overwrite=overwrite).check([table_path, overlay_path])
    with OutputPolicy("demo", overwrite=overwrite).protect([scene_path]):
        save_image(image, scene_path)
    if not run_detection(scene_path, _SCENE_GSD, table_path):
        return None

    detections = Detections.concatenate(list(read_detections(table_path).images.values()))
    matches = match_detections([labels], [detections])
    return DemoResult(
        ground_truth_count=len(matches.ground_truth),
        true_positive_count=int(matches.hit.sum()),
        correct_direction_count=int((matches.heading_error[matches.hit] <= MAX_DIRECTION_ERROR_DEGREES).sum()),
        false_positive_count=int((~matches.hit).sum()),
        overlay_path=overlay_path,
    )
