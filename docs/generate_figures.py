"""Writes the README's detection image and the box convention diagram. `make figures` runs it."""

import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Arc, Polygon

from ossd_jax.geometry.boxes import box_corners

DOCS_DIRECTORY = Path(__file__).parent


def save_demo_overlay(output_path: Path) -> None:
    """Runs `ossd demo` and copies its overlay to `output_path`."""
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, "-m", "experiments.demo", f"--output={directory}"], check=True)
        shutil.copyfile(Path(directory, "drawn_scene.overlay.jpg"), output_path)


def save_box_diagram(output_path: Path) -> None:
    """Plots one box with its parameters and corner order, and saves the figure to `output_path`."""
    centre = np.array([50.0, 33.0])
    angle_degrees = 30
    angle = math.radians(angle_degrees)
    forward = np.array([math.cos(angle), math.sin(angle)])
    right = np.array([-forward[1], forward[0]])
    corners = box_corners(np.array([*centre, 48, 22, angle]))

    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(0, 100), ylim=(66, 0), aspect="equal", xlabel="x, pixels", ylabel="y, pixels")
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    axes.spines[["right", "bottom"]].set_visible(False)

    def add_label(position: np.ndarray, text: str, **style: object) -> None:
        axes.text(*position, text, ha="center", va="center", **style)

    axes.add_patch(Polygon(corners, facecolor="#fff3c4", edgecolor="black"))
    for index, corner in enumerate(corners):
        add_label(centre + 1.1 * (corner - centre), str(index), color="dimgrey")
    add_label(centre + 14 * right, "length", rotation=-angle_degrees)
    add_label(centre - 27 * forward, "width", rotation=90 - angle_degrees)

    axes.plot(*centre, "ko")
    add_label(centre + np.array([-6, -2]), "(x, y)")
    axes.plot([centre[0], 92], [centre[1], centre[1]], color="dimgrey", linestyle="--", linewidth=1)
    add_label(np.array([95, centre[1]]), "+x", color="dimgrey")
    axes.annotate("", centre + 42 * forward, centre, arrowprops={"arrowstyle": "-|>", "color": "C3", "lw": 2})
    add_label(centre + 46 * forward, "front", color="C3")
    axes.add_patch(Arc(centre, 66, 66, theta2=angle_degrees, color="C0", linewidth=1.5))
    add_label(np.array([91, 42]), f"angle = {angle_degrees}°", color="C0")
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    save_demo_overlay(DOCS_DIRECTORY / "demo.jpg")
    save_box_diagram(DOCS_DIRECTORY / "box-convention.png")
