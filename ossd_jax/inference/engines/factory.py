"""Selects and creates the engine that runs the network."""

import contextlib
import importlib.util

from ossd_jax.errors import InputError
from ossd_jax.inference.engines.base import Engine
from ossd_jax.inference.export.errors import UnsupportedOperationError
from ossd_jax.inference.weights import Weights

ENGINES = ("jax", "openvino")


def _has_accelerator() -> bool:
    """Returns whether JAX has a GPU or TPU. Both need a plugin, so without one JAX is not imported."""
    if not any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu")):
        return False
    import jax

    return jax.default_backend() != "cpu"


def create_engine(weights: Weights, name: str | None = None) -> Engine:
    """Creates the engine `name` for `weights`.

    The default is OpenVINO if it is installed, can run the network, and JAX has no accelerator; or else JAX.
    """
    has_openvino = importlib.util.find_spec("openvino") is not None
    if not name and has_openvino and not _has_accelerator():
        with contextlib.suppress(UnsupportedOperationError):
            return create_engine(weights, "openvino")
    name = name or "jax"
    if name not in ENGINES:
        raise InputError(f"engine must be one of {', '.join(ENGINES)}, got {name!r}")
    if name == "jax":
        from ossd_jax.inference.engines.xla import JaxEngine

        return JaxEngine(weights)
    if not has_openvino:
        raise InputError("engine=openvino requires OpenVINO, which is not installed; use engine=jax")
    from ossd_jax.inference.engines.openvino_cpu import OpenVinoEngine

    return OpenVinoEngine(weights)
