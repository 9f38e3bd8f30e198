"""Label formats, one module each. `registry` selects among them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ossd_jax.formats.labels.registry import read_labels, write_labels

__all__ = ["read_labels", "write_labels"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that importing one format does not import all of them.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.registry"), name)
