"""Self-contained HTML pages: one file, with no script and nothing to fetch.

Every helper escapes the text that it is given. Only `Markup`, which the helpers return, is left unescaped.
"""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

import cv2
import matplotlib as mpl
import numpy as np
from jaxtyping import UInt8
from markupsafe import Markup
from matplotlib.figure import Figure

from ossd_jax.files import write_atomically

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 72em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5d9de }
.scroll { overflow-x: auto }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25em .7em; border-bottom: 1px solid #d5d9de; text-align: right }
th { vertical-align: bottom }
th:first-child, td:first-child { text-align: left }
.gallery { display: flex; flex-wrap: wrap; gap: .8em; margin: 1em 0 }
figure { margin: 0; display: table }
figcaption { display: table-caption; caption-side: bottom; font-size: 12px; color: #505a66 }
img { max-width: 100%; display: block }
"""
_PAGE = Markup("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
""")


def render_heading(text: str, *, level: int = 2) -> Markup:
    """Renders `text` as a heading of `level`."""
    return Markup("<h{0:d}>{1}</h{0:d}>").format(level, text)


def render_paragraph(text: str) -> Markup:
    """Renders `text` as a paragraph."""
    return Markup("<p>{}</p>").format(text)


def render_list(items: Iterable[str]) -> Markup:
    """Renders `items` as a bulleted list."""
    return Markup("<ul>{}</ul>").format(_render_items("<li>{}</li>", items))


def render_image(image: UInt8[np.ndarray, "height width 3"], caption: str = "") -> Markup:
    """Embeds the RGB `image` above `caption`, as a JPEG with no chroma subsampling, which would fade thin lines."""
    options = [cv2.IMWRITE_JPEG_QUALITY, 88, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return _embed_image("jpeg", cv2.imencode(".jpg", image[..., ::-1], options)[1].tobytes(), caption)


def create_figure(width: float = 5.4, height: float = 3.8) -> Figure:
    """Returns a Matplotlib figure of `width` by `height` inches, which needs no display and no closing."""
    return Figure((width, height), dpi=100, layout="constrained")


def escape_plot_text(text: str) -> str:
    """Escapes `text` for Matplotlib, which reads $...$ as a formula and hides a label that starts with _."""
    escaped = text.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def render_figure(figure: Figure, caption: str = "") -> Markup:
    """Embeds `figure` above `caption`, as SVG whose text the browser renders, so that any writing system shows."""
    buffer = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ossd"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return _embed_image("svg+xml", buffer.getvalue(), caption)


def render_gallery(items: Iterable[Markup]) -> Markup:
    """Lays out `items`, which are rendered images or figures, side by side."""
    return Markup('<div class="gallery">\n{}</div>').format(_render_items("{}\n", items))


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    """Writes to `path` a page with `title` whose body is `parts`."""
    text = _PAGE.format(title=title, style=Markup(_STYLE), body=_render_items("{}\n", parts))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def _render_items(template: str, items: Iterable[str]) -> Markup:
    return Markup().join(Markup(template).format(item) for item in items)


def _embed_image(media_subtype: str, data: bytes, caption: str) -> Markup:
    template = Markup('<figure><img src="data:image/{0};base64,{1}" alt="{2}"><figcaption>{2}</figcaption></figure>')
    return template.format(media_subtype, base64.b64encode(data).decode(), caption)
