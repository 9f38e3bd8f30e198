"""Assembles a Leaflet page as one HTML file that needs no network."""

from __future__ import annotations

import base64
import html
import json
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from ossd_jax.files import write_atomically

if TYPE_CHECKING:
    from jaxtyping import Bool, UInt8

ASSETS = Path(__file__).with_name("assets")
_IMAGE_QUALITY = 82


def _create_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_data_url(
    rgb: UInt8[np.ndarray, "height width 3"], valid: Bool[np.ndarray, "height width"] | None = None
) -> str:
    """Returns `rgb` as a JPEG data URL, or as the slower WebP if `valid` makes any pixel transparent."""
    pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    if valid is None or valid.all():
        _, encoded = cv2.imencode(".jpeg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _IMAGE_QUALITY])
        return _create_data_url("image/jpeg", encoded.tobytes())
    alpha = valid * np.uint8(255)
    _, encoded = cv2.imencode(".webp", np.dstack([pixels, alpha]), [cv2.IMWRITE_WEBP_QUALITY, _IMAGE_QUALITY])
    return _create_data_url("image/webp", encoded.tobytes())


def _read_asset(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def write_page(
    path: Path, *, title: str, body: Path, styles: Sequence[Path], modules: Sequence[Path], data: Mapping[str, Any]
) -> None:
    """Writes the page atomically. Its content security policy forbids every network request.

    Args:
        path: The HTML file.
        title: The document title, as plain text.
        body: An HTML fragment.
        styles: CSS files.
        modules: ES modules, which import each other by file stem. The last is the entry point. Leaflet is the global
            `L`, and `ASSETS / "dom.js"` has shared helpers.
        data: Stored as JSON in the element with the id `data`. It must not contain NaN.
    """
    imports = {module.stem: _create_data_url("text/javascript", module.read_bytes()) for module in modules}
    # Without "<", no text in `data` can close its script element.
    data_json = json.dumps(data, separators=(",", ":"), allow_nan=False, default=str).replace("<", "\\u003c")
    page = string.Template(_read_asset(ASSETS / "page.html")).substitute(
        title=html.escape(title),
        styles="\n".join(map(_read_asset, [ASSETS / "leaflet/leaflet.css", *styles])),
        body=_read_asset(body),
        data=data_json,
        leaflet_license=_read_asset(ASSETS / "leaflet/LICENSE"),
        leaflet=_read_asset(ASSETS / "leaflet/leaflet.js"),
        import_map=json.dumps({"imports": imports}),
        entry_point=modules[-1].stem,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
