"""The backbones that `model.backbone` can name. Looking up a bundled one imports neither JAX nor Flax."""

import dataclasses
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from ossd_jax.errors import InputError

BACKBONE_FILES_VARIABLE = "OSSD_BACKBONES"
"""The environment variable that lists the Python files in which to look for an unregistered backbone."""
INPUT_MULTIPLE = 32
"""The height and width of every tile are multiples of this."""


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """A registered backbone. The fields are the arguments of `register_backbone`."""

    module: type | str
    strides: tuple[int, ...]

    def import_module_class(self) -> type:
        """Returns the Flax module class, importing it if it was registered by name."""
        return pkgutil.resolve_name(self.module) if isinstance(self.module, str) else self.module


_BACKBONES: dict[str, BackboneSpec] = {}
BUNDLED_BACKBONES: frozenset[str] = frozenset()


def register_backbone(name: str, module: type | str, *, strides: Sequence[int] = (8,)) -> None:
    """Makes a Flax module available as `model.backbone`. Registering a name again replaces its module.

    Args:
        name: The value of `model.backbone`, which weights files store.
        module: A `flax.linen.Module` class, or `package.module:Class` to import it on first use. Its
            `__call__(images, *, train)` maps uint8 RGB [batch, height, width, 3] to a list of feature maps
            [batch, height / stride, width / stride, features]. It receives those of `widths`, `depths` and
            `mixed_precision` that it declares as fields.
        strides: The stride of each feature map, a divisor of 32. Each map gets a detection head.
    """
    if name in BUNDLED_BACKBONES:
        raise InputError(f"the backbone name {name!r} belongs to a bundled backbone; choose another")
    if not strides or any(stride < 1 or INPUT_MULTIPLE % stride for stride in strides):
        raise InputError(f"strides must be one or more divisors of {INPUT_MULTIPLE}, got {strides}")
    if name in _BACKBONES and "jax" in sys.modules:
        # Jitted functions are cached by `ModelConfig`, which holds only the name.
        sys.modules["jax"].clear_caches()
    _BACKBONES[name] = BackboneSpec(module, tuple(strides))


def find_backbone(name: str) -> BackboneSpec | None:
    """Returns the backbone `name`, or None. If it is not yet registered, the files in `OSSD_BACKBONES` run first."""
    for filename in os.environ.get(BACKBONE_FILES_VARIABLE, "").split(os.pathsep):
        if filename and name not in _BACKBONES:
            path = Path(filename).expanduser()
            if not path.is_file():
                raise InputError(f"{path}: no such file; it is listed in {BACKBONE_FILES_VARIABLE}")
            runpy.run_path(str(path))
    return _BACKBONES.get(name)


def get_backbone(name: str) -> BackboneSpec:
    """Returns `find_backbone(name)`, or raises `InputError` if there is none."""
    backbone = find_backbone(name)
    if backbone is None:
        raise InputError(
            f"model.backbone must be one of {', '.join(_BACKBONES)}, got {name!r}; "
            f"for a backbone of your own, set {BACKBONE_FILES_VARIABLE} to the Python file that registers it"
        )
    return backbone


register_backbone("compact", "ossd_jax.models.backbones.compact:CompactBackbone")
register_backbone("resnet18", "ossd_jax.models.backbones.resnet_fpn:ResNet18Fpn")
register_backbone("resnet50", "ossd_jax.models.backbones.resnet_fpn:ResNet50Fpn")
# The feature maps of these two follow from no strides: see `compute_feature_map_sizes`.
_BACKBONES["closeup"] = BackboneSpec("ossd_jax.models.backbones.compact:RoiBackbone", strides=())
_BACKBONES["vgg16"] = BackboneSpec("ossd_jax.models.backbones.vgg:Vgg", strides=())
BUNDLED_BACKBONES = frozenset(_BACKBONES)
