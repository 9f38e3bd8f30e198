"""Models as ONNX, generated from their JAX functions."""
