"""The error of the ONNX export. This module imports neither JAX nor ONNX."""

from ossd_jax.errors import InputError


class UnsupportedOperationError(InputError):
    """The network uses an operation that the ONNX export cannot convert, so only the JAX engine can run it."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"the ONNX export, which engine=openvino uses too, cannot convert {operation}; use engine=jax")
