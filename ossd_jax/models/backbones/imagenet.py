"""Input normalization and weight loading for backbones pretrained on ImageNet."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from jax import Array
from jaxtyping import Float, UInt8

from ossd_jax.errors import InputError

_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255


def normalize_images(images: UInt8[Array, "*batch 3"]) -> Float[Array, "*batch 3"]:
    """Standardizes RGB `images` with the ImageNet channel means and standard deviations."""
    return (images.astype(np.float32) - _MEAN) / _STD


def _resolve_weights_path(source: str) -> Path:
    if source.endswith(".safetensors"):
        return Path(source).expanduser()
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: download from Hugging Face failed ({type(error).__name__})") from None


def load_timm_tensors(source: str) -> dict[str, Any]:
    """Loads `source`: a .safetensors path, or a Hugging Face model name, which is downloaded on first use."""
    path = _resolve_weights_path(source)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise InputError(f"{path}: missing, corrupt, or not a safetensors file") from None
