"""XML files, with errors that name the line."""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from lxml import etree

from ossd_jax.errors import InputError
from ossd_jax.formats.text.csv_tables import MAX_NUMBER, parse_float
from ossd_jax.formats.text.text_files import read_bytes

if TYPE_CHECKING:
    from jaxtyping import Float


type Element = Any

# Entities are left unexpanded, so that a file can neither include another file nor expand without bound.
_PARSER_OPTIONS = {"resolve_entities": False, "remove_blank_text": True, "remove_comments": True, "remove_pis": True}


def create_element_error(path: Path, element: Element, problem: str) -> InputError:
    """Returns an error that reports `problem` at the line of `element` in `path`."""
    return InputError(f"{path}, line {element.sourceline}: {problem}")


@contextlib.contextmanager
def _report_syntax_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (etree.XMLSyntaxError, UnicodeDecodeError) as error:
        line = getattr(error, "lineno", 0) or 1
        raise InputError(f"{path}, line {line}: not valid XML: {' '.join(str(error.args[0]).split())}") from None


def _check_root_tag(path: Path, root: Element, tag: str) -> Element:
    if root.tag != tag:
        raise create_element_error(path, root, f"expected a file that starts with <{tag}>")
    return root


def read_xml(path: Path, root: str) -> Element:
    """Returns the root element of `path`, which must have the tag `root`."""
    with _report_syntax_errors(path):
        return _check_root_tag(
            path, etree.fromstring(read_bytes(path).lstrip(), etree.XMLParser(**_PARSER_OPTIONS)), root
        )


def iterate_elements(path: Path, root: str, *tags: str) -> Iterator[Element]:
    """Yields the elements of `path` with one of `tags`, clearing each after use. The root tag must be `root`."""
    with _report_syntax_errors(path):
        parser = etree.iterparse(io.BytesIO(read_bytes(path).lstrip()), tag=tags, **_PARSER_OPTIONS)
        for _, element in parser:
            yield element
            element.clear()
    _check_root_tag(path, parser.root, root)


@functools.cache
def compile_xpath(path: str) -> Callable[[Element], list[str]]:
    """Compiles the XPath `path`, which selects a column of text much faster than a Python loop."""
    return etree.XPath(path, smart_strings=False)


def parse_number(path: Path, element: Element, name: str, text: str | None) -> float:
    """Parses `text`, the value `name` of `element` in `path`, as a number."""
    with contextlib.suppress(ValueError):
        value = parse_float(text or "")
        if abs(value) <= MAX_NUMBER:
            return value
    problem = "missing" if text is None else f"{text[:40]!r}, not a number"
    raise create_element_error(path, element, f"{name} is {problem}")


def parse_numbers(
    path: Path, elements: Sequence[Element], name: str, texts: Sequence[str | None]
) -> Float[np.ndarray, " n"]:
    """Applies `parse_number` to each of `elements` and `texts`, in one NumPy call if all are valid."""
    with contextlib.suppress(ValueError):
        values = np.array(texts, float)
        if (np.abs(values) <= MAX_NUMBER).all():
            return values
    return np.array([parse_number(path, element, name, text) for element, text in zip(elements, texts, strict=True)])


def parse_image_size(path: Path, element: Element, width: str | None, height: str | None) -> tuple[int, int] | None:
    """Returns `width` and `height` rounded up, or None unless both are positive. Errors cite `element` of `path`."""
    width_value = parse_number(path, element, "width", width or "0")
    height_value = parse_number(path, element, "height", height or "0")
    return (math.ceil(width_value), math.ceil(height_value)) if min(width_value, height_value) > 0 else None
